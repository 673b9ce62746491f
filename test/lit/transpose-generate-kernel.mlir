// RUN: hlopass-opt %s --kernels --vector-bits=256 --conv-select-form --transpose-generate-kernel | FileCheck %s
// RUN: hlopass-opt %s --conv-select-form --transpose-generate-kernel | FileCheck %s --check-prefix=PORTABLE

// PORTABLE-NOT: custom_call

!x = tensor<4x14x12x192xf32>
!dy = tensor<4x12x10x160xf32>

// CHECK-LABEL: @gradient_in_oihw
// CHECK: stablehlo.custom_call @hlopass.kernel(%arg0, %arg1)
// CHECK-NOT: call @hlopass.flatten
// CHECK: %[[OIHW:.+]] = stablehlo.custom_call @hlopass.kernel({{.*}}Transpose{{.*}} -> tensor<160x192x3x3xf32>
// CHECK-NEXT: return %[[OIHW]]
func.func @gradient_in_oihw(%x: !x, %dy: !dy) -> tensor<160x192x3x3xf32> {
  %k = stablehlo.convolution(%x, %dy) dim_numbers = [f, 0, 1, b]x[i, 0, 1, o]->[f, b, 0, 1], window = {} {batch_group_count = 1, feature_group_count = 1} : (!x, !dy) -> tensor<160x192x3x3xf32>
  return %k : tensor<160x192x3x3xf32>
}

// CHECK-LABEL: @activations_and_a_last_axis_that_stays
// CHECK-NOT: Transpose
// CHECK-COUNT-2: stablehlo.transpose
// CHECK-NOT: Transpose
func.func @activations_and_a_last_axis_that_stays(%x: !x, %k: tensor<192x3x3x160xf32>) -> tensor<4x160x12x10xf32> {
  %t = stablehlo.transpose %k, dims = [1, 2, 0, 3] : (tensor<192x3x3x160xf32>) -> tensor<3x3x192x160xf32>
  %y = stablehlo.convolution(%x, %t) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {} {batch_group_count = 1, feature_group_count = 1} : (!x, tensor<3x3x192x160xf32>) -> !dy
  %z = stablehlo.transpose %y, dims = [0, 3, 1, 2] : (!dy) -> tensor<4x160x12x10xf32>
  return %z : tensor<4x160x12x10xf32>
}
