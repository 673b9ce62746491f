// RUN: hlopass-opt %s --split-input-file --space-partition --remarks --verify-diagnostics | FileCheck %s --implicit-check-not=sdy.manual_computation

// None of these programs gets a region. Those that need no halo get no remark either.

module attributes {mhlo.num_partitions = 8 : i32} {
sdy.mesh @mesh = <["a"=4, "b"=2]>
// CHECK-LABEL: @along_an_unsharded_dimension
func.func @along_an_unsharded_dimension(%x: tensor<32x6xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a"}, {}]>}) -> tensor<32x5xf32> {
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

module attributes {mhlo.num_partitions = 4 : i32} {
sdy.mesh @mesh = <["a"=4]>
// A halo element that stands for padding could be chosen as the maximum.
// CHECK-LABEL: @padded_pool
func.func @padded_pool(%x: tensor<32xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a"}]>}, %dy: tensor<32xf32>) -> tensor<32xf32> {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  // expected-remark @+1 {{this select_and_scatter cannot be split along dimension 0 of an operand, which is sharded}}
  %dx = "stablehlo.select_and_scatter"(%x, %dy, %zero) <{padding = dense<1> : tensor<1x2xi64>, window_dimensions = array<i64: 3>}> ({
  ^bb0(%p: tensor<f32>, %q: tensor<f32>):
    %keeps = stablehlo.compare GE, %p, %q : (tensor<f32>, tensor<f32>) -> tensor<i1>
    stablehlo.return %keeps : tensor<i1>
  }, {
  ^bb0(%p: tensor<f32>, %q: tensor<f32>):
    %s = stablehlo.add %p, %q : tensor<f32>
    stablehlo.return %s : tensor<f32>
  }) : (tensor<32xf32>, tensor<32xf32>, tensor<f32>) -> tensor<32xf32>
  return %dx : tensor<32xf32>
}

// With a reversed window, a shard's taps would meet another shard's inputs.
// CHECK-LABEL: @reversed_taps
func.func @reversed_taps(%x: tensor<1x32x1xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {"a"}, {}]>}, %k: tensor<32x1x1xf32>) -> (tensor<1x3x1xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {}, {}]>}) {
  // expected-remark @+1 {{this convolution cannot be split along dimension 1 of an operand, which is sharded}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {pad = [[1, 1]], reverse = [true]} {batch_group_count = 1, feature_group_count = 1} : (tensor<1x32x1xf32>, tensor<32x1x1xf32>) -> tensor<1x3x1xf32>
  return %y : tensor<1x3x1xf32>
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

// -----

module attributes {mhlo.num_partitions = 4 : i32} {
sdy.mesh @mesh = <["a"=4]>
// One convolution with a sharded parallel dimension turns the pass off for the module, so the flip gets no region.
// CHECK-LABEL: @parallel_dimension
func.func @parallel_dimension(%x: tensor<3x8x5xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {"a"}, {}]>}, %k: tensor<8x5x7xf32>) -> (tensor<3x8x7xf32>, tensor<3x8x5xf32>) {
  // expected-remark @+1 {{skips the whole module for this convolution: it is sharded along a parallel dimension}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {stride = [7], lhs_dilate = [8]} {batch_group_count = 1, feature_group_count = 1} : (tensor<3x8x5xf32>, tensor<8x5x7xf32>) -> tensor<3x8x7xf32>
  %flipped = stablehlo.reverse %x, dims = [1] : tensor<3x8x5xf32>
  return %y, %flipped : tensor<3x8x7xf32>, tensor<3x8x5xf32>
}
}
