// RUN: hlopass-opt %s --kernels --vector-bits=256 --conv-select-form --conv-fuse-elementwise | FileCheck %s

!x = tensor<1x16x12x96xf32>
!k = tensor<3x5x96x128xf32>
!y = tensor<1x14x8x128xf32>

// CHECK-LABEL: @wide_layer
// CHECK-NEXT: stablehlo.custom_call @hlopass.kernel(%arg0, %arg1) {{.*}}DenseLayer
func.func @wide_layer(%x: !x, %k: !k) -> !y {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {} {batch_group_count = 1, feature_group_count = 1} : (!x, !k) -> !y
  return %y : !y
}

// CHECK-LABEL: @weights_are_rounded_as_they_are_packed
// CHECK: %[[Y:.+]] = stablehlo.custom_call @hlopass.kernel(%arg0, %arg1) {{.*}} -> tensor<1x14x8x128xbf16>
// CHECK-NEXT: return %[[Y]]
func.func @weights_are_rounded_as_they_are_packed(%x: tensor<1x16x12x96xbf16>, %k: !k) -> tensor<1x14x8x128xbf16> {
  %n = stablehlo.convert %k : (!k) -> tensor<3x5x96x128xbf16>
  %y = stablehlo.convolution(%x, %n) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {} {batch_group_count = 1, feature_group_count = 1} : (tensor<1x16x12x96xbf16>, tensor<3x5x96x128xbf16>) -> tensor<1x14x8x128xbf16>
  return %y : tensor<1x14x8x128xbf16>
}

// CHECK-LABEL: @few_features_keep_a_direct_convolution
// CHECK-NEXT: stablehlo.custom_call @hlopass.kernel(%arg0, %arg1) {{.*}}Convolve
func.func @few_features_keep_a_direct_convolution(%x: tensor<2x42x38x7xf32>, %k: tensor<3x5x7x32xf32>) -> tensor<2x40x34x32xf32> {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {} {batch_group_count = 1, feature_group_count = 1} : (tensor<2x42x38x7xf32>, tensor<3x5x7x32xf32>) -> tensor<2x40x34x32xf32>
  return %y : tensor<2x40x34x32xf32>
}

// CHECK-LABEL: @zeros_of_a_relu_are_skipped
// CHECK: stablehlo.custom_call @hlopass.kernel{{.*}}skips_zeros\22:true
func.func @zeros_of_a_relu_are_skipped(%x: !x, %k: !k) -> !y {
  %floor = stablehlo.constant dense<0.0> : !x
  %a = stablehlo.maximum %x, %floor : !x
  %y = stablehlo.convolution(%a, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {} {batch_group_count = 1, feature_group_count = 1} : (!x, !k) -> !y
  return %y : !y
}

// CHECK-LABEL: @another_floor_leaves_no_zeros
// CHECK: stablehlo.custom_call @hlopass.kernel{{.*}}skips_zeros\22:false
func.func @another_floor_leaves_no_zeros(%x: !x, %k: !k) -> !y {
  %floor = stablehlo.constant dense<-1.0> : !x
  %a = stablehlo.maximum %x, %floor : !x
  %y = stablehlo.convolution(%a, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {} {batch_group_count = 1, feature_group_count = 1} : (!x, !k) -> !y
  return %y : !y
}

// Here, finding the input's zeros would cost as much as skipping them saves.
// CHECK-LABEL: @few_output_features_skip_nothing
// CHECK: stablehlo.custom_call @hlopass.kernel{{.*}}skips_zeros\22:false
func.func @few_output_features_skip_nothing(%x: !x, %k: tensor<3x5x96x48xf32>) -> tensor<1x14x8x48xf32> {
  %floor = stablehlo.constant dense<0.0> : !x
  %a = stablehlo.maximum %x, %floor : !x
  %y = stablehlo.convolution(%a, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {} {batch_group_count = 1, feature_group_count = 1} : (!x, tensor<3x5x96x48xf32>) -> tensor<1x14x8x48xf32>
  return %y : tensor<1x14x8x48xf32>
}

// CHECK-LABEL: @depthwise_layer
// CHECK-NEXT: stablehlo.custom_call @hlopass.kernel(%arg0, %arg1) {{.*}}Depthwise
func.func @depthwise_layer(%x: tensor<4x58x60x32xf32>, %k: tensor<3x5x1x32xf32>) -> tensor<4x56x56x32xf32> {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {} {batch_group_count = 1, feature_group_count = 32} : (tensor<4x58x60x32xf32>, tensor<3x5x1x32xf32>) -> tensor<4x56x56x32xf32>
  return %y : tensor<4x56x56x32xf32>
}

// The depthwise kernels need whole vectors of channels.
// CHECK-LABEL: @ragged_channels_keep_a_direct_convolution
// CHECK-NEXT: stablehlo.custom_call @hlopass.kernel(%arg0, %arg1) {{.*}}Convolve
func.func @ragged_channels_keep_a_direct_convolution(%x: tensor<4x58x60x30xf32>, %k: tensor<3x5x1x30xf32>) -> tensor<4x56x56x30xf32> {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {} {batch_group_count = 1, feature_group_count = 30} : (tensor<4x58x60x30xf32>, tensor<3x5x1x30xf32>) -> tensor<4x56x56x30xf32>
  return %y : tensor<4x56x56x30xf32>
}

// CHECK-LABEL: @weights_with_their_taps_innermost_are_not_transposed
// CHECK-NEXT: stablehlo.custom_call @hlopass.kernel(%arg0, %arg1) {{.*}}DenseLayer
func.func @weights_with_their_taps_innermost_are_not_transposed(%x: !x, %k: tensor<128x96x3x5xf32>) -> !y {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[o, i, 0, 1]->[b, 0, 1, f], window = {} {batch_group_count = 1, feature_group_count = 1} : (!x, tensor<128x96x3x5xf32>) -> !y
  return %y : !y
}
