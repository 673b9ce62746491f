// RUN: hlopass-opt %s --kernels --vector-bits=256 --conv-select-form --norm-generate-kernel --remarks 2>&1 | FileCheck %s
// RUN: hlopass-opt %s --conv-select-form --norm-generate-kernel | FileCheck %s --check-prefix=PORTABLE

// PORTABLE-NOT: custom_call
// CHECK: norm-generate-kernel: 1 generated kernel for the elementwise ops here and 2 sums
// CHECK: norm-generate-kernel: left alone: no single loop can follow the axes

!x = tensor<6x62x54x7xf32>
!k = tensor<3x5x7x32xf32>
!y = tensor<6x60x50x32xf32>
!groups = tensor<6x60x50x8x4xf32>
!s = tensor<6x8xf32>

// One loop computes both sums. A second, which needs those sums, computes the result.
// CHECK-LABEL: @group_norm_and_sigmoid
// CHECK: %[[Y:.+]] = stablehlo.custom_call @hlopass.kernel(%arg0, %arg1)
// CHECK: %[[SUMS:.+]]:2 = stablehlo.custom_call @hlopass.kernel(%[[Y]])
// CHECK-NOT: tensor<6x60x50x8x4xf32>
// CHECK: stablehlo.custom_call @hlopass.kernel(%[[Y]], %{{[^,]+}}, %{{[^,]+}}) {{.*}}exponential
// CHECK-NOT: stablehlo.logistic
func.func @group_norm_and_sigmoid(%x: !x, %k: !k) -> !groups {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {} {batch_group_count = 1, feature_group_count = 1} : (!x, !k) -> !y
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %g = stablehlo.reshape %y : (!y) -> !groups
  %squares = stablehlo.multiply %g, %g : !groups
  %first = stablehlo.reduce(%g init: %zero) applies stablehlo.add across dimensions = [1, 2, 4] : (!groups, tensor<f32>) -> !s
  %second = stablehlo.reduce(%squares init: %zero) applies stablehlo.add across dimensions = [1, 2, 4] : (!groups, tensor<f32>) -> !s
  %root = stablehlo.rsqrt %second : !s
  %mean = stablehlo.broadcast_in_dim %first, dims = [0, 3] : (!s) -> !groups
  %scale = stablehlo.broadcast_in_dim %root, dims = [0, 3] : (!s) -> !groups
  %centred = stablehlo.subtract %g, %mean : !groups
  %z = stablehlo.multiply %centred, %scale : !groups
  %a = stablehlo.logistic %z : !groups
  return %a : !groups
}

// CHECK-LABEL: @one_cheap_pass_stays
// CHECK-COUNT-1: stablehlo.custom_call
// CHECK-NOT: stablehlo.custom_call
// CHECK: stablehlo.multiply
func.func @one_cheap_pass_stays(%x: !x, %k: !k) -> !y {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {} {batch_group_count = 1, feature_group_count = 1} : (!x, !k) -> !y
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %p = stablehlo.multiply %y, %y : !y
  return %p : !y
}

// A kernel cannot load a mask.
// CHECK-LABEL: @mask_from_outside_stays
// CHECK: stablehlo.select %arg2
func.func @mask_from_outside_stays(%x: !x, %k: !k, %mask: tensor<6x60x50x32xi1>) -> !y {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {} {batch_group_count = 1, feature_group_count = 1} : (!x, !k) -> !y
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %t = stablehlo.tanh %y : !y
  %p = stablehlo.select %mask, %t, %y : tensor<6x60x50x32xi1>, !y
  return %p : !y
}

// The sums would need rows of 4 elements, which leave most of a vector empty.
// CHECK-LABEL: @short_rows_stay
// CHECK: stablehlo.tanh
// CHECK: stablehlo.reduce
func.func @short_rows_stay(%x: !x, %k: !k) -> (!y, tensor<6x60x50x8xf32>) {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {} {batch_group_count = 1, feature_group_count = 1} : (!x, !k) -> !y
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %g = stablehlo.reshape %y : (!y) -> !groups
  %t = stablehlo.tanh %g : !groups
  %s = stablehlo.reduce(%t init: %zero) applies stablehlo.add across dimensions = [4] : (!groups, tensor<f32>) -> tensor<6x60x50x8xf32>
  return %y, %s : !y, tensor<6x60x50x8xf32>
}

// CHECK-LABEL: @no_convolution_stays
// CHECK-NOT: custom_call
func.func @no_convolution_stays(%y: !y) -> !y {
  %t = stablehlo.tanh %y : !y
  return %t : !y
}

!wide = tensor<6x60x50x48xf32>
!features = tensor<32xf32>

// The first layer adds up its result as it stores it, and the second applies the norm as it loads.
// CHECK-LABEL: @norm_inside_two_layers
// CHECK: %[[FIRST:.+]]:2 = stablehlo.custom_call @hlopass.kernel(%arg0, %arg1)
// CHECK-NOT: stablehlo.custom_call
// CHECK: %[[SECOND:.+]] = stablehlo.custom_call @hlopass.kernel(%[[FIRST]]#0, %arg2, %{{[^,]+}}) {{.*}}maximum
// CHECK-NEXT: return %[[SECOND]]
func.func @norm_inside_two_layers(%x: !wide, %first: tensor<1x1x48x32xf32>, %second: tensor<1x1x32x48xf32>) -> !wide {
  %y = stablehlo.convolution(%x, %first) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {} {batch_group_count = 1, feature_group_count = 1} : (!wide, tensor<1x1x48x32xf32>) -> !y
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %zeros = stablehlo.broadcast_in_dim %zero, dims = [] : (tensor<f32>) -> !y
  %sum = stablehlo.reduce(%y init: %zero) applies stablehlo.add across dimensions = [0, 1, 2] : (!y, tensor<f32>) -> !features
  %mean = stablehlo.broadcast_in_dim %sum, dims = [3] : (!features) -> !y
  %centred = stablehlo.subtract %y, %mean : !y
  %a = stablehlo.maximum %centred, %zeros : !y
  %z = stablehlo.convolution(%a, %second) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {} {batch_group_count = 1, feature_group_count = 1} : (!y, tensor<1x1x32x48xf32>) -> !wide
  return %z : !wide
}

// A layer with several taps would apply the activation for each of them, so that is stored.
// CHECK-LABEL: @activation_before_many_taps_is_stored
// CHECK: %[[A:.+]] = stablehlo.custom_call @hlopass.kernel(%arg0) {{.*}}tanh
// CHECK: stablehlo.custom_call @hlopass.kernel(%[[A]], %arg1)
func.func @activation_before_many_taps_is_stored(%x: !x, %k: !k) -> !y {
  %a = stablehlo.tanh %x : !x
  %y = stablehlo.convolution(%a, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {} {batch_group_count = 1, feature_group_count = 1} : (!x, !k) -> !y
  return %y : !y
}
