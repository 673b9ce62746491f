// RUN: hlopass-opt %s --sharding-resolve-groups --sharding-resolve-groups --split-input-file --remarks --verify-diagnostics | FileCheck %s

// Members take their group's sharding, and conflicts are errors. The pass runs twice, and only the first run may rewrite.

// CHECK-LABEL: @shard_as
// CHECK-SAME: "{devices=[2,2]<=[4] shard_as 1}"{{.*}}"{devices=[2,2]<=[4] shard_as 1}"
// CHECK: "{{[{][{]}}replicated}, {devices=[2,2]<=[4] shard_as 1}}"
// expected-remark @+1 {{argument 1 of @shard_as takes {devices=[2,2]<=[4]} from group 1}}
func.func @shard_as(%x: tensor<4x6xf32> {mhlo.sharding = "{devices=[2,2]<=[4] shard_as 1}"}, %y: tensor<4x6xf32> {mhlo.sharding = "{unknown shard_as 1}"}) -> tensor<4x6xf32> {
  // expected-remark @+1 {{from group 1}}
  %z:2 = stablehlo.optimization_barrier {mhlo.sharding = "{{replicated}, {unknown shard_as 1}}"} %x, %y : tensor<4x6xf32>, tensor<4x6xf32>
  return %z#1 : tensor<4x6xf32>
}

// CHECK-LABEL: @shard_like
// CHECK: stablehlo.abs{{.*}}"{devices=[4]<=[4] shard_like 2}"
// CHECK: stablehlo.sine{{.*}}"{replicated shard_like 2}"
// CHECK: stablehlo.cosine{{.*}}"{devices=[4]<=[4] shard_like 2}"
func.func @shard_like(%x: tensor<8xf32>) -> tensor<8xf32> {
  %0 = stablehlo.abs %x {mhlo.sharding = "{devices=[4]<=[4] shard_like 2}"} : tensor<8xf32>
  %1 = stablehlo.sine %0 {mhlo.sharding = "{replicated shard_like 2}"} : tensor<8xf32>
  // expected-remark @+1 {{takes {devices=[4]<=[4]} from group 2}}
  %2 = stablehlo.cosine %1 {mhlo.sharding = "{unknown shard_like 2}"} : tensor<8xf32>
  return %2 : tensor<8xf32>
}

// -----

// What JAX's shard_alike writes: no member states a sharding, but propagation brings one.
// CHECK-LABEL: @from_propagation
// CHECK-COUNT-2: @Sharding{{.*}}"{devices=[4]<=[4] shard_as 0}"
func.func @from_propagation(%x: tensor<8xf32> {mhlo.sharding = "{devices=[4]<=[4]}"}, %y: tensor<8xf32>) -> (tensor<8xf32>, tensor<8xf32>) {
  // expected-remark @+1 {{from group 0}}
  %0 = stablehlo.custom_call @Sharding(%x) {has_side_effect = true, mhlo.sharding = "{unknown shard_as 0}"} : (tensor<8xf32>) -> tensor<8xf32>
  // expected-remark @+1 {{from group 0}}
  %1 = stablehlo.custom_call @Sharding(%y) {has_side_effect = true, mhlo.sharding = "{unknown shard_as 0}"} : (tensor<8xf32>) -> tensor<8xf32>
  return %0, %1 : tensor<8xf32>, tensor<8xf32>
}

// -----

// CHECK-LABEL: @unspecified_dimensions_join
// CHECK-COUNT-2: {backend_config = "", mhlo.sharding = "{devices=[2,2]<=[4] shard_as 0}"}
func.func @unspecified_dimensions_join(%x: tensor<4x6xf32>) -> tensor<4x6xf32> {
  // expected-remark @+1 {{from group 0}}
  %0 = stablehlo.custom_call @Sharding(%x) {backend_config = "unspecified_dims=[1]", mhlo.sharding = "{devices=[2,1,2]<=[4] last_tile_dim_replicate shard_as 0}"} : (tensor<4x6xf32>) -> tensor<4x6xf32>
  // expected-remark @+1 {{from group 0}}
  %1 = stablehlo.custom_call @Sharding(%0) {backend_config = "unspecified_dims=[0]", mhlo.sharding = "{devices=[1,2,2]<=[2,2]T(1,0) last_tile_dim_replicate shard_as 0}"} : (tensor<4x6xf32>) -> tensor<4x6xf32>
  return %1 : tensor<4x6xf32>
}

// -----

// CHECK-LABEL: @no_member_states_a_sharding
// CHECK-SAME: "{unknown shard_as 5}"
// expected-remark @+1 {{nothing determines the sharding of group 5}}
func.func @no_member_states_a_sharding(%x: tensor<8xf32> {mhlo.sharding = "{unknown shard_as 5}"}) -> tensor<8xf32> {
  return %x : tensor<8xf32>
}

// -----

func.func @conflict(%x: tensor<8xf32> {mhlo.sharding = "{devices=[2]0,1 shard_as 1}"}) -> tensor<8xf32> {
  // expected-error @+1 {{stablehlo.abs has {devices=[2]1,0}, which conflicts with {devices=[2]0,1} of argument 0 of @conflict in group 1}}
  %0 = stablehlo.abs %x {mhlo.sharding = "{devices=[2]1,0 shard_as 1}"} : tensor<8xf32>
  return %0 : tensor<8xf32>
}

// -----

func.func @other_rank(%x: tensor<8xf32> {mhlo.sharding = "{devices=[2]0,1 shard_as 1}"}) -> tensor<2x4xf32> {
  // expected-error @+1 {{it tiles 1 dimensions, but the tensor has 2}}
  %0 = stablehlo.reshape %x {mhlo.sharding = "{unknown shard_as 1}"} : (tensor<8xf32>) -> tensor<2x4xf32>
  return %0 : tensor<2x4xf32>
}

// -----

sdy.mesh @mesh = <["a"=2, "b"=2]>

// %y is in both groups, which makes them one.
// CHECK-LABEL: @shardy
// CHECK-COUNT-3: sdy.sharding_constraint %arg{{[012]}} <@mesh, [{"a"}, {"b", ?}]>
// CHECK-NOT: sdy.sharding_constraint
func.func @shardy(%x: tensor<4x6xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a"}, {?}]>}, %y: tensor<4x6xf32>, %z: tensor<4x6xf32> {sdy.sharding = #sdy.sharding<@mesh, [{?}, {"b", ?}]>}) -> tensor<4x6xf32> {
  // expected-remark @+1 {{from group 0}}
  sdy.sharding_group %x group_id=0 : tensor<4x6xf32>
  sdy.sharding_group %y group_id=0 : tensor<4x6xf32>
  // expected-remark @+1 {{from group 1}}
  sdy.sharding_group %y group_id=1 : tensor<4x6xf32>
  // expected-remark @+1 {{from group 1}}
  sdy.sharding_group %z group_id=1 : tensor<4x6xf32>
  return %y : tensor<4x6xf32>
}

// -----

sdy.mesh @mesh = <["a"=2, "b"=2]>

func.func @shardy_conflict(%x: tensor<8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a"}]>}, %y: tensor<8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"b"}]>}) {
  sdy.sharding_group %x group_id=3 : tensor<8xf32>
  // expected-error @+1 {{which conflicts with #sdy.sharding<@mesh, [{"a"}]> in group 3}}
  sdy.sharding_group %y group_id=3 : tensor<8xf32>
  return
}
