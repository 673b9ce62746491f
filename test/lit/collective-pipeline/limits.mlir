// RUN: hlopass-opt %s > %t
// RUN: hlopass-opt %s --collective-pipeline="sink-bytes=96" --memory-limit=95 --remarks --verify-diagnostics | diff %t -
// RUN: hlopass-opt %s --collective-pipeline="hoist=false accumulate=false sink=false" | diff %t -
// RUN: hlopass-opt %s --collective-pipeline --memory-limit=4096 --remarks 2>&1 | FileCheck %s

// The memory limit, sink-bytes and the options that turn rewrites off each leave the module unchanged.

// CHECK-NOT: stays in the loop

func.func @hoist(%first: tensor<4x6xf32>, %start: tensor<4x12xf32>, %w: tensor<4x6xf32>) -> tensor<4x12xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<4x12xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{keeping its result through the loop would take 192 bytes, and the memory limit leaves 95}}
    %r = "stablehlo.all_gather"(%w) <{all_gather_dim = 1 : i64, replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x12xf32>
    %next = stablehlo.multiply %c, %r : tensor<4x12xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<4x12xf32>
  }
  return %loop#2 : tensor<4x12xf32>
}

func.func @accumulate(%first: tensor<4x6xf32>, %start: tensor<4x3xf32>) -> tensor<4x3xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<4x3xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{the partial sums would take 192 bytes}}
    %r = "stablehlo.reduce_scatter"(%x) <{scatter_dimension = 1 : i64, replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>}> ({
    ^bb0(%a: tensor<f32>, %b: tensor<f32>):
      %s = stablehlo.add %a, %b : tensor<f32>
      stablehlo.return %s : tensor<f32>
    }) : (tensor<4x6xf32>) -> tensor<4x3xf32>
    %next = stablehlo.add %c, %r : tensor<4x3xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<4x3xf32>
  }
  return %loop#2 : tensor<4x3xf32>
}

func.func @sink(%first: tensor<4x6xf32>, %start: tensor<5x4x6xf32>) -> tensor<5x4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<5x4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{stacking its operand would take 960 bytes}}
    %r = "stablehlo.collective_permute"(%x) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %slice = stablehlo.reshape %r : (tensor<4x6xf32>) -> tensor<1x4x6xf32>
    %next = stablehlo.dynamic_update_slice %c, %slice, %i, %zero, %zero : (tensor<5x4x6xf32>, tensor<1x4x6xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<5x4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<5x4x6xf32>
  }
  return %loop#2 : tensor<5x4x6xf32>
}

func.func @too_large_to_gain(%first: tensor<4x7xf32>, %start: tensor<5x4x7xf32>) -> tensor<5x4x7xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x7xf32>, tensor<5x4x7xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{stacking 112 bytes a trip would cost more than it saves}}
    %r = "stablehlo.collective_permute"(%x) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x7xf32>) -> tensor<4x7xf32>
    %slice = stablehlo.reshape %r : (tensor<4x7xf32>) -> tensor<1x4x7xf32>
    %next = stablehlo.dynamic_update_slice %c, %slice, %i, %zero, %zero : (tensor<5x4x7xf32>, tensor<1x4x7xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<5x4x7xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x7xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x7xf32>, tensor<5x4x7xf32>
  }
  return %loop#2 : tensor<5x4x7xf32>
}
