// RUN: hlopass-opt %s --kernels --vector-bits=256 --conv-select-form='form="implicit GEMM"' --conv-sink-transposes | FileCheck %s

!x = tensor<2x48x20x30xf32>
!k = tensor<48x48x3x3xf32>

// The bias and the sum move into the kernels' layout, so no transpose remains between the two kernels.
// CHECK-LABEL: @bias_and_sum_between_layers
// CHECK: %[[Y:.+]] = stablehlo.custom_call @hlopass.kernel
// CHECK: %[[B:.+]] = stablehlo.broadcast_in_dim %arg2, dims = [3] : (tensor<48xf32>) -> tensor<2x20x30x48xf32>
// CHECK-NEXT: stablehlo.add %[[Y]], %[[B]]
// CHECK-NOT: stablehlo.transpose {{.*}}600
// CHECK: stablehlo.reduce{{.*}} dimensions = [0, 1] : (tensor<2x600x48xf32>
// CHECK-NOT: stablehlo.transpose {{.*}}x20x30
// CHECK: stablehlo.custom_call @hlopass.kernel
func.func @bias_and_sum_between_layers(%x: !x, %k: !k, %b: tensor<48xf32>) -> (!x, tensor<48xf32>) {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, f, 0, 1]x[o, i, 0, 1]->[b, f, 0, 1], window = {pad = [[1, 1], [1, 1]]} {batch_group_count = 1, feature_group_count = 1} : (!x, !k) -> !x
  %bias = stablehlo.broadcast_in_dim %b, dims = [1] : (tensor<48xf32>) -> !x
  %z = stablehlo.add %y, %bias : !x
  %s = stablehlo.reduce(%z init: %zero) applies stablehlo.add across dimensions = [0, 2, 3] : (!x, tensor<f32>) -> tensor<48xf32>
  %w = stablehlo.convolution(%z, %k) dim_numbers = [b, f, 0, 1]x[o, i, 0, 1]->[b, f, 0, 1], window = {pad = [[1, 1], [1, 1]]} {batch_group_count = 1, feature_group_count = 1} : (!x, !k) -> !x
  return %w, %s : !x, tensor<48xf32>
}

// The argument and the result would each need a transpose.
// CHECK-LABEL: @residual_from_outside_stays
// CHECK: stablehlo.add %{{.+}}, %arg2 : tensor<2x48x20x30xf32>
func.func @residual_from_outside_stays(%x: !x, %k: !k, %r: !x) -> !x {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, f, 0, 1]x[o, i, 0, 1]->[b, f, 0, 1], window = {pad = [[1, 1], [1, 1]]} {batch_group_count = 1, feature_group_count = 1} : (!x, !k) -> !x
  %z = stablehlo.add %y, %r : !x
  return %z : !x
}
