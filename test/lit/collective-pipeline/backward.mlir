// RUN: hlopass-opt %s --collective-pipeline="backward" --remarks --verify-diagnostics | FileCheck %s

// Backward pipelining: a collective on a slice of an input is issued one trip early, and the last trip is peeled.

// CHECK-LABEL: @all_reduce(
// CHECK: %[[FIRST:.+]] = "stablehlo.all_reduce"
// CHECK: %[[LOOP:.+]]:4 = stablehlo.while(%[[I:[^ ]+]] = {{.*}}, %[[READY:[^ ]+]] = %[[FIRST]])
// CHECK: %[[BOUND:.+]] = stablehlo.constant dense<4>
// CHECK: stablehlo.compare LT, %[[I]], %[[BOUND]]
// CHECK: %[[AHEAD:.+]] = stablehlo.add %[[I]],
// CHECK: stablehlo.dynamic_slice %arg2, %[[AHEAD]],
// CHECK: %[[NEXT:.+]] = "stablehlo.all_reduce"
// CHECK: stablehlo.multiply %{{.+}}, %[[READY]]
// CHECK: stablehlo.return {{.*}}, %[[NEXT]] :
// CHECK: stablehlo.multiply %[[LOOP]]#2, %[[LOOP]]#3
func.func @all_reduce(%first: tensor<4x6xf32>, %start: tensor<4x6xf32>, %ws: tensor<5x4x6xf32>) -> tensor<4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    %layer = stablehlo.dynamic_slice %ws, %i, %zero, %zero, sizes = [1, 4, 6] : (tensor<5x4x6xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<1x4x6xf32>
    %w = stablehlo.reshape %layer : (tensor<1x4x6xf32>) -> tensor<4x6xf32>
    // expected-remark @+1 {{is issued one trip early}}
    %r = "stablehlo.all_reduce"(%w) <{replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>}> ({
    ^bb0(%a: tensor<f32>, %b: tensor<f32>):
      %s = stablehlo.add %a, %b : tensor<f32>
      stablehlo.return %s : tensor<f32>
    }) : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %next = stablehlo.multiply %c, %r : tensor<4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  }
  return %loop#2 : tensor<4x6xf32>
}

// CHECK-LABEL: @all_gather(
// CHECK: %[[FIRST:.+]] = "stablehlo.all_gather"
// CHECK: %[[LOOP:.+]]:4 = stablehlo.while(%[[I:[^ ]+]] = {{.*}}, %[[READY:[^ ]+]] = %[[FIRST]])
// CHECK: %[[BOUND:.+]] = stablehlo.constant dense<4>
// CHECK: stablehlo.compare LT, %[[I]], %[[BOUND]]
// CHECK: %[[AHEAD:.+]] = stablehlo.add %[[I]],
// CHECK: stablehlo.dynamic_slice %arg2, %[[AHEAD]],
// CHECK: %[[NEXT:.+]] = "stablehlo.all_gather"
// CHECK: stablehlo.multiply %{{.+}}, %[[READY]]
// CHECK: stablehlo.return {{.*}}, %[[NEXT]] :
// CHECK: stablehlo.multiply %[[LOOP]]#2, %[[LOOP]]#3
func.func @all_gather(%first: tensor<4x6xf32>, %start: tensor<4x12xf32>, %ws: tensor<5x4x6xf32>) -> tensor<4x12xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<4x12xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    %layer = stablehlo.dynamic_slice %ws, %i, %zero, %zero, sizes = [1, 4, 6] : (tensor<5x4x6xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<1x4x6xf32>
    %w = stablehlo.reshape %layer : (tensor<1x4x6xf32>) -> tensor<4x6xf32>
    // expected-remark @+1 {{is issued one trip early}}
    %r = "stablehlo.all_gather"(%w) <{all_gather_dim = 1 : i64, replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x12xf32>
    %next = stablehlo.multiply %c, %r : tensor<4x12xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<4x12xf32>
  }
  return %loop#2 : tensor<4x12xf32>
}

// CHECK-LABEL: @reduce_scatter(
// CHECK: %[[FIRST:.+]] = "stablehlo.reduce_scatter"
// CHECK: %[[LOOP:.+]]:4 = stablehlo.while(%[[I:[^ ]+]] = {{.*}}, %[[READY:[^ ]+]] = %[[FIRST]])
// CHECK: %[[BOUND:.+]] = stablehlo.constant dense<4>
// CHECK: stablehlo.compare LT, %[[I]], %[[BOUND]]
// CHECK: %[[AHEAD:.+]] = stablehlo.add %[[I]],
// CHECK: stablehlo.dynamic_slice %arg2, %[[AHEAD]],
// CHECK: %[[NEXT:.+]] = "stablehlo.reduce_scatter"
// CHECK: stablehlo.multiply %{{.+}}, %[[READY]]
// CHECK: stablehlo.return {{.*}}, %[[NEXT]] :
// CHECK: stablehlo.multiply %[[LOOP]]#2, %[[LOOP]]#3
func.func @reduce_scatter(%first: tensor<4x6xf32>, %start: tensor<4x3xf32>, %ws: tensor<5x4x6xf32>) -> tensor<4x3xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<4x3xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    %layer = stablehlo.dynamic_slice %ws, %i, %zero, %zero, sizes = [1, 4, 6] : (tensor<5x4x6xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<1x4x6xf32>
    %w = stablehlo.reshape %layer : (tensor<1x4x6xf32>) -> tensor<4x6xf32>
    // expected-remark @+1 {{is issued one trip early}}
    %r = "stablehlo.reduce_scatter"(%w) <{scatter_dimension = 1 : i64, replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>}> ({
    ^bb0(%a: tensor<f32>, %b: tensor<f32>):
      %s = stablehlo.add %a, %b : tensor<f32>
      stablehlo.return %s : tensor<f32>
    }) : (tensor<4x6xf32>) -> tensor<4x3xf32>
    %next = stablehlo.multiply %c, %r : tensor<4x3xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<4x3xf32>
  }
  return %loop#2 : tensor<4x3xf32>
}

