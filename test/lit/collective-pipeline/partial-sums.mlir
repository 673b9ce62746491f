// RUN: hlopass-opt %s --collective-pipeline --remarks --verify-diagnostics | FileCheck %s

// Loops with no collective directly in their body: an op that sums over a sharded dimension, or a shard_map
// that returns a psum, yields one term for each device, and the sum of the terms leaves the loop.

sdy.mesh @mesh = <["d"=2]>

// CHECK-LABEL: @accumulated_product(
// CHECK: %[[LOOP:.+]]:3 = stablehlo.while({{.*}}, tensor<2x6x6xf64>
// CHECK: stablehlo.dot_general {{.*}} batching_dims = [0] x [0], contracting_dims = [1] x [1] : (tensor<2x2x6xf32>, tensor<2x2x6xf32>) -> tensor<2x6x6xf32>
// CHECK: %[[SUM:.+]] = stablehlo.reduce(%[[LOOP]]#2 {{.*}} dimensions = [0]
// CHECK: stablehlo.add %{{.+}}, %[[SUM]]
func.func @accumulated_product(%first: tensor<4x6xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"d"}, {}]>}, %start: tensor<6x6xf32>) -> tensor<6x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<6x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{runs once, after the loop}}
    %r = stablehlo.dot_general %x, %x, contracting_dims = [0] x [0] : (tensor<4x6xf32>, tensor<4x6xf32>) -> tensor<6x6xf32>
    %next = stablehlo.add %c, %r : tensor<6x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<6x6xf32>
  }
  return %loop#2 : tensor<6x6xf32>
}

// CHECK-LABEL: @accumulated_reduction(
// CHECK: %[[LOOP:.+]]:3 = stablehlo.while
// CHECK: stablehlo.reduce({{.*}} dimensions = [1] : (tensor<2x2x6xf32>, tensor<f32>) -> tensor<2x6xf32>
// CHECK: stablehlo.reduce(%[[LOOP]]#2 {{.*}} dimensions = [0]
func.func @accumulated_reduction(%first: tensor<4x6xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"d"}, {}]>}, %start: tensor<6xf32>) -> tensor<6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    %nothing = stablehlo.constant dense<0.0> : tensor<f32>
    // expected-remark @+1 {{runs once, after the loop}}
    %r = stablehlo.reduce(%x init: %nothing) applies stablehlo.add across dimensions = [0] : (tensor<4x6xf32>, tensor<f32>) -> tensor<6xf32>
    %next = stablehlo.add %c, %r : tensor<6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<6xf32>
  }
  return %loop#2 : tensor<6xf32>
}

// CHECK-LABEL: @accumulated_kernel_gradient(
// CHECK: %[[LOOP:.+]]:3 = stablehlo.while
// CHECK: sdy.manual_computation{{.*}} out_shardings=[<@mesh, [{"d"}, {}, {}, {}]>]
// CHECK: stablehlo.convolution{{.*}} (tensor<2x7x5xf32>, tensor<2x7x5xf32>) -> tensor<3x5x5xf32>
// CHECK: stablehlo.reduce(%[[LOOP]]#2 {{.*}} dimensions = [0]
func.func @accumulated_kernel_gradient(%first: tensor<4x7x5xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"d"}, {}, {}]>}, %start: tensor<3x5x5xf32>) -> tensor<3x5x5xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x7x5xf32>, tensor<3x5x5xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{runs once, after the loop}}
    %r = stablehlo.convolution(%x, %x) dim_numbers = [f, 0, b]x[i, 0, o]->[0, b, f], window = {pad = [[1, 1]]} {batch_group_count = 1, feature_group_count = 1} : (tensor<4x7x5xf32>, tensor<4x7x5xf32>) -> tensor<3x5x5xf32>
    %next = stablehlo.add %c, %r : tensor<3x5x5xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x7x5xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x7x5xf32>, tensor<3x5x5xf32>
  }
  return %loop#2 : tensor<3x5x5xf32>
}

