// RUN: hlopass-opt %s --collective-pipeline --remarks --verify-diagnostics | FileCheck %s

// Hoisting: a collective of an invariant operand runs once, before the loop.

// CHECK-LABEL: @all_reduce(
// CHECK: %[[R:.+]] = "stablehlo.all_reduce"(%arg2)
// CHECK: stablehlo.while
// CHECK-NOT: stablehlo.all_reduce
// CHECK: stablehlo.multiply %{{.+}}, %[[R]]
func.func @all_reduce(%first: tensor<4x6xf32>, %start: tensor<4x6xf32>, %w: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{is hoisted}}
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
// CHECK: %[[R:.+]] = "stablehlo.all_gather"(%arg2)
// CHECK: stablehlo.while
// CHECK-NOT: stablehlo.all_gather
// CHECK: stablehlo.multiply %{{.+}}, %[[R]]
func.func @all_gather(%first: tensor<4x6xf32>, %start: tensor<4x12xf32>, %w: tensor<4x6xf32>) -> tensor<4x12xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<4x12xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{is hoisted}}
    %r = "stablehlo.all_gather"(%w) <{all_gather_dim = 1 : i64, replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x12xf32>
    %next = stablehlo.multiply %c, %r : tensor<4x12xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<4x12xf32>
  }
  return %loop#2 : tensor<4x12xf32>
}

// CHECK-LABEL: @reduce_scatter(
// CHECK: %[[R:.+]] = "stablehlo.reduce_scatter"(%arg2)
// CHECK: stablehlo.while
// CHECK-NOT: stablehlo.reduce_scatter
// CHECK: stablehlo.multiply %{{.+}}, %[[R]]
func.func @reduce_scatter(%first: tensor<4x6xf32>, %start: tensor<4x3xf32>, %w: tensor<4x6xf32>) -> tensor<4x3xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<4x3xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{is hoisted}}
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
// CHECK: %[[R:.+]] = "stablehlo.all_to_all"(%arg2)
// CHECK: stablehlo.while
// CHECK-NOT: stablehlo.all_to_all
// CHECK: stablehlo.multiply %{{.+}}, %[[R]]
func.func @all_to_all(%first: tensor<4x6xf32>, %start: tensor<8x3xf32>, %w: tensor<4x6xf32>) -> tensor<8x3xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<8x3xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{is hoisted}}
    %r = "stablehlo.all_to_all"(%w) <{split_dimension = 1 : i64, concat_dimension = 0 : i64, split_count = 2 : i64, replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<8x3xf32>
    %next = stablehlo.multiply %c, %r : tensor<8x3xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<8x3xf32>
  }
  return %loop#2 : tensor<8x3xf32>
}

// CHECK-LABEL: @collective_permute(
// CHECK: %[[R:.+]] = "stablehlo.collective_permute"(%arg2)
// CHECK: stablehlo.while
// CHECK-NOT: stablehlo.collective_permute
// CHECK: stablehlo.multiply %{{.+}}, %[[R]]
func.func @collective_permute(%first: tensor<4x6xf32>, %start: tensor<4x6xf32>, %w: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{is hoisted}}
    %r = "stablehlo.collective_permute"(%w) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %next = stablehlo.multiply %c, %r : tensor<4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  }
  return %loop#2 : tensor<4x6xf32>
}

// CHECK-LABEL: @computed_from_an_unchanged_carry(
// CHECK: %[[LOCAL:.+]] = stablehlo.tanh %arg2
// CHECK: "stablehlo.all_gather"(%[[LOCAL]])
// CHECK: stablehlo.while
// CHECK-NOT: stablehlo.tanh
func.func @computed_from_an_unchanged_carry(%first: tensor<4x6xf32>, %start: tensor<4x12xf32>, %w: tensor<4x6xf32>, %count: tensor<i32>) -> tensor<4x12xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %loop:4 = stablehlo.while(%i = %zero, %x = %first, %c = %start, %d = %w) : tensor<i32>, tensor<4x6xf32>, tensor<4x12xf32>, tensor<4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %count : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    %local = stablehlo.tanh %d : tensor<4x6xf32>
    // expected-remark @+1 {{is hoisted}}
    %r = "stablehlo.all_gather"(%local) <{all_gather_dim = 1 : i64, replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x12xf32>
    %next = stablehlo.multiply %c, %r : tensor<4x12xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next, %d : tensor<i32>, tensor<4x6xf32>, tensor<4x12xf32>, tensor<4x6xf32>
  }
  return %loop#2 : tensor<4x12xf32>
}
