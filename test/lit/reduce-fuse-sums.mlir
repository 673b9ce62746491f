// RUN: hlopass-opt %s --kernels --vector-bits=256 --reduce-fuse-sums | FileCheck %s
// RUN: hlopass-opt %s --reduce-fuse-sums | FileCheck %s --check-prefix=PORTABLE

// PORTABLE-NOT: custom_call

!x = tensor<30x400x24xf32>

// The kernel gives a row of partial sums for each task, and XLA adds those up.
// CHECK-LABEL: @product
// CHECK: %[[PARTS:.+]] = stablehlo.custom_call @hlopass.kernel(%arg0, %arg1)
// CHECK: %[[WIDE:.+]] = stablehlo.convert %[[PARTS]] {{.*}} -> tensor<{{[0-9]+}}x24xf64>
// CHECK: %[[SUMS:.+]] = stablehlo.reduce(%[[WIDE]] {{.*}} dimensions = [0]
// CHECK: stablehlo.convert %[[SUMS]] {{.*}} -> tensor<24xf32>
func.func @product(%x: !x, %y: !x) -> tensor<24xf32> {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %p = stablehlo.multiply %x, %y : !x
  %s = stablehlo.reduce(%p init: %zero) applies stablehlo.add across dimensions = [0, 1] : (!x, tensor<f32>) -> tensor<24xf32>
  return %s : tensor<24xf32>
}

// CHECK-LABEL: @sum_of_an_argument_stays
// CHECK-NOT: custom_call
func.func @sum_of_an_argument_stays(%x: !x) -> tensor<24xf32> {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %s = stablehlo.reduce(%x init: %zero) applies stablehlo.add across dimensions = [0, 1] : (!x, tensor<f32>) -> tensor<24xf32>
  return %s : tensor<24xf32>
}

// CHECK-LABEL: @other_dimensions_stay
// CHECK-NOT: custom_call
func.func @other_dimensions_stay(%x: !x) -> tensor<30xf32> {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %p = stablehlo.multiply %x, %x : !x
  %s = stablehlo.reduce(%p init: %zero) applies stablehlo.add across dimensions = [1, 2] : (!x, tensor<f32>) -> tensor<30xf32>
  return %s : tensor<30xf32>
}
