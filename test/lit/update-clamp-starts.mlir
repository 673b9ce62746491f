// RUN: hlopass-opt %s --split-input-file --update-clamp-starts --remarks --verify-diagnostics | FileCheck %s

// Which starts of a dynamic_update_slice are clamped, and which are left alone.

module attributes {mhlo.num_partitions = 4 : i32} {
sdy.mesh @mesh = <["a"=4]>
// Only the start along the sharded dimension is clamped, to the last place where the update fits.
// CHECK-LABEL: @main
// CHECK-SAME: %[[ROW:[a-z0-9]+]]: tensor<i32>, %[[COLUMN:[a-z0-9]+]]: tensor<i32>
// CHECK-DAG: %[[FIRST:.+]] = stablehlo.constant dense<0>
// CHECK-DAG: %[[LAST:.+]] = stablehlo.constant dense<30>
// CHECK: %[[START:.+]] = stablehlo.clamp %[[FIRST]], %[[ROW]], %[[LAST]]
// CHECK: stablehlo.dynamic_update_slice %{{.+}}, %{{.+}}, %[[START]], %[[COLUMN]]
func.func @main(%x: tensor<32x6xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a"}, {}]>}, %part: tensor<2x5xf32>, %row: tensor<i32>, %column: tensor<i32>) -> tensor<32x6xf32> {
  // expected-remark @+1 {{its start is clamped}}
  %y = stablehlo.dynamic_update_slice %x, %part, %row, %column : (tensor<32x6xf32>, tensor<2x5xf32>, tensor<i32>, tensor<i32>) -> tensor<32x6xf32>
  return %y : tensor<32x6xf32>
}
}

// -----

module attributes {mhlo.num_partitions = 4 : i32} {
sdy.mesh @mesh = <["a"=4]>
// A constant past the end stays a constant.
// CHECK-LABEL: @main
// CHECK: %[[START:.+]] = stablehlo.constant dense<31>
// CHECK-NEXT: stablehlo.dynamic_update_slice %{{.+}}, %{{.+}}, %[[START]], %
func.func @main(%x: tensor<32x6xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a"}, {}]>}, %part: tensor<1x6xf32>) -> tensor<32x6xf32> {
  %far = stablehlo.constant dense<70> : tensor<i32>
  // expected-remark @+1 {{its start is clamped}}
  %y = stablehlo.dynamic_update_slice %x, %part, %far, %far : (tensor<32x6xf32>, tensor<1x6xf32>, tensor<i32>, tensor<i32>) -> tensor<32x6xf32>
  return %y : tensor<32x6xf32>
}
}

// -----

module attributes {mhlo.num_partitions = 4 : i32} {
sdy.mesh @mesh = <["a"=4]>
// These stay: an update that fills the sharded dimension, a constant in range, and a start that is clamped already.
// CHECK-LABEL: @main
// CHECK: stablehlo.clamp
// CHECK-NOT: stablehlo.clamp
func.func @main(%x: tensor<32x6xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a"}, {}]>}, %column: tensor<32x1xf32>, %row: tensor<1x6xf32>, %i: tensor<i32>) -> tensor<32x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %last = stablehlo.constant dense<31> : tensor<i32>
  %safe = stablehlo.clamp %zero, %i, %last : tensor<i32>
  %a = stablehlo.dynamic_update_slice %x, %column, %i, %i : (tensor<32x6xf32>, tensor<32x1xf32>, tensor<i32>, tensor<i32>) -> tensor<32x6xf32>
  %b = stablehlo.dynamic_update_slice %a, %row, %last, %i : (tensor<32x6xf32>, tensor<1x6xf32>, tensor<i32>, tensor<i32>) -> tensor<32x6xf32>
  %c = stablehlo.dynamic_update_slice %b, %row, %safe, %i : (tensor<32x6xf32>, tensor<1x6xf32>, tensor<i32>, tensor<i32>) -> tensor<32x6xf32>
  return %c : tensor<32x6xf32>
}
}

// -----

// An update on one device stays.
// CHECK-LABEL: @main
// CHECK-NOT: stablehlo.clamp
func.func @main(%x: tensor<32xf32>, %part: tensor<1xf32>, %i: tensor<i32>) -> tensor<32xf32> {
  %y = stablehlo.dynamic_update_slice %x, %part, %i : (tensor<32xf32>, tensor<1xf32>, tensor<i32>) -> tensor<32xf32>
  return %y : tensor<32xf32>
}
