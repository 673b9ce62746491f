// The command takes the flags of `mlir-opt`, mixes jaxlib's passes with hlopass's, and goes on after an expected error.

// RUN: hlopass-opt -split-input-file -verify-diagnostics -cse --hlopass-pipeline="platform=cuda" < %s | FileCheck %s

// CHECK-LABEL: @common_subexpression
// CHECK: %[[SUM:.+]] = stablehlo.add
// CHECK-NEXT: return %[[SUM]], %[[SUM]]
func.func @common_subexpression(%x: tensor<2xf32>) -> (tensor<2xf32>, tensor<2xf32>) {
  %a = stablehlo.add %x, %x : tensor<2xf32>
  %b = stablehlo.add %x, %x : tensor<2xf32>
  return %a, %b : tensor<2xf32>, tensor<2xf32>
}

// -----

func.func @wrong_result(%x: tensor<2xf32>) -> tensor<3xf32> {
  // expected-error @+1 {{doesn't match function result type}}
  return %x : tensor<2xf32>
}

// -----

// CHECK-LABEL: @after_an_expected_error
func.func @after_an_expected_error() {
  return
}