// CHECK-LABEL: @stacked_product(
// CHECK: %[[LOOP:.+]]:3 = stablehlo.while({{.*}}, tensor<5x2x6x6xf32>
// CHECK: stablehlo.reduce(%[[LOOP]]#2 {{.*}} dimensions = [1]
func.func @stacked_product(%first: tensor<4x6xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"d"}, {}]>}, %start: tensor<5x6x6xf32>) -> tensor<5x6x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<5x6x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{is sunk after the loop}}
    %r = stablehlo.dot_general %x, %x, contracting_dims = [0] x [0] : (tensor<4x6xf32>, tensor<4x6xf32>) -> tensor<6x6xf32>
    %slice = stablehlo.reshape %r : (tensor<6x6xf32>) -> tensor<1x6x6xf32>
    %next = stablehlo.dynamic_update_slice %c, %slice, %i, %zero, %zero : (tensor<5x6x6xf32>, tensor<1x6x6xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<5x6x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<5x6x6xf32>
  }
  return %loop#2 : tensor<5x6x6xf32>
}

// CHECK-LABEL: @a_shard_map_inside_the_loop(
// CHECK: %[[LOOP:.+]]:3 = stablehlo.while
// CHECK: sdy.manual_computation{{.*}} out_shardings=[<@mesh, [{"d"}, {}, {}]>]
// CHECK-NOT: stablehlo.all_reduce
// CHECK: (tensor<4x6xf32>) -> tensor<2x2x6xf32>
// CHECK: stablehlo.reduce(%[[LOOP]]#2 {{.*}} dimensions = [0]
func.func @a_shard_map_inside_the_loop(%first: tensor<4x6xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"d"}, {}]>}, %start: tensor<2x6xf32>) -> tensor<2x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<2x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    %sum = sdy.manual_computation(%x) in_shardings=[<@mesh, [{"d"}, {}]>] out_shardings=[<@mesh, [{}, {}]>] manual_axes={"d"} (%local: tensor<2x6xf32>) {
      // expected-remark @+1 {{runs once, after the loop}}
      %r = "stablehlo.all_reduce"(%local) <{channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>, replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>, use_global_device_ids}> ({
      ^bb0(%a: tensor<f32>, %b: tensor<f32>):
        %s = stablehlo.add %a, %b : tensor<f32>
        stablehlo.return %s : tensor<f32>
      }) : (tensor<2x6xf32>) -> tensor<2x6xf32>
      sdy.return %r : tensor<2x6xf32>
    } : (tensor<4x6xf32>) -> tensor<2x6xf32>
    %next = stablehlo.add %c, %sum : tensor<2x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<2x6xf32>
  }
  return %loop#2 : tensor<2x6xf32>
}

// CHECK-LABEL: @uneven_shards(
// CHECK-NOT: batching_dims
func.func @uneven_shards(%first: tensor<3x6xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"d"}, {}]>}, %start: tensor<6x6xf32>) -> tensor<6x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<3x6xf32>, tensor<6x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{a dimension of size 3, which 2 shards do not divide evenly}}
    %r = stablehlo.dot_general %x, %x, contracting_dims = [0] x [0] : (tensor<3x6xf32>, tensor<3x6xf32>) -> tensor<6x6xf32>
    %next = stablehlo.add %c, %r : tensor<6x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<3x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<3x6xf32>, tensor<6x6xf32>
  }
  return %loop#2 : tensor<6x6xf32>
}

// CHECK-LABEL: @sharded_accumulator(
// CHECK: stablehlo.while
// CHECK: batching_dims = [0] x [0]{{.*}} -> tensor<2x6x6xf32>
// CHECK: sdy.manual_computation
// CHECK: "stablehlo.reduce_scatter"
// CHECK: -> tensor<3x6xf64>
func.func @sharded_accumulator(%first: tensor<4x6xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"d"}, {}]>}, %start: tensor<6x6xf32>) -> (tensor<6x6xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"d"}, {}]>}) {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<6x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{runs once, after the loop}}
    %r = stablehlo.dot_general %x, %x, contracting_dims = [0] x [0] : (tensor<4x6xf32>, tensor<4x6xf32>) -> tensor<6x6xf32>
    %next = stablehlo.add %c, %r : tensor<6x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<6x6xf32>
  }
  return %loop#2 : tensor<6x6xf32>
}

// CHECK-LABEL: @nothing_is_sharded(
// CHECK-NOT: batching_dims
func.func @nothing_is_sharded(%first: tensor<4x6xf32>, %start: tensor<6x6xf32>) -> tensor<6x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<6x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    %r = stablehlo.dot_general %x, %x, contracting_dims = [0] x [0] : (tensor<4x6xf32>, tensor<4x6xf32>) -> tensor<6x6xf32>
    %next = stablehlo.add %c, %r : tensor<6x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<6x6xf32>
  }
  return %loop#2 : tensor<6x6xf32>
}
