// RUN: hlopass-opt %s --collective-pipeline="forward" --remarks --verify-diagnostics | FileCheck %s

// Forward pipelining: a collective and its users are delayed to the next trip, and the first trip is peeled.

// CHECK-LABEL: @all_reduce(
// CHECK: %[[PEELED:.+]] = stablehlo.tanh %arg0
// CHECK: %[[LOOP:.+]]:4 = stablehlo.while({{.*}}, %[[WAITING:[^ ]+]] = %[[PEELED]])
// CHECK: do {
// CHECK-NEXT: "stablehlo.all_reduce"(%[[WAITING]])
// CHECK: %[[LOCAL:.+]] = stablehlo.tanh
// CHECK: stablehlo.return {{.*}}, %[[LOCAL]] :
// CHECK: %[[LAST:.+]] = "stablehlo.all_reduce"(%[[LOOP]]#3)
// CHECK: stablehlo.multiply %[[LOOP]]#2, %[[LAST]]
func.func @all_reduce(%first: tensor<4x6xf32>, %start: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    %local = stablehlo.tanh %x : tensor<4x6xf32>
    // expected-remark @+1 {{is delayed to the next trip}}
    %r = "stablehlo.all_reduce"(%local) <{replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>}> ({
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
// CHECK: %[[PEELED:.+]] = stablehlo.tanh %arg0
// CHECK: %[[LOOP:.+]]:4 = stablehlo.while({{.*}}, %[[WAITING:[^ ]+]] = %[[PEELED]])
// CHECK: do {
// CHECK-NEXT: "stablehlo.all_gather"(%[[WAITING]])
// CHECK: %[[LOCAL:.+]] = stablehlo.tanh
// CHECK: stablehlo.return {{.*}}, %[[LOCAL]] :
// CHECK: %[[LAST:.+]] = "stablehlo.all_gather"(%[[LOOP]]#3)
// CHECK: stablehlo.multiply %[[LOOP]]#2, %[[LAST]]
func.func @all_gather(%first: tensor<4x6xf32>, %start: tensor<4x12xf32>) -> tensor<4x12xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<4x12xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    %local = stablehlo.tanh %x : tensor<4x6xf32>
    // expected-remark @+1 {{is delayed to the next trip}}
    %r = "stablehlo.all_gather"(%local) <{all_gather_dim = 1 : i64, replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x12xf32>
    %next = stablehlo.multiply %c, %r : tensor<4x12xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<4x12xf32>
  }
  return %loop#2 : tensor<4x12xf32>
}

// CHECK-LABEL: @reduce_scatter(
// CHECK: %[[PEELED:.+]] = stablehlo.tanh %arg0
// CHECK: %[[LOOP:.+]]:4 = stablehlo.while({{.*}}, %[[WAITING:[^ ]+]] = %[[PEELED]])
// CHECK: do {
// CHECK-NEXT: "stablehlo.reduce_scatter"(%[[WAITING]])
// CHECK: %[[LOCAL:.+]] = stablehlo.tanh
// CHECK: stablehlo.return {{.*}}, %[[LOCAL]] :
// CHECK: %[[LAST:.+]] = "stablehlo.reduce_scatter"(%[[LOOP]]#3)
// CHECK: stablehlo.multiply %[[LOOP]]#2, %[[LAST]]
func.func @reduce_scatter(%first: tensor<4x6xf32>, %start: tensor<4x3xf32>) -> tensor<4x3xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<4x3xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    %local = stablehlo.tanh %x : tensor<4x6xf32>
    // expected-remark @+1 {{is delayed to the next trip}}
    %r = "stablehlo.reduce_scatter"(%local) <{scatter_dimension = 1 : i64, replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>}> ({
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
// CHECK: %[[PEELED:.+]] = stablehlo.tanh %arg0
// CHECK: %[[LOOP:.+]]:4 = stablehlo.while({{.*}}, %[[WAITING:[^ ]+]] = %[[PEELED]])
// CHECK: do {
// CHECK-NEXT: "stablehlo.all_to_all"(%[[WAITING]])
// CHECK: %[[LOCAL:.+]] = stablehlo.tanh
// CHECK: stablehlo.return {{.*}}, %[[LOCAL]] :
// CHECK: %[[LAST:.+]] = "stablehlo.all_to_all"(%[[LOOP]]#3)
// CHECK: stablehlo.multiply %[[LOOP]]#2, %[[LAST]]
func.func @all_to_all(%first: tensor<4x6xf32>, %start: tensor<8x3xf32>) -> tensor<8x3xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<8x3xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    %local = stablehlo.tanh %x : tensor<4x6xf32>
    // expected-remark @+1 {{is delayed to the next trip}}
    %r = "stablehlo.all_to_all"(%local) <{split_dimension = 1 : i64, concat_dimension = 0 : i64, split_count = 2 : i64, replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<8x3xf32>
    %next = stablehlo.multiply %c, %r : tensor<8x3xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<8x3xf32>
  }
  return %loop#2 : tensor<8x3xf32>
}

// CHECK-LABEL: @collective_permute(
// CHECK: %[[PEELED:.+]] = stablehlo.tanh %arg0
// CHECK: %[[LOOP:.+]]:4 = stablehlo.while({{.*}}, %[[WAITING:[^ ]+]] = %[[PEELED]])
// CHECK: do {
// CHECK-NEXT: "stablehlo.collective_permute"(%[[WAITING]])
// CHECK: %[[LOCAL:.+]] = stablehlo.tanh
// CHECK: stablehlo.return {{.*}}, %[[LOCAL]] :
// CHECK: %[[LAST:.+]] = "stablehlo.collective_permute"(%[[LOOP]]#3)
// CHECK: stablehlo.multiply %[[LOOP]]#2, %[[LAST]]
func.func @collective_permute(%first: tensor<4x6xf32>, %start: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    %local = stablehlo.tanh %x : tensor<4x6xf32>
    // expected-remark @+1 {{is delayed to the next trip}}
    %r = "stablehlo.collective_permute"(%local) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %next = stablehlo.multiply %c, %r : tensor<4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  }
  return %loop#2 : tensor<4x6xf32>
}

// CHECK-LABEL: @the_next_operand_needs_the_result(
// CHECK-NOT: hlopass.pipelined
func.func @the_next_operand_needs_the_result(%first: tensor<4x6xf32>, %start: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{a delay would overlap nothing}}
    %r = "stablehlo.collective_permute"(%c) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %next = stablehlo.multiply %c, %r : tensor<4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  }
  return %loop#2 : tensor<4x6xf32>
}

// CHECK-LABEL: @unknown_trip_count(
// CHECK-NOT: hlopass.pipelined
func.func @unknown_trip_count(%first: tensor<4x6xf32>, %start: tensor<4x6xf32>, %count: tensor<i32>) -> tensor<4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %count : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{delaying it needs a known trip count}}
    %r = "stablehlo.collective_permute"(%x) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %next = stablehlo.multiply %c, %r : tensor<4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  }
  return %loop#2 : tensor<4x6xf32>
}
