// RUN: hlopass-opt %s --platform=cpu --conv-select-form --remarks --verify-diagnostics | FileCheck %s

// These cases check the kind of form, not its details, which change when the cost model is fitted again.

// CHECK-LABEL: @depthwise
// CHECK: stablehlo.pad
// CHECK: call @hlopass.flatten{{.*}}inlineable = "false"
// CHECK-COUNT-9: stablehlo.multiply
// CHECK-NOT: stablehlo.{{multiply|convolution}}
func.func @depthwise(%x: tensor<4x28x30x64xf32>, %k: tensor<3x3x1x64xf32>) -> tensor<4x28x30x64xf32> {
  // expected-remark @+1 {{shifted multiply-adds}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {pad = [[1, 1], [1, 1]]}
    {batch_group_count = 1, feature_group_count = 64} : (tensor<4x28x30x64xf32>, tensor<3x3x1x64xf32>) -> tensor<4x28x30x64xf32>
  return %y : tensor<4x28x30x64xf32>
}

// The nine taps are spread over four phases: no hole is multiplied, and nothing needs a guard.
// CHECK-LABEL: @transposed_depthwise
// CHECK-NOT: stablehlo.is_finite
// CHECK-COUNT-9: stablehlo.multiply
// CHECK-NOT: stablehlo.multiply
// CHECK: stablehlo.concatenate
func.func @transposed_depthwise(%x: tensor<4x28x30x64xf32>, %k: tensor<3x3x1x64xf32>) -> tensor<4x55x59x64xf32> {
  // expected-remark @+1 {{shifted multiply-adds}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {pad = [[1, 1], [1, 1]], lhs_dilate = [2, 2]}
    {batch_group_count = 1, feature_group_count = 64} : (tensor<4x28x30x64xf32>, tensor<3x3x1x64xf32>) -> tensor<4x55x59x64xf32>
  return %y : tensor<4x55x59x64xf32>
}

// CHECK-LABEL: @transposed_patches
// CHECK-NOT: stablehlo.is_finite
// CHECK: stablehlo.{{dot_general|convolution}}{{.*}}x256xf32>
// CHECK-NOT: lhs_dilate = [2
func.func @transposed_patches(%x: tensor<1x10x11x12x64xf32>, %k: tensor<2x2x2x64x32xf32>) -> tensor<1x20x22x24x32xf32> {
  // expected-remark @+1 {{Toeplitz blocks of 2x2x2 on dims 0,1,2}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, 2, f]x[0, 1, 2, i, o]->[b, 0, 1, 2, f], window = {pad = [[1, 1], [1, 1], [1, 1]], lhs_dilate = [2, 2, 2]}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<1x10x11x12x64xf32>, tensor<2x2x2x64x32xf32>) -> tensor<1x20x22x24x32xf32>
  return %y : tensor<1x20x22x24x32xf32>
}

// Toeplitz blocks multiply inputs by zeros of their own, so another form takes over when an input is not finite.
// CHECK-LABEL: @long_filter
// CHECK: %[[SUM:.+]] = stablehlo.reduce
// CHECK: %[[FINITE:.+]] = stablehlo.is_finite %[[SUM]]
// CHECK: "stablehlo.if"(%[[FINITE]])
// CHECK: stablehlo.dot_general
func.func @long_filter(%x: tensor<1x40000x1xf32>, %k: tensor<201x1x1xf32>) -> tensor<1x39800x1xf32> {
  // expected-remark @+1 {{matmul (im2col on dim 0; Toeplitz blocks of}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<1x40000x1xf32>, tensor<201x1x1xf32>) -> tensor<1x39800x1xf32>
  return %y : tensor<1x39800x1xf32>
}

// CHECK-LABEL: @constant_stencil
// CHECK-COUNT-5: stablehlo.multiply
// CHECK-NOT: stablehlo.multiply
func.func @constant_stencil(%x: tensor<1x300x200x1xf32>) -> tensor<1x300x200x1xf32> {
  %taps = stablehlo.constant dense<[[0.0, 1.0, 0.0], [1.0, -4.0, 1.0], [0.0, 1.0, 0.0]]> : tensor<3x3xf32>
  %k = stablehlo.reshape %taps : (tensor<3x3xf32>) -> tensor<3x3x1x1xf32>
  // expected-remark @+1 {{of the non-zero taps}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {pad = [[1, 1], [1, 1]]}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<1x300x200x1xf32>, tensor<3x3x1x1xf32>) -> tensor<1x300x200x1xf32>
  return %y : tensor<1x300x200x1xf32>
}

