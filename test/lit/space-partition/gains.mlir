// RUN: hlopass-opt %s --split-input-file --space-partition=only-gains=true --remarks --verify-diagnostics | FileCheck %s

// With only-gains, as in the default pipeline, a region is kept only if it pays.

module attributes {mhlo.num_partitions = 4 : i32} {
sdy.mesh @mesh = <["a"=4]>
// A row is copied to its neighbour. Each shard updates one row in place, and all but the first keep what it held.
// CHECK-LABEL: @main
// CHECK: sdy.manual_computation
// CHECK-NOT: collective_permute
// CHECK: stablehlo.select {{.*}} tensor<1x6xf32>
// CHECK: stablehlo.dynamic_update_slice {{.*}} (tensor<64x6xf32>, tensor<1x6xf32>,
func.func @main(%x: tensor<256x6xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a"}, {}]>}) -> tensor<256x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %row = stablehlo.slice %x [1:2, 0:6] : (tensor<256x6xf32>) -> tensor<1x6xf32>
  // expected-remark @+1 {{nothing moves between devices}}
  %y = stablehlo.dynamic_update_slice %x, %row, %zero, %zero : (tensor<256x6xf32>, tensor<1x6xf32>, tensor<i32>, tensor<i32>) -> tensor<256x6xf32>
  return %y : tensor<256x6xf32>
}
}

// -----

module attributes {mhlo.num_partitions = 4 : i32} {
sdy.mesh @mesh = <["a"=4]>
// XLA needs one permute for one shift, as a region would.
// CHECK-LABEL: @main
// CHECK-NOT: sdy.manual_computation
func.func @main(%x: tensor<32x5xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a"}, {}]>}) -> tensor<32x5xf32> {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  // expected-remark @+1 {{XLA is expected to move 20 bytes, and a region would move 20}}
  %y = stablehlo.pad %x, %zero, low = [1, 0], high = [-1, 0], interior = [0, 0] : (tensor<32x5xf32>, tensor<f32>) -> tensor<32x5xf32>
  return %y : tensor<32x5xf32>
}
}

// -----

module attributes {mhlo.num_partitions = 4 : i32} {
sdy.mesh @mesh = <["a"=4]>
// Stock's result of a repeat is replicated. So the operand is gathered, which is half as large, and not the result.
// CHECK-LABEL: @main
// CHECK: %[[WHOLE:.+]] = sdy.sharding_constraint %arg0 <@mesh, [{}, {}]>
// CHECK: "stablehlo.gather"(%[[WHOLE]],
func.func @main(%x: tensor<32x5xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a"}, {}]>}) -> tensor<64x5xf32> {
  %indices = stablehlo.iota dim = 0 : tensor<64x1xi32>
  %two = stablehlo.constant dense<2> : tensor<64x1xi32>
  %rows = stablehlo.divide %indices, %two : tensor<64x1xi32>
  // expected-remark @+2 {{its operand is gathered}}
  // expected-remark @+1 {{state out_shardings to keep it sharded}}
  %y = "stablehlo.gather"(%x, %rows) <{dimension_numbers = #stablehlo.gather<offset_dims = [1], collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>, slice_sizes = array<i64: 1, 5>}> : (tensor<32x5xf32>, tensor<64x1xi32>) -> tensor<64x5xf32>
  return %y : tensor<64x5xf32>
}
}
