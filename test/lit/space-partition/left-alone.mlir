// RUN: hlopass-opt %s --split-input-file --space-partition --remarks --verify-diagnostics | FileCheck %s --implicit-check-not=sdy.manual_computation

module attributes {mhlo.num_partitions = 8 : i32} {
sdy.mesh @mesh = <["a"=4, "b"=2]>
// CHECK-LABEL: @along_a_whole_dimension
func.func @along_a_whole_dimension(%x: tensor<32x6xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a"}, {}]>}) -> tensor<32x5xf32> {
  %y = stablehlo.slice %x [0:32, 1:6] : (tensor<32x6xf32>) -> tensor<32x5xf32>
  return %y : tensor<32x5xf32>
}

// CHECK-LABEL: @a_split_of_features
func.func @a_split_of_features(%x: tensor<192x6xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a"}, {}]>}) -> tensor<64x6xf32> {
  %y = stablehlo.slice %x [64:128, 0:6] : (tensor<192x6xf32>) -> tensor<64x6xf32>
  return %y : tensor<64x6xf32>
}

// CHECK-LABEL: @a_dense_matrix
func.func @a_dense_matrix(%x: tensor<32x5xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a"}, {}]>}) -> tensor<32x5xf32> {
  %rows = stablehlo.iota dim = 0 : tensor<32x32xf32>
  %y = stablehlo.dot_general %rows, %x, contracting_dims = [1] x [0] : (tensor<32x32xf32>, tensor<32x5xf32>) -> tensor<32x5xf32>
  return %y : tensor<32x5xf32>
}
}

// -----

module attributes {mhlo.num_partitions = 8 : i32} {
sdy.mesh @mesh = <["a"=4, "b"=2]>
// CHECK-LABEL: @a_computed_start
func.func @a_computed_start(%x: tensor<32x6xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a"}, {}]>}, %i: tensor<i32>) -> tensor<30x6xf32> {
  // expected-remark @+1 {{its indices along a sharded dimension are not constants}}
  %y = stablehlo.dynamic_slice %x, %i, %i, sizes = [30, 6] : (tensor<32x6xf32>, tensor<i32>, tensor<i32>) -> tensor<30x6xf32>
  return %y : tensor<30x6xf32>
}
}

// -----

module attributes {mhlo.num_partitions = 8 : i32} {
sdy.mesh @mesh = <["a"=4, "b"=2]>
// CHECK-LABEL: @opted_out
func.func @opted_out(%x: tensor<32x6xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a"}, {}]>}) -> tensor<32x6xf32> {
  // expected-remark @+1 {{it was traced inside hlopass.leave_alone()}}
  %y = stablehlo.reverse %x, dims = [0] {mhlo.frontend_attributes = {hlopass_leave_alone = "true"}} : tensor<32x6xf32>
  return %y : tensor<32x6xf32>
}
}

// -----

// CHECK-LABEL: @gspmd
module attributes {mhlo.num_partitions = 4 : i32} {
func.func @gspmd(%x: tensor<32x6xf32> {mhlo.sharding = "{devices=[4,1]<=[4]}"}) -> tensor<32x6xf32> {
  // expected-remark @+1 {{the module is for GSPMD}}
  %y = stablehlo.reverse %x, dims = [0] : tensor<32x6xf32>
  return %y : tensor<32x6xf32>
}
}
