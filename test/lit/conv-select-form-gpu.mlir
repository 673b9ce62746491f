// RUN: hlopass-opt %s --platform=cuda --conv-select-form --remarks --verify-diagnostics | FileCheck %s
// RUN: hlopass-opt %s --platform=rocm --conv-select-form | FileCheck %s --check-prefix=ROCM
// RUN: hlopass-opt %s --platform=cuda --fast-math --conv-select-form | FileCheck %s --check-prefix=FAST

// Nothing was measured on ROCm, and it runs all of these.
// ROCM-NOT: {{hlopass.planned|dot_general|multiply}}

// CHECK-LABEL: @kernel_gradient_of_a_dilated_layer
// CHECK-NOT: call
// CHECK: stablehlo.convolution{{.*}}stride = [1]{{.*}} (tensor<128x258x512xf32>, tensor<256x512x64xf32>)
func.func @kernel_gradient_of_a_dilated_layer(%x: tensor<32x4096x128xf32>, %k: tensor<32x4096x64xf32>) -> tensor<3x128x64xf32> {
  // expected-remark @+1 {{polyphase split of dim 0}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [f, 0, b]x[i, 0, o]->[0, b, f], window = {stride = [16], pad = [[16, 16]]}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<32x4096x128xf32>, tensor<32x4096x64xf32>) -> tensor<3x128x64xf32>
  return %y : tensor<3x128x64xf32>
}

// CHECK-LABEL: @transposed
// CHECK: stablehlo.convolution{{.*}} lhs_dilate = [1, 1]{{.*}} tensor<2x2x128x256xf32>
func.func @transposed(%x: tensor<256x16x18x128xf32>, %k: tensor<4x4x128x64xf32>) -> tensor<256x32x36x64xf32> {
  // expected-remark @+1 {{2-D convolution (Toeplitz blocks of 2x2 on dims 0,1)}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {pad = [[2, 2], [2, 2]], lhs_dilate = [2, 2]}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<256x16x18x128xf32>, tensor<4x4x128x64xf32>) -> tensor<256x32x36x64xf32>
  return %y : tensor<256x32x36x64xf32>
}

// CHECK-LABEL: @dilated_output_stays
// CHECK-NEXT: stablehlo.convolution
// CHECK-NEXT: return
func.func @dilated_output_stays(%x: tensor<128x4096x64xf32>, %k: tensor<3x64x96xf32>) -> tensor<128x4096x96xf32> {
  // expected-remark @+1 {{cuDNN's convForward, and no faster form has been measured}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {pad = [[16, 16]], rhs_dilate = [16]}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<128x4096x64xf32>, tensor<3x64x96xf32>) -> tensor<128x4096x96xf32>
  return %y : tensor<128x4096x96xf32>
}

// CHECK-LABEL: @depthwise_output_stays
// CHECK-NEXT: stablehlo.convolution
// CHECK-NEXT: return
func.func @depthwise_output_stays(%x: tensor<256x28x30x96xf32>, %k: tensor<7x7x1x96xf32>) -> tensor<256x22x24x96xf32> {
  // expected-remark @+1 {{cuDNN's convForward, and no faster form has been measured}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
    {batch_group_count = 1, feature_group_count = 96} : (tensor<256x28x30x96xf32>, tensor<7x7x1x96xf32>) -> tensor<256x22x24x96xf32>
  return %y : tensor<256x22x24x96xf32>
}

// Merging the groups pays only in TF32. With feature groups, XLA would not match the new op as a backward filter.
// CHECK-LABEL: @depthwise_kernel_gradient
// CHECK-NOT: stablehlo.convolution
// CHECK: stablehlo.reduce
// FAST-LABEL: @depthwise_kernel_gradient
// FAST: stablehlo.convolution{{.*}}batch_group_count = 3 : i64, feature_group_count = 1
// FAST-NOT: HIGHEST
func.func @depthwise_kernel_gradient(%x: tensor<256x28x30x96xf32>, %k: tensor<256x28x30x96xf32>) -> tensor<7x7x1x96xf32> {
  // expected-remark @+1 {{multiply and reduce}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [f, 0, 1, b]x[i, 0, 1, o]->[0, 1, b, f], window = {pad = [[3, 3], [3, 3]]}
    {batch_group_count = 96, feature_group_count = 1} : (tensor<256x28x30x96xf32>, tensor<256x28x30x96xf32>) -> tensor<7x7x1x96xf32>
  return %y : tensor<7x7x1x96xf32>
}

