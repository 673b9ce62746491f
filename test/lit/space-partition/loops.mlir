// RUN: hlopass-opt %s --split-input-file --space-partition=halo-trips=3 --remarks --verify-diagnostics | FileCheck %s

// The options lanes and halo-trips.

// This is a vmap of a while_loop with a sharded batch. Each device stops on its own, so the condition needs no all-reduce.
// CHECK-LABEL: @lanes
// CHECK: stablehlo.while{{.*}} : tensor<2xf32>
// CHECK-NOT: all_reduce
module attributes {mhlo.num_partitions = 4 : i32} {
sdy.mesh @mesh = <["a"=4]>
func.func @lanes(%start: tensor<8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a"}]>}) -> tensor<8xf32> {
  %half = stablehlo.constant dense<0.5> : tensor<8xf32>
  // expected-remark @+2 {{each device's shard}}
  // expected-remark @+1 {{when its own batch elements have finished}}
  %r = stablehlo.while(%x = %start) : tensor<8xf32> cond {
    %lanes = stablehlo.compare GT, %x, %half : (tensor<8xf32>, tensor<8xf32>) -> tensor<8xi1>
    %no = stablehlo.constant dense<false> : tensor<i1>
    %any = stablehlo.reduce(%lanes init: %no) applies stablehlo.or across dimensions = [0] : (tensor<8xi1>, tensor<i1>) -> tensor<i1>
    stablehlo.return %any : tensor<i1>
  } do {
    %new = stablehlo.multiply %x, %half : tensor<8xf32>
    %lanes = stablehlo.compare GT, %x, %half : (tensor<8xf32>, tensor<8xf32>) -> tensor<8xi1>
    %next = stablehlo.select %lanes, %new, %x : tensor<8xi1>, tensor<8xf32>
    stablehlo.return %next : tensor<8xf32>
  }
  return %r : tensor<8xf32>
}
}

// -----

// The body masks with another predicate than the condition tests, so a trip may change a finished batch element.
// CHECK-LABEL: @another_mask
// CHECK-NOT: sdy.manual_computation
module attributes {mhlo.num_partitions = 4 : i32} {
sdy.mesh @mesh = <["a"=4]>
func.func @another_mask(%start: tensor<8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a"}]>}) -> tensor<8xf32> {
  %half = stablehlo.constant dense<0.5> : tensor<8xf32>
  %r = stablehlo.while(%x = %start) : tensor<8xf32> cond {
    %lanes = stablehlo.compare GT, %x, %half : (tensor<8xf32>, tensor<8xf32>) -> tensor<8xi1>
    %no = stablehlo.constant dense<false> : tensor<i1>
    %any = stablehlo.reduce(%lanes init: %no) applies stablehlo.or across dimensions = [0] : (tensor<8xi1>, tensor<i1>) -> tensor<i1>
    stablehlo.return %any : tensor<i1>
  } do {
    %new = stablehlo.multiply %x, %half : tensor<8xf32>
    %lanes = stablehlo.compare GE, %x, %half : (tensor<8xf32>, tensor<8xf32>) -> tensor<8xi1>
    %next = stablehlo.select %lanes, %new, %x : tensor<8xi1>, tensor<8xf32>
    stablehlo.return %next : tensor<8xf32>
  }
  return %r : tensor<8xf32>
}
}

// -----

// The body needs a permute in each trip, so no device may leave early.
// CHECK-LABEL: @lanes_that_meet
// CHECK: all_reduce
module attributes {mhlo.num_partitions = 4 : i32} {
sdy.mesh @mesh = <["a"=4]>
func.func @lanes_that_meet(%start: tensor<8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a"}]>}) -> tensor<8xf32> {
  %half = stablehlo.constant dense<0.5> : tensor<8xf32>
  // expected-remark @+2 {{each device's shard}}
  // expected-remark @+1 {{all devices must make the same trips}}
  %r = stablehlo.while(%x = %start) : tensor<8xf32> cond {
    %lanes = stablehlo.compare GT, %x, %half : (tensor<8xf32>, tensor<8xf32>) -> tensor<8xi1>
    %no = stablehlo.constant dense<false> : tensor<i1>
    %any = stablehlo.reduce(%lanes init: %no) applies stablehlo.or across dimensions = [0] : (tensor<8xi1>, tensor<i1>) -> tensor<i1>
    stablehlo.return %any : tensor<i1>
  } do {
    %other = stablehlo.reverse %x, dims = [0] : tensor<8xf32>
    %new = stablehlo.multiply %other, %half : tensor<8xf32>
    %lanes = stablehlo.compare GT, %x, %half : (tensor<8xf32>, tensor<8xf32>) -> tensor<8xi1>
    %next = stablehlo.select %lanes, %new, %x : tensor<8xi1>, tensor<8xf32>
    stablehlo.return %next : tensor<8xf32>
  }
  return %r : tensor<8xf32>
}
}

// -----

// Of five trips, three share a halo of three elements. The two that are left over keep their own.
// CHECK-LABEL: @deep
// CHECK: stablehlo.while
// CHECK: collective_permute{{.*}} -> tensor<3xf32>
// CHECK-NOT: collective_permute
// CHECK: stablehlo.while
// CHECK: collective_permute{{.*}} -> tensor<1xf32>
module attributes {mhlo.num_partitions = 4 : i32} {
sdy.mesh @mesh = <["a"=4]>
func.func @deep(%start: tensor<64xf32>) -> (tensor<64xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a"}]>}) {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  // expected-remark @+2 {{each device's shard}}
  // expected-remark @+1 {{several trips on one deep halo}}
  %loop:2 = stablehlo.while(%i = %zero, %c = %start) : tensor<i32>, tensor<64xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    %last = stablehlo.slice %c [63:64] : (tensor<64xf32>) -> tensor<1xf32>
    %rest = stablehlo.slice %c [0:63] : (tensor<64xf32>) -> tensor<63xf32>
    %rolled = stablehlo.concatenate %last, %rest, dim = 0 : (tensor<1xf32>, tensor<63xf32>) -> tensor<64xf32>
    %next = stablehlo.multiply %c, %rolled : tensor<64xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %next : tensor<i32>, tensor<64xf32>
  }
  return %loop#1 : tensor<64xf32>
}
}