// CHECK-LABEL: @all_to_all(
// CHECK: %[[FIRST:.+]] = "stablehlo.all_to_all"
// CHECK: %[[LOOP:.+]]:4 = stablehlo.while(%[[I:[^ ]+]] = {{.*}}, %[[READY:[^ ]+]] = %[[FIRST]])
// CHECK: %[[BOUND:.+]] = stablehlo.constant dense<4>
// CHECK: stablehlo.compare LT, %[[I]], %[[BOUND]]
// CHECK: %[[AHEAD:.+]] = stablehlo.add %[[I]],
// CHECK: stablehlo.dynamic_slice %arg2, %[[AHEAD]],
// CHECK: %[[NEXT:.+]] = "stablehlo.all_to_all"
// CHECK: stablehlo.multiply %{{.+}}, %[[READY]]
// CHECK: stablehlo.return {{.*}}, %[[NEXT]] :
// CHECK: stablehlo.multiply %[[LOOP]]#2, %[[LOOP]]#3
func.func @all_to_all(%first: tensor<4x6xf32>, %start: tensor<8x3xf32>, %ws: tensor<5x4x6xf32>) -> tensor<8x3xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<8x3xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    %layer = stablehlo.dynamic_slice %ws, %i, %zero, %zero, sizes = [1, 4, 6] : (tensor<5x4x6xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<1x4x6xf32>
    %w = stablehlo.reshape %layer : (tensor<1x4x6xf32>) -> tensor<4x6xf32>
    // expected-remark @+1 {{is issued one trip early}}
    %r = "stablehlo.all_to_all"(%w) <{split_dimension = 1 : i64, concat_dimension = 0 : i64, split_count = 2 : i64, replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<8x3xf32>
    %next = stablehlo.multiply %c, %r : tensor<8x3xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<8x3xf32>
  }
  return %loop#2 : tensor<8x3xf32>
}

// CHECK-LABEL: @collective_permute(
// CHECK: %[[FIRST:.+]] = "stablehlo.collective_permute"
// CHECK: %[[LOOP:.+]]:4 = stablehlo.while(%[[I:[^ ]+]] = {{.*}}, %[[READY:[^ ]+]] = %[[FIRST]])
// CHECK: %[[BOUND:.+]] = stablehlo.constant dense<4>
// CHECK: stablehlo.compare LT, %[[I]], %[[BOUND]]
// CHECK: %[[AHEAD:.+]] = stablehlo.add %[[I]],
// CHECK: stablehlo.dynamic_slice %arg2, %[[AHEAD]],
// CHECK: %[[NEXT:.+]] = "stablehlo.collective_permute"
// CHECK: stablehlo.multiply %{{.+}}, %[[READY]]
// CHECK: stablehlo.return {{.*}}, %[[NEXT]] :
// CHECK: stablehlo.multiply %[[LOOP]]#2, %[[LOOP]]#3
func.func @collective_permute(%first: tensor<4x6xf32>, %start: tensor<4x6xf32>, %ws: tensor<5x4x6xf32>) -> tensor<4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    %layer = stablehlo.dynamic_slice %ws, %i, %zero, %zero, sizes = [1, 4, 6] : (tensor<5x4x6xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<1x4x6xf32>
    %w = stablehlo.reshape %layer : (tensor<1x4x6xf32>) -> tensor<4x6xf32>
    // expected-remark @+1 {{is issued one trip early}}
    %r = "stablehlo.collective_permute"(%w) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %next = stablehlo.multiply %c, %r : tensor<4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  }
  return %loop#2 : tensor<4x6xf32>
}

// CHECK-LABEL: @the_operand_is_computed_by_the_loop(
// CHECK-NOT: hlopass.pipelined
func.func @the_operand_is_computed_by_the_loop(%first: tensor<4x6xf32>, %start: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{its operand is not known a trip ahead}}
    %r = "stablehlo.collective_permute"(%x) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %next = stablehlo.multiply %c, %r : tensor<4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  }
  return %loop#2 : tensor<4x6xf32>
}

// CHECK-LABEL: @unknown_trip_count(
// CHECK-NOT: hlopass.pipelined
func.func @unknown_trip_count(%first: tensor<4x6xf32>, %start: tensor<4x6xf32>, %ws: tensor<5x4x6xf32>, %count: tensor<i32>) -> tensor<4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %count : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    %layer = stablehlo.dynamic_slice %ws, %i, %zero, %zero, sizes = [1, 4, 6] : (tensor<5x4x6xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<1x4x6xf32>
    %w = stablehlo.reshape %layer : (tensor<1x4x6xf32>) -> tensor<4x6xf32>
    // expected-remark @+1 {{issuing it early needs a known trip count}}
    %r = "stablehlo.collective_permute"(%w) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %next = stablehlo.multiply %c, %r : tensor<4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  }
  return %loop#2 : tensor<4x6xf32>
}
