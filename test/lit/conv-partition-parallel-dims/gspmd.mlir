// RUN: hlopass-opt %s --platform=cuda --conv-partition-parallel-dims --remarks --verify-diagnostics | FileCheck %s --implicit-check-not=sdy

// A module with GSPMD's shardings gets GSPMD's manual regions, and no op of Shardy's.

module attributes {mhlo.num_partitions = 8 : i32} {

// The input's sharding is known only by propagation, through the transpose.
// CHECK-LABEL: @parallel
// CHECK: %[[X:.+]] = stablehlo.custom_call @Sharding{{.*}}"{devices=[1,4,1,2]<=[8] last_tile_dim_replicate}"
// CHECK: @SPMDFullToShardShape(%[[X]]) {mhlo.sharding = "{manual}"} : (tensor<3x8x5xf32>) -> tensor<3x2x5xf32>
// CHECK: @Sharding{{.*}}"{devices=[4,1,1,2]<=[8] last_tile_dim_replicate}"
// CHECK: stablehlo.convolution{{.*}} feature_group_count = 2
// CHECK: @SPMDShardToFullShape{{.*}}"{devices=[1,4,1,2]<=[8] last_tile_dim_replicate}"{{.*}} -> tensor<3x8x7xf32>
func.func @parallel(%a: tensor<8x3x5xf32> {mhlo.sharding = "{devices=[4,1,1,2]<=[8] last_tile_dim_replicate}"}, %k: tensor<8x5x7xf32>) -> tensor<3x8x7xf32> {
  %x = stablehlo.transpose %a, dims = [1, 0, 2] : (tensor<8x3x5xf32>) -> tensor<3x8x5xf32>
  // expected-remark @+1 {{parallel dimension 0 in 4 shards}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {stride = [7], lhs_dilate = [8]} {batch_group_count = 1, feature_group_count = 1} : (tensor<3x8x5xf32>, tensor<8x5x7xf32>) -> tensor<3x8x7xf32>
  return %y : tensor<3x8x7xf32>
}

// CHECK-LABEL: @listed_devices
// CHECK: collective_permute{{.*}}dense<{{\[}}[3, 1], [1, 4], [4, 0], [0, 5], [5, 2], [2, 6], [6, 7]]>
// CHECK: @SPMDShardToFullShape{{.*}}"{devices=[1,8,1]3,1,4,0,5,2,6,7}"
func.func @listed_devices(%x: tensor<3x16x5xf32> {mhlo.sharding = "{devices=[1,8,1]3,1,4,0,5,2,6,7}"}, %k: tensor<2x5x7xf32>) -> tensor<3x16x7xf32> {
  // expected-remark @+1 {{outputs of dimension 0 in 8 shards}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {pad = [[1, 0]]} {batch_group_count = 1, feature_group_count = 1} : (tensor<3x16x5xf32>, tensor<2x5x7xf32>) -> tensor<3x16x7xf32>
  return %y : tensor<3x16x7xf32>
}

// CHECK-LABEL: @partly_manual_stays
// CHECK: %[[X:.+]] = stablehlo.custom_call @SPMDFullToShardShape
// CHECK-NEXT: stablehlo.convolution(%[[X]],
func.func @partly_manual_stays(%a: tensor<4x9x8xf32>, %k: tensor<3x1x8xf32>) -> tensor<2x7x8xf32> {
  %x = stablehlo.custom_call @SPMDFullToShardShape(%a) {mhlo.sharding = "{devices=[1,1,4,2]<=[8] last_tile_dims={manual}}"} : (tensor<4x9x8xf32>) -> tensor<2x9x8xf32>
  // expected-remark @+1 {{GSPMD runs manually on only some}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {stride = [1]} {batch_group_count = 1, feature_group_count = 8} : (tensor<2x9x8xf32>, tensor<3x1x8xf32>) -> tensor<2x7x8xf32>
  return %y : tensor<2x7x8xf32>
}
}
