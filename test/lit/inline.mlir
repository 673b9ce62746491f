// RUN: hlopass-opt %s --inline | FileCheck %s

// Calls within calls are inlined, and the private function that is no longer called is erased.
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

// Inlining would lose the call's attribute.
// CHECK-LABEL: @a_call_with_an_attribute_stays
// CHECK-NEXT: call @once
func.func @a_call_with_an_attribute_stays(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = call @once(%x) {mhlo.frontend_attributes = {inlineable = "false"}} : (tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// The inliner stops when a function would be inlined into a copy of itself.
// CHECK-LABEL: func.func @recursive
// CHECK-NEXT: call @recursive
func.func @recursive(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = call @recursive(%x) : (tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}
