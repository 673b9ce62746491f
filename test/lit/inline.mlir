// RUN: hlopass-opt %s --inline | FileCheck %s

// CHECK-LABEL: @nested
// CHECK-NEXT: %[[ONE:.+]] = stablehlo.sine %arg0
// CHECK-NEXT: %[[TWO:.+]] = stablehlo.sine %[[ONE]]
// CHECK-NEXT: return %[[TWO]]
// CHECK-NOT: @twice
func.func @nested(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = call @twice(%x) : (tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}

func.func private @twice(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = call @once(%x) : (tensor<4xf32>) -> tensor<4xf32>
  %z = call @once(%y) : (tensor<4xf32>) -> tensor<4xf32>
  return %z : tensor<4xf32>
}

func.func private @once(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = stablehlo.sine %x : tensor<4xf32>
  return %y : tensor<4xf32>
}

// CHECK-LABEL: @a_call_with_an_attribute_stays
// CHECK-NEXT: call @once
func.func @a_call_with_an_attribute_stays(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = call @once(%x) {mhlo.frontend_attributes = {inlineable = "false"}} : (tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// CHECK-LABEL: func.func @recursive
// CHECK-NEXT: call @recursive
func.func @recursive(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = call @recursive(%x) : (tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}
