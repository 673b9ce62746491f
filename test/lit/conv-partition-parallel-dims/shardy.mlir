// RUN: hlopass-opt %s --platform=cuda --conv-partition-parallel-dims --remarks --verify-diagnostics | FileCheck %s

// The manual region, the local convolution and the collectives for each way to shard a convolution.

module attributes {mhlo.num_partitions = 8 : i32} {
sdy.mesh @mesh = <["a"=4, "b"=2]>

// The kernel is not sharded, so it is split to match. Two parallel indices on a device become two groups.
// CHECK-LABEL: @parallel
// CHECK: sdy.manual_computation
// CHECK-SAME: in_shardings=[<@mesh, [{}, {"a"}, {}]>, <@mesh, [{"a"}, {}, {}]>] out_shardings=[<@mesh, [{}, {"a"}, {}]>] manual_axes={"a", "b"}
// CHECK: stablehlo.convolution{{.*}} feature_group_count = 2 {{.*}} (tensor<3x10xf32>, tensor<5x14xf32>) -> tensor<3x14xf32>
func.func @parallel(%x: tensor<3x8x5xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {"a"}, {}]>}, %k: tensor<8x5x7xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {}, {}]>}) -> tensor<3x8x7xf32> {
  // expected-remark @+1 {{each device convolves its own shard: parallel dimension 0 in 4 shards}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {stride = [7], lhs_dilate = [8]} {batch_group_count = 1, feature_group_count = 1} : (tensor<3x8x5xf32>, tensor<8x5x7xf32>) -> tensor<3x8x7xf32>
  return %y : tensor<3x8x7xf32>
}

// CHECK-LABEL: @reversals_cancel
// CHECK-NOT: stablehlo.reverse
// CHECK: sdy.manual_computation
// CHECK-NOT: stablehlo.reverse
func.func @reversals_cancel(%x: tensor<3x8x5xf32>, %k: tensor<8x5x7xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a"}, {}, {}]>}) -> tensor<3x8x7xf32> {
  %r = stablehlo.reverse %k, dims = [0] : tensor<8x5x7xf32>
  %c = sdy.sharding_constraint %r <@mesh, [{"a"}, {}, {}]> : tensor<8x5x7xf32>
  // expected-remark @+1 {{parallel dimension 0 in 4 shards}}
  %y = stablehlo.convolution(%x, %c) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {stride = [8], pad = [[7, 7]], lhs_dilate = [7]} {batch_group_count = 1, feature_group_count = 1} : (tensor<3x8x5xf32>, tensor<8x5x7xf32>) -> tensor<3x8x7xf32>
  return %y : tensor<3x8x7xf32>
}

// CHECK-LABEL: @uneven
// CHECK-COUNT-2: stablehlo.pad
// CHECK: sdy.manual_computation{{.*}}: tensor<3x2x5xf32>, %{{.+}}: tensor<2x5x7xf32>)
// CHECK: %[[Y:.+]] = stablehlo.slice %{{.+}} [0:3, 0:6, 0:7]
// CHECK: sdy.sharding_constraint %[[Y]] <@mesh, [{}, {"a"}, {}]>
func.func @uneven(%x: tensor<3x6x5xf32>, %k: tensor<6x5x7xf32>) -> tensor<3x6x7xf32> {
  %c = sdy.sharding_constraint %x <@mesh, [{}, {"a"}, {}]> : tensor<3x6x5xf32>
  // expected-remark @+1 {{parallel dimension 0 in 4 shards}}
  %y = stablehlo.convolution(%c, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {lhs_dilate = [6], rhs_dilate = [5]} {batch_group_count = 1, feature_group_count = 1} : (tensor<3x6x5xf32>, tensor<6x5x7xf32>) -> tensor<3x6x7xf32>
  return %y : tensor<3x6x7xf32>
}

// CHECK-LABEL: @groups_and_batch
// CHECK: in_shardings=[<@mesh, [{"b"}, {}, {"a"}, {}]>, <@mesh, [{}, {}, {"a"}, {}]>]
// CHECK: feature_group_count = 3 {{.*}} (tensor<2x9x6xf32>, tensor<3x2x15xf32>) -> tensor<2x7x15xf32>
func.func @groups_and_batch(%x: tensor<4x9x24xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"b"}, {}, {"a"}]>}, %k: tensor<3x2x60xf32>) -> tensor<4x7x60xf32> {
  // expected-remark @+1 {{batch in 2 shards, groups in 4 shards}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {stride = [1]} {batch_group_count = 1, feature_group_count = 12} : (tensor<4x9x24xf32>, tensor<3x2x60xf32>) -> tensor<4x7x60xf32>
  return %y : tensor<4x7x60xf32>
}

