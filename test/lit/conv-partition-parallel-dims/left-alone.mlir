// RUN: hlopass-opt %s --conv-partition-parallel-dims --remarks --verify-diagnostics --split-input-file | FileCheck %s --implicit-check-not=manual_computation

// Convolutions that get no manual region. A near miss gets a remark that names the cause.

sdy.mesh @mesh = <["a"=4, "b"=2]>
sdy.mesh @shuffled = <["c"=8], device_ids=[3, 1, 4, 0, 5, 2, 6, 7]>

// CHECK-LABEL: @not_sharded
func.func @not_sharded(%x: tensor<3x8x5xf32>, %k: tensor<8x5x7xf32>) -> tensor<3x8x7xf32> {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {stride = [7], lhs_dilate = [8]} {batch_group_count = 1, feature_group_count = 1} : (tensor<3x8x5xf32>, tensor<8x5x7xf32>) -> tensor<3x8x7xf32>
  return %y : tensor<3x8x7xf32>
}

// XLA partitions this well, and no form would make one shard of it faster.
// CHECK-LABEL: @dense_and_data_parallel
func.func @dense_and_data_parallel(%x: tensor<16x9x9x32xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a", "b"}, {}, {}, {}]>}, %k: tensor<3x3x32x64xf32>) -> tensor<16x7x7x64xf32> {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {stride = [1, 1]} {batch_group_count = 1, feature_group_count = 1} : (tensor<16x9x9x32xf32>, tensor<3x3x32x64xf32>) -> tensor<16x7x7x64xf32>
  return %y : tensor<16x7x7x64xf32>
}

// CHECK-LABEL: @opted_out
func.func @opted_out(%x: tensor<4x9x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a"}, {}, {}]>}, %k: tensor<3x1x8xf32>) -> tensor<4x7x8xf32> {
  // expected-remark @+1 {{inside hlopass.leave_alone()}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {stride = [1]} {batch_group_count = 1, feature_group_count = 8, mhlo.frontend_attributes = {hlopass_leave_alone = "true"}} : (tensor<4x9x8xf32>, tensor<3x1x8xf32>) -> tensor<4x7x8xf32>
  return %y : tensor<4x7x8xf32>
}

// CHECK-LABEL: @meshes_do_not_line_up
func.func @meshes_do_not_line_up(%x: tensor<4x9x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a"}, {}, {}]>}, %k: tensor<3x1x8xf32> {sdy.sharding = #sdy.sharding<@shuffled, [{}, {}, {"c"}]>}) -> tensor<4x7x8xf32> {
  // expected-remark @+1 {{not on one mesh}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {stride = [1]} {batch_group_count = 1, feature_group_count = 8} : (tensor<4x9x8xf32>, tensor<3x1x8xf32>) -> tensor<4x7x8xf32>
  return %y : tensor<4x7x8xf32>
}

// CHECK-LABEL: @empty
func.func @empty(%x: tensor<4x2x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a"}, {}, {}]>}, %k: tensor<3x1x8xf32>) -> tensor<4x0x8xf32> {
  // expected-remark @+1 {{is empty}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {stride = [1]} {batch_group_count = 1, feature_group_count = 8} : (tensor<4x2x8xf32>, tensor<3x1x8xf32>) -> tensor<4x0x8xf32>
  return %y : tensor<4x0x8xf32>
}

// -----

sdy.mesh @mesh = <["a"=4]>

// CHECK-LABEL: @unreduced
func.func @unreduced(%x: tensor<4x9x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {}, {"a"}]>}, %k: tensor<3x8x5xf32>) -> (tensor<4x7x5xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {}, {}], unreduced={"a"}>}) {
  // From JAX 0.12.2 on, Shardy refuses to propagate through unreduced axes.
  // expected-remark-re @+1 {{left alone: {{.* is unreduced|its sharding is not known}}}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {stride = [1]} {batch_group_count = 1, feature_group_count = 1, sdy.sharding = #sdy.sharding_per_value<[<@mesh, [{}, {}, {}], unreduced={"a"}>]>} : (tensor<4x9x8xf32>, tensor<3x8x5xf32>) -> tensor<4x7x5xf32>
  return %y : tensor<4x7x5xf32>
}

// -----

sdy.mesh @mesh = <["a"=4]>

// CHECK-LABEL: @both_dialects
func.func @both_dialects(%x: tensor<4x9x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a"}, {}, {}]>}, %k: tensor<3x1x8xf32> {mhlo.sharding = "{replicated}"}) -> tensor<4x7x8xf32> {
  // expected-remark @+1 {{its sharding is not known}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {stride = [1]} {batch_group_count = 1, feature_group_count = 8} : (tensor<4x9x8xf32>, tensor<3x1x8xf32>) -> tensor<4x7x8xf32>
  return %y : tensor<4x7x8xf32>
}

// -----

sdy.mesh @mesh = <["a"=4]>

// CHECK-LABEL: @dynamic
func.func @dynamic(%x: tensor<?x9x8xf32>, %k: tensor<3x1x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {}, {"a"}]>}) -> tensor<?x7x8xf32> {
  // expected-remark @+1 {{has a dynamic shape}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {stride = [1]} {batch_group_count = 1, feature_group_count = 8} : (tensor<?x9x8xf32>, tensor<3x1x8xf32>) -> tensor<?x7x8xf32>
  return %y : tensor<?x7x8xf32>
}

// -----

// CHECK-LABEL: @too_many_devices
func.func @too_many_devices(%x: tensor<4x9x8xf32> {mhlo.sharding = "{devices=[1,1073741824,1]<=[1073741824]}"}, %k: tensor<3x1x8xf32>) -> tensor<4x7x8xf32> {
  // expected-remark @+1 {{past the limit of 1048576 devices}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {stride = [1]} {batch_group_count = 1, feature_group_count = 8, mhlo.sharding = "{devices=[1,1073741824,1]<=[1073741824]}"} : (tensor<4x9x8xf32>, tensor<3x1x8xf32>) -> tensor<4x7x8xf32>
  return %y : tensor<4x7x8xf32>
}
