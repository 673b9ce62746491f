// RUN: hlopass-opt %s --space-partition --remarks --verify-diagnostics | FileCheck %s

// This is the stencil that docs/architecture.md follows through the pass: u + roll(u, 1) + roll(u, -1), for 32 elements
// on 4 devices. Keep the two in step.

// CHECK-LABEL: @main
// CHECK: sdy.manual_computation{{.*}} (%[[U:.+]]: tensor<8xf32>) {
// CHECK-NEXT: %[[LAST:.+]] = stablehlo.slice %[[U]] [7:8]
// CHECK-NEXT: %[[BEFORE:.+]] = "stablehlo.collective_permute"(%[[LAST]]){{.*}}dense<{{\[}}[3, 0], [0, 1], [1, 2], [2, 3]]>
// CHECK-NEXT: %[[FIRST:.+]] = stablehlo.slice %[[U]] [0:1]
// CHECK-NEXT: %[[AFTER:.+]] = "stablehlo.collective_permute"(%[[FIRST]]){{.*}}dense<{{\[}}[1, 0], [2, 1], [3, 2], [0, 3]]>
// CHECK-NEXT: %[[WIDE:.+]] = stablehlo.concatenate %[[BEFORE]], %[[U]], %[[AFTER]], dim = 0
// CHECK-NEXT: %[[RIGHT:.+]] = stablehlo.slice %[[WIDE]] [0:8]
// CHECK-NEXT: %[[LEFT:.+]] = stablehlo.slice %[[WIDE]] [2:10]
// CHECK-NEXT: %[[SUM:.+]] = stablehlo.add %[[U]], %[[RIGHT]]
// CHECK-NEXT: %[[RESULT:.+]] = stablehlo.add %[[SUM]], %[[LEFT]]
// CHECK-NEXT: sdy.return %[[RESULT]]
module attributes {mhlo.num_partitions = 4 : i32} {
sdy.mesh @mesh = <["x"=4]>
func.func @main(%u: tensor<32xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>}) -> tensor<32xf32> {
  %0 = stablehlo.slice %u [31:32] : (tensor<32xf32>) -> tensor<1xf32>
  // expected-remark @+1 {{only halos are exchanged}}
  %1 = stablehlo.slice %u [0:31] : (tensor<32xf32>) -> tensor<31xf32>
  %right = stablehlo.concatenate %0, %1, dim = 0 : (tensor<1xf32>, tensor<31xf32>) -> tensor<32xf32>
  %sum = stablehlo.add %u, %right : tensor<32xf32>
  %2 = stablehlo.slice %u [1:32] : (tensor<32xf32>) -> tensor<31xf32>
  %3 = stablehlo.slice %u [0:1] : (tensor<32xf32>) -> tensor<1xf32>
  %left = stablehlo.concatenate %2, %3, dim = 0 : (tensor<31xf32>, tensor<1xf32>) -> tensor<32xf32>
  %result = stablehlo.add %sum, %left : tensor<32xf32>
  return %result : tensor<32xf32>
}
}
