// RUN: hlopass-opt %s --platform=cuda --conv-select-form --remarks --verify-diagnostics | FileCheck %s

// CHECK-LABEL: @kernel_gradient_of_a_dilated_layer
// CHECK-NOT: call
// CHECK: stablehlo.convolution{{.*}}stride = [1]{{.*}} (tensor<64x258x2048xf32>, tensor<256x2048x96xf32>)
func.func @kernel_gradient_of_a_dilated_layer(%x: tensor<128x4096x64xf32>, %k: tensor<128x4096x96xf32>) -> tensor<3x64x96xf32> {
  // expected-remark @+1 {{phases of dimension 0}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [f, 0, b]x[i, 0, o]->[0, b, f], window = {stride = [16], pad = [[16, 16]]}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<128x4096x64xf32>, tensor<128x4096x96xf32>) -> tensor<3x64x96xf32>
  return %y : tensor<3x64x96xf32>
}

// CHECK-LABEL: @transposed
// CHECK: stablehlo.convolution{{.*}} lhs_dilate = [1, 1]{{.*}} tensor<2x2x128x256xf32>
func.func @transposed(%x: tensor<256x16x18x128xf32>, %k: tensor<4x4x128x64xf32>) -> tensor<256x32x36x64xf32> {
  // expected-remark @+1 {{2-D convolution (band of 2x2 on 0+1)}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {pad = [[2, 2], [2, 2]], lhs_dilate = [2, 2]}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<256x16x18x128xf32>, tensor<4x4x128x64xf32>) -> tensor<256x32x36x64xf32>
  return %y : tensor<256x32x36x64xf32>
}

// CHECK-LABEL: @dilated_output_stays
// CHECK-NEXT: stablehlo.convolution
// CHECK-NEXT: return
func.func @dilated_output_stays(%x: tensor<128x4096x64xf32>, %k: tensor<3x64x96xf32>) -> tensor<128x4096x96xf32> {
  // expected-remark @+1 {{no gain has been measured on GPU}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {pad = [[16, 16]], rhs_dilate = [16]}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<128x4096x64xf32>, tensor<3x64x96xf32>) -> tensor<128x4096x96xf32>
  return %y : tensor<128x4096x96xf32>
}

// CHECK-LABEL: @depthwise_output_stays
// CHECK-NEXT: stablehlo.convolution
// CHECK-NEXT: return
func.func @depthwise_output_stays(%x: tensor<256x28x30x96xf32>, %k: tensor<7x7x1x96xf32>) -> tensor<256x22x24x96xf32> {
  // expected-remark @+1 {{no gain has been measured on GPU}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
    {batch_group_count = 1, feature_group_count = 96} : (tensor<256x28x30x96xf32>, tensor<7x7x1x96xf32>) -> tensor<256x22x24x96xf32>
  return %y : tensor<256x22x24x96xf32>
}