// CHECK-LABEL: @kernel_gradient_of_a_transposed_layer
// CHECK: stablehlo.convolution{{.*}} lhs_dilate = [1, 1], rhs_dilate = [2, 2]{{.*}} (tensor<64x32x36x256xf32>, tensor<16x18x256x128xf32>)
// CHECK: stablehlo.reverse
func.func @kernel_gradient_of_a_transposed_layer(%x: tensor<256x16x18x128xf32>, %k: tensor<256x32x36x64xf32>) -> tensor<4x4x128x64xf32> {
  // expected-remark @+1 {{operands swapped; 2-D convolution}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [f, 0, 1, b]x[i, 0, 1, o]->[0, 1, b, f], window = {pad = [[2, 2], [2, 2]], lhs_dilate = [2, 2]}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<256x16x18x128xf32>, tensor<256x32x36x64xf32>) -> tensor<4x4x128x64xf32>
  return %y : tensor<4x4x128x64xf32>
}

// CHECK-LABEL: @strided_depthwise_output
// CHECK-COUNT-9: stablehlo.multiply
// CHECK-NOT: stablehlo.convolution
func.func @strided_depthwise_output(%x: tensor<256x56x58x144xf32>, %k: tensor<3x3x1x144xf32>) -> tensor<256x28x29x144xf32> {
  // expected-remark @+1 {{shifted multiply-adds}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {stride = [2, 2], pad = [[0, 1], [0, 1]]}
    {batch_group_count = 1, feature_group_count = 144} : (tensor<256x56x58x144xf32>, tensor<3x3x1x144xf32>) -> tensor<256x28x29x144xf32>
  return %y : tensor<256x28x29x144xf32>
}

// The same op as @transposed, but with a reversed kernel, so XLA takes it for an input gradient.
// CHECK-LABEL: @input_gradient_of_a_strided_layer_stays
// CHECK-NEXT: stablehlo.reverse
// CHECK-NEXT: stablehlo.convolution
// CHECK-NEXT: return
func.func @input_gradient_of_a_strided_layer_stays(%x: tensor<256x16x18x128xf32>, %k: tensor<4x4x128x64xf32>) -> tensor<256x32x36x64xf32> {
  %r = stablehlo.reverse %k, dims = [0, 1] : tensor<4x4x128x64xf32>
  // expected-remark @+1 {{cuDNN's convBackwardInput}}
  %y = stablehlo.convolution(%x, %r) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {pad = [[2, 2], [2, 2]], lhs_dilate = [2, 2]}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<256x16x18x128xf32>, tensor<4x4x128x64xf32>) -> tensor<256x32x36x64xf32>
  return %y : tensor<256x32x36x64xf32>
}

// CHECK-LABEL: @dense_kernel_gradient_stays
// CHECK-NEXT: stablehlo.convolution
// CHECK-NEXT: return
func.func @dense_kernel_gradient_stays(%x: tensor<256x28x30x64xf32>, %k: tensor<256x28x30x96xf32>) -> tensor<3x3x64x96xf32> {
  // expected-remark @+1 {{cuDNN's convBackwardFilter}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [f, 0, 1, b]x[i, 0, 1, o]->[0, 1, b, f], window = {pad = [[1, 1], [1, 1]]}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<256x28x30x64xf32>, tensor<256x28x30x96xf32>) -> tensor<3x3x64x96xf32>
  return %y : tensor<3x3x64x96xf32>
}

// Toeplitz blocks would gain, but by less than their NaN guard makes the host wait.
// CHECK-LABEL: @small_filter_stays
// CHECK-NEXT: stablehlo.convolution
// CHECK-NEXT: return
func.func @small_filter_stays(%x: tensor<2x256x260x1xf32>, %k: tensor<15x15x1x1xf32>) -> tensor<2x242x246x1xf32> {
  // expected-remark @+1 {{no form is expected to be clearly faster}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<2x256x260x1xf32>, tensor<15x15x1x1xf32>) -> tensor<2x242x246x1xf32>
  return %y : tensor<2x242x246x1xf32>
}