// CHECK-LABEL: @interior_pad
// CHECK-NOT: x793x
// CHECK: return
func.func @interior_pad(%x: tensor<2x100x32xf32>, %k: tensor<8x32x16xf32>) -> tensor<2x800x16xf32> {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %holes = stablehlo.pad %x, %zero, low = [0, 0, 0], high = [0, 0, 0], interior = [0, 7, 0]
    : (tensor<2x100x32xf32>, tensor<f32>) -> tensor<2x793x32xf32>
  // expected-remark @+1 {{Toeplitz blocks of 8 on dim 0}}
  %y = stablehlo.convolution(%holes, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {pad = [[7, 7]]}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<2x793x32xf32>, tensor<8x32x16xf32>) -> tensor<2x800x16xf32>
  return %y : tensor<2x800x16xf32>
}

// CHECK-LABEL: @dense_2d_stays
// CHECK-NEXT: stablehlo.convolution
// CHECK-NEXT: return
func.func @dense_2d_stays(%x: tensor<8x28x30x64xf32>, %k: tensor<3x3x64x32xf32>) -> tensor<8x28x30x32xf32> {
  // expected-remark @+1 {{it is already fast}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {pad = [[1, 1], [1, 1]]}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<8x28x30x64xf32>, tensor<3x3x64x32xf32>) -> tensor<8x28x30x32xf32>
  return %y : tensor<8x28x30x32xf32>
}

// CHECK-LABEL: @dense_1d_stays
// CHECK-NEXT: stablehlo.convolution
// CHECK-NEXT: return
func.func @dense_1d_stays(%x: tensor<4x4096x64xf32>, %k: tensor<3x64x96xf32>) -> tensor<4x4094x96xf32> {
  // expected-remark @+1 {{no form is expected to be clearly faster}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<4x4096x64xf32>, tensor<3x64x96xf32>) -> tensor<4x4094x96xf32>
  return %y : tensor<4x4094x96xf32>
}

// CHECK-LABEL: @tiny_stays
// CHECK-NEXT: stablehlo.convolution
// CHECK-NEXT: return
func.func @tiny_stays(%x: tensor<1x5x2xf32>, %k: tensor<3x1x2xf32>) -> tensor<1x3x2xf32> {
  // expected-remark @+1 {{too small to gain}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
    {batch_group_count = 1, feature_group_count = 2} : (tensor<1x5x2xf32>, tensor<3x1x2xf32>) -> tensor<1x3x2xf32>
  return %y : tensor<1x3x2xf32>
}

// CHECK-LABEL: @dynamic_shape_stays
// CHECK-NEXT: stablehlo.convolution
// CHECK-NEXT: return
func.func @dynamic_shape_stays(%x: tensor<?x28x30x64xf32>, %k: tensor<3x3x1x64xf32>) -> tensor<?x28x30x64xf32> {
  // expected-remark @+1 {{has a dynamic shape}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {pad = [[1, 1], [1, 1]]}
    {batch_group_count = 1, feature_group_count = 64} : (tensor<?x28x30x64xf32>, tensor<3x3x1x64xf32>) -> tensor<?x28x30x64xf32>
  return %y : tensor<?x28x30x64xf32>
}

// CHECK-LABEL: @unknown_attribute_stays
// CHECK-NEXT: stablehlo.convolution
// CHECK-NEXT: return
func.func @unknown_attribute_stays(%x: tensor<4x28x30x64xf32>, %k: tensor<3x3x1x64xf32>) -> tensor<4x28x30x64xf32> {
  // expected-remark @+1 {{its attribute my.note is unknown}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {pad = [[1, 1], [1, 1]]}
    {batch_group_count = 1, feature_group_count = 64, my.note = 1} : (tensor<4x28x30x64xf32>, tensor<3x3x1x64xf32>) -> tensor<4x28x30x64xf32>
  return %y : tensor<4x28x30x64xf32>
}