// CHECK-LABEL: @halo
// CHECK: %[[BEFORE:.+]] = "stablehlo.collective_permute"{{.*}}dense<{{\[}}[0, 2], [2, 4], [4, 6], [1, 3], [3, 5], [5, 7]]>{{.*}} -> tensor<3x2x5xf32>
// CHECK: %[[AFTER:.+]] = "stablehlo.collective_permute"{{.*}}dense<{{\[}}[2, 0], [4, 2], [6, 4], [3, 1], [5, 3], [7, 5]]>{{.*}} -> tensor<3x1x5xf32>
// CHECK: stablehlo.concatenate %[[BEFORE]], %{{.+}}, %[[AFTER]], dim = 1
// CHECK: pad = {{\[}}[0, 0]]{{.*}} (tensor<3x7x5xf32>, tensor<4x5x7xf32>) -> tensor<3x4x7xf32>
func.func @halo(%x: tensor<3x16x5xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {"a"}, {}]>}, %k: tensor<4x5x7xf32>) -> tensor<3x16x7xf32> {
  // expected-remark @+1 {{outputs of dimension 0 in 4 shards}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {pad = [[2, 1]]} {batch_group_count = 1, feature_group_count = 1} : (tensor<3x16x5xf32>, tensor<4x5x7xf32>) -> tensor<3x16x7xf32>
  return %y : tensor<3x16x7xf32>
}

// A kernel gradient. The sum over the taps is a reduce-scatter, since the result is sharded along that axis.
// The sum over the input features is an all-reduce.
// CHECK-LABEL: @sums
// CHECK: stablehlo.convolution{{.*}} (tensor<3x6x3xf32>, tensor<3x4x8xf32>) -> tensor<3x3x8xf32>
// CHECK: "stablehlo.reduce_scatter"{{.*}}dense<{{\[}}[0, 2, 4, 6], [1, 3, 5, 7]]>{{.*}}scatter_dimension = 2
// CHECK: "stablehlo.all_reduce"{{.*}}dense<{{\[}}[0, 1], [2, 3], [4, 5], [6, 7]]>
func.func @sums(%x: tensor<6x16x3xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"b"}, {"a"}, {}]>}, %dy: tensor<6x16x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"b"}, {"a"}, {}]>}) -> (tensor<3x3x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {}, {"a"}]>}) {
  // expected-remark @+1 {{input features in 2 shards, taps of dimension 0 in 4 shards}}
  %dk = stablehlo.convolution(%x, %dy) dim_numbers = [f, 0, b]x[i, 0, o]->[0, b, f], window = {pad = [[1, 1]]} {batch_group_count = 1, feature_group_count = 1} : (tensor<6x16x3xf32>, tensor<6x16x8xf32>) -> tensor<3x3x8xf32>
  return %dk : tensor<3x3x8xf32>
}

// CHECK-LABEL: @constant_kernel_moves_in
// CHECK-NOT: stablehlo.constant
// CHECK: sdy.manual_computation{{.*}}: tensor<1x4x1xf32>, %{{.+}}: tensor<1xi32>)
// CHECK: stablehlo.constant dense<{{.*}}> : tensor<3xf32>
func.func @constant_kernel_moves_in(%x: tensor<1x16x1xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {"a"}, {}]>}) -> tensor<1x16x1xf32> {
  %taps = stablehlo.constant dense<[1.0, 0.0, -1.0]> : tensor<3xf32>
  %k = stablehlo.reshape %taps : (tensor<3xf32>) -> tensor<3x1x1xf32>
  // expected-remark @+1 {{outputs of dimension 0 in 4 shards}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {pad = [[1, 1]]} {batch_group_count = 1, feature_group_count = 1} : (tensor<1x16x1xf32>, tensor<3x1x1xf32>) -> tensor<1x16x1xf32>
  return %y : tensor<1x16x1xf32>
}
}
