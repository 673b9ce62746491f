// RUN: hlopass-opt %s --platform=cpu --window-select-form --remarks --verify-diagnostics | FileCheck %s
// RUN: hlopass-opt %s --platform=cuda --window-select-form | FileCheck %s --check-prefix=GPU

// The StableHLO forms of windowed ops on CPU, and the near misses. On a GPU every op stays.

// GPU-NOT: hlopass.planned
// GPU: stablehlo.select_and_scatter

// CHECK-LABEL: @max_pool_gradient
// CHECK-NOT: stablehlo.select_and_scatter
// CHECK: stablehlo.compare
// CHECK: stablehlo.select
// CHECK-NOT: stablehlo.select_and_scatter
func.func @max_pool_gradient(%x: tensor<8x64x64x16xf32>, %dy: tensor<8x32x32x16xf32>) -> tensor<8x64x64x16xf32> {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  // expected-remark @+1 {{masks of the chosen tap}}
  %dx = "stablehlo.select_and_scatter"(%x, %dy, %zero) <{window_dimensions = array<i64: 1, 2, 2, 1>, window_strides = array<i64: 1, 2, 2, 1>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %c = stablehlo.compare GE, %a, %b : (tensor<f32>, tensor<f32>) -> tensor<i1>
    stablehlo.return %c : tensor<i1>
  }, {
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %c = stablehlo.add %a, %b : tensor<f32>
    stablehlo.return %c : tensor<f32>
  }) : (tensor<8x64x64x16xf32>, tensor<8x32x32x16xf32>, tensor<f32>) -> tensor<8x64x64x16xf32>
  return %dx : tensor<8x64x64x16xf32>
}

// CHECK-LABEL: @large_window
// CHECK-NOT: array<i64: 11, 11>
// CHECK-COUNT-2: hlopass.planned
// CHECK-NOT: stablehlo.subtract
func.func @large_window(%x: tensor<256x256xf32>) -> tensor<246x246xf32> {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  // expected-remark @+1 {{short windows, one dimension at a time}}
  %y = "stablehlo.reduce_window"(%x, %zero) <{window_dimensions = array<i64: 11, 11>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %c = stablehlo.add %a, %b : tensor<f32>
    stablehlo.return %c : tensor<f32>
  }) : (tensor<256x256xf32>, tensor<f32>) -> tensor<246x246xf32>
  return %y : tensor<246x246xf32>
}

// CHECK-LABEL: @divisor_of_a_mean
// CHECK-NOT: stablehlo.reduce_window
// CHECK: stablehlo.multiply
// CHECK-NOT: stablehlo.reduce_window
func.func @divisor_of_a_mean(%x: tensor<148x148xf32>) -> tensor<148x148xf32> {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %ones = stablehlo.constant dense<1.0> : tensor<148x148xf32>
  // expected-remark @+1 {{a product of counts}}
  %y = "stablehlo.reduce_window"(%ones, %zero) <{window_dimensions = array<i64: 3, 3>, padding = dense<1> : tensor<2x2xi64>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %c = stablehlo.add %a, %b : tensor<f32>
    stablehlo.return %c : tensor<f32>
  }) : (tensor<148x148xf32>, tensor<f32>) -> tensor<148x148xf32>
  return %y : tensor<148x148xf32>
}

// CHECK-LABEL: @another_reducer_stays
// CHECK: array<i64: 11, 11>
func.func @another_reducer_stays(%x: tensor<256x256xf32>) -> tensor<246x246xf32> {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  // expected-remark @+1 {{reducer}}
  %y = "stablehlo.reduce_window"(%x, %zero) <{window_dimensions = array<i64: 11, 11>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %c = stablehlo.subtract %a, %b : tensor<f32>
    stablehlo.return %c : tensor<f32>
  }) : (tensor<256x256xf32>, tensor<f32>) -> tensor<246x246xf32>
  return %y : tensor<246x246xf32>
}

// CHECK-LABEL: @a_small_op_stays
// CHECK: array<i64: 7, 7>
func.func @a_small_op_stays(%x: tensor<9x9xf32>) -> tensor<3x3xf32> {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  // expected-remark @+1 {{too small to gain}}
  %y = "stablehlo.reduce_window"(%x, %zero) <{window_dimensions = array<i64: 7, 7>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %c = stablehlo.add %a, %b : tensor<f32>
    stablehlo.return %c : tensor<f32>
  }) : (tensor<9x9xf32>, tensor<f32>) -> tensor<3x3xf32>
  return %y : tensor<3x3xf32>
}
