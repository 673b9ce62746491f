// RUN: hlopass-opt %s --collective-pipeline --remarks --verify-diagnostics | FileCheck %s
// RUN: hlopass-opt %s --collective-pipeline="combine=false" | FileCheck %s --check-prefix=APART

// Combining: collectives that have left a loop are merged if they are of one kind and among the same devices.

// APART-COUNT-4: stablehlo.collective_permute

// CHECK-LABEL: @one_kind(
// CHECK: stablehlo.while
// CHECK: %[[BOTH:.+]] = stablehlo.concatenate {{.*}} -> tensor<1x144xf32>
// CHECK: %[[R:.+]] = "stablehlo.collective_permute"(%[[BOTH]])
// CHECK: stablehlo.slice %[[R]] [0:1, 0:120]
// CHECK: stablehlo.slice %[[R]] [0:1, 120:144]
// CHECK-NOT: stablehlo.collective_permute
func.func @one_kind(%first: tensor<4x6xf32>, %start: tensor<5x4x6xf32>) -> (tensor<5x4x6xf32>, tensor<4x6xf32>) {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:4 = stablehlo.while(%i = %zero, %x = %first, %c = %start, %d = %first) : tensor<i32>, tensor<4x6xf32>, tensor<5x4x6xf32>, tensor<4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+2 {{2 collectives that left the loop are combined}}
    // expected-remark @+1 {{is sunk after the loop}}
    %r = "stablehlo.collective_permute"(%x) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %slice = stablehlo.reshape %r : (tensor<4x6xf32>) -> tensor<1x4x6xf32>
    %next = stablehlo.dynamic_update_slice %c, %slice, %i, %zero, %zero : (tensor<5x4x6xf32>, tensor<1x4x6xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<5x4x6xf32>
    // expected-remark @+1 {{runs once, after the loop}}
    %q = "stablehlo.collective_permute"(%x) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %sum = stablehlo.add %d, %q : tensor<4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next, %sum : tensor<i32>, tensor<4x6xf32>, tensor<5x4x6xf32>, tensor<4x6xf32>
  }
  return %loop#2, %loop#3 : tensor<5x4x6xf32>, tensor<4x6xf32>
}

// CHECK-LABEL: @other_devices(
// CHECK-COUNT-2: "stablehlo.collective_permute"
func.func @other_devices(%first: tensor<4x6xf32>, %start: tensor<5x4x6xf32>) -> (tensor<5x4x6xf32>, tensor<4x6xf32>) {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:4 = stablehlo.while(%i = %zero, %x = %first, %c = %start, %d = %first) : tensor<i32>, tensor<4x6xf32>, tensor<5x4x6xf32>, tensor<4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{is sunk after the loop}}
    %r = "stablehlo.collective_permute"(%x) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %slice = stablehlo.reshape %r : (tensor<4x6xf32>) -> tensor<1x4x6xf32>
    %next = stablehlo.dynamic_update_slice %c, %slice, %i, %zero, %zero : (tensor<5x4x6xf32>, tensor<1x4x6xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<5x4x6xf32>
    // expected-remark @+1 {{runs once, after the loop}}
    %q = "stablehlo.collective_permute"(%x) <{source_target_pairs = dense<[[1, 0]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %sum = stablehlo.add %d, %q : tensor<4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next, %sum : tensor<i32>, tensor<4x6xf32>, tensor<5x4x6xf32>, tensor<4x6xf32>
  }
  return %loop#2, %loop#3 : tensor<5x4x6xf32>, tensor<4x6xf32>
}
