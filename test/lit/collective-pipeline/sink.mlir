// RUN: hlopass-opt %s --collective-pipeline --remarks --verify-diagnostics | FileCheck %s

// Sinking: a collective whose results are only stacked runs once, after the loop, on the stack of its operands.

// CHECK-LABEL: @all_reduce(
// CHECK: %[[LOOP:.+]]:3 = stablehlo.while
// CHECK-NOT: stablehlo.all_reduce
// CHECK: stablehlo.return %{{.+}}, %{{.+}}, %{{.+}} :
// CHECK: "stablehlo.all_reduce"(%[[LOOP]]#2)
// CHECK: (tensor<5x4x6xf32>) -> tensor<5x4x6xf32>
func.func @all_reduce(%first: tensor<4x6xf32>, %start: tensor<5x4x6xf32>) -> tensor<5x4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<5x4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{is sunk after the loop}}
    %r = "stablehlo.all_reduce"(%x) <{replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>}> ({
    ^bb0(%a: tensor<f32>, %b: tensor<f32>):
      %s = stablehlo.add %a, %b : tensor<f32>
      stablehlo.return %s : tensor<f32>
    }) : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %slice = stablehlo.reshape %r : (tensor<4x6xf32>) -> tensor<1x4x6xf32>
    %next = stablehlo.dynamic_update_slice %c, %slice, %i, %zero, %zero : (tensor<5x4x6xf32>, tensor<1x4x6xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<5x4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<5x4x6xf32>
  }
  return %loop#2 : tensor<5x4x6xf32>
}

// CHECK-LABEL: @all_gather(
// CHECK: %[[LOOP:.+]]:3 = stablehlo.while
// CHECK-NOT: stablehlo.all_gather
// CHECK: stablehlo.return %{{.+}}, %{{.+}}, %{{.+}} :
// CHECK: "stablehlo.all_gather"(%[[LOOP]]#2)
// CHECK: (tensor<5x4x6xf32>) -> tensor<10x4x6xf32>
// CHECK: stablehlo.transpose {{.*}} dims = [1, 2, 0, 3]
func.func @all_gather(%first: tensor<4x6xf32>, %start: tensor<5x4x12xf32>) -> tensor<5x4x12xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<5x4x12xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{is sunk after the loop}}
    %r = "stablehlo.all_gather"(%x) <{all_gather_dim = 1 : i64, replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x12xf32>
    %slice = stablehlo.reshape %r : (tensor<4x12xf32>) -> tensor<1x4x12xf32>
    %next = stablehlo.dynamic_update_slice %c, %slice, %i, %zero, %zero : (tensor<5x4x12xf32>, tensor<1x4x12xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<5x4x12xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<5x4x12xf32>
  }
  return %loop#2 : tensor<5x4x12xf32>
}

// CHECK-LABEL: @reduce_scatter(
// CHECK: %[[LOOP:.+]]:3 = stablehlo.while
// CHECK-NOT: stablehlo.reduce_scatter
// CHECK: stablehlo.return %{{.+}}, %{{.+}}, %{{.+}} :
// CHECK: "stablehlo.reduce_scatter"(%[[LOOP]]#2)
// CHECK: (tensor<2x5x4x3xf32>) -> tensor<1x5x4x3xf32>
func.func @reduce_scatter(%first: tensor<4x6xf32>, %start: tensor<5x4x3xf32>) -> tensor<5x4x3xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<5x4x3xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{is sunk after the loop}}
    %r = "stablehlo.reduce_scatter"(%x) <{scatter_dimension = 1 : i64, replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>}> ({
    ^bb0(%a: tensor<f32>, %b: tensor<f32>):
      %s = stablehlo.add %a, %b : tensor<f32>
      stablehlo.return %s : tensor<f32>
    }) : (tensor<4x6xf32>) -> tensor<4x3xf32>
    %slice = stablehlo.reshape %r : (tensor<4x3xf32>) -> tensor<1x4x3xf32>
    %next = stablehlo.dynamic_update_slice %c, %slice, %i, %zero, %zero : (tensor<5x4x3xf32>, tensor<1x4x3xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<5x4x3xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<5x4x3xf32>
  }
  return %loop#2 : tensor<5x4x3xf32>
}

// CHECK-LABEL: @all_to_all(
// CHECK: %[[LOOP:.+]]:3 = stablehlo.while
// CHECK-NOT: stablehlo.all_to_all
// CHECK: stablehlo.return %{{.+}}, %{{.+}}, %{{.+}} :
// CHECK: "stablehlo.all_to_all"(%[[LOOP]]#2)
// CHECK: (tensor<2x5x4x3xf32>) -> tensor<2x5x4x3xf32>
// CHECK: stablehlo.transpose {{.*}} dims = [1, 0, 2, 3]
func.func @all_to_all(%first: tensor<4x6xf32>, %start: tensor<5x8x3xf32>) -> tensor<5x8x3xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<5x8x3xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{is sunk after the loop}}
    %r = "stablehlo.all_to_all"(%x) <{split_dimension = 1 : i64, concat_dimension = 0 : i64, split_count = 2 : i64, replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<8x3xf32>
    %slice = stablehlo.reshape %r : (tensor<8x3xf32>) -> tensor<1x8x3xf32>
    %next = stablehlo.dynamic_update_slice %c, %slice, %i, %zero, %zero : (tensor<5x8x3xf32>, tensor<1x8x3xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<5x8x3xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<5x8x3xf32>
  }
  return %loop#2 : tensor<5x8x3xf32>
}

// CHECK-LABEL: @collective_permute(
// CHECK: %[[LOOP:.+]]:3 = stablehlo.while
// CHECK-NOT: stablehlo.collective_permute
// CHECK: stablehlo.return %{{.+}}, %{{.+}}, %{{.+}} :
// CHECK: "stablehlo.collective_permute"(%[[LOOP]]#2)
// CHECK: (tensor<5x4x6xf32>) -> tensor<5x4x6xf32>
func.func @collective_permute(%first: tensor<4x6xf32>, %start: tensor<5x4x6xf32>) -> tensor<5x4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<5x4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{is sunk after the loop}}
    %r = "stablehlo.collective_permute"(%x) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %slice = stablehlo.reshape %r : (tensor<4x6xf32>) -> tensor<1x4x6xf32>
    %next = stablehlo.dynamic_update_slice %c, %slice, %i, %zero, %zero : (tensor<5x4x6xf32>, tensor<1x4x6xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<5x4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<5x4x6xf32>
  }
  return %loop#2 : tensor<5x4x6xf32>
}

// CHECK-LABEL: @formatting_follows(
// CHECK: %[[LOOP:.+]]:3 = stablehlo.while
// CHECK-NOT: stablehlo.all_reduce
// CHECK: stablehlo.return %{{.+}}, %{{.+}}, %{{.+}} :
// CHECK: %[[R:.+]] = "stablehlo.all_reduce"(%[[LOOP]]#2)
// CHECK: %[[W:.+]] = stablehlo.broadcast_in_dim %arg2, dims = [1, 2]
// CHECK: %[[SCALED:.+]] = stablehlo.divide %[[R]], %[[W]]
// CHECK: %[[TURNED:.+]] = stablehlo.transpose %[[SCALED]], dims = [0, 2, 1]
// CHECK: stablehlo.slice %[[TURNED]] [0:5, 0:6:2, 0:4]
func.func @formatting_follows(%first: tensor<4x6xf32>, %start: tensor<5x3x4xf32>, %w: tensor<4x6xf32>) -> tensor<5x3x4xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<5x3x4xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{is sunk after the loop}}
    %r = "stablehlo.all_reduce"(%x) <{replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>}> ({
    ^bb0(%a: tensor<f32>, %b: tensor<f32>):
      %s = stablehlo.add %a, %b : tensor<f32>
      stablehlo.return %s : tensor<f32>
    }) : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %scaled = stablehlo.divide %r, %w : tensor<4x6xf32>
    %turned = stablehlo.transpose %scaled, dims = [1, 0] : (tensor<4x6xf32>) -> tensor<6x4xf32>
    %cut = stablehlo.slice %turned [0:6:2, 0:4] : (tensor<6x4xf32>) -> tensor<3x4xf32>
    %slice = stablehlo.reshape %cut : (tensor<3x4xf32>) -> tensor<1x3x4xf32>
    %next = stablehlo.dynamic_update_slice %c, %slice, %i, %zero, %zero : (tensor<5x3x4xf32>, tensor<1x3x4xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<5x3x4xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<5x3x4xf32>
  }
  return %loop#2 : tensor<5x3x4xf32>
}

// CHECK-LABEL: @blocks_along_the_last_dimension(
// CHECK: %[[LOOP:.+]]:3 = stablehlo.while
// CHECK-NOT: stablehlo.collective_permute
// CHECK: stablehlo.return %{{.+}}, %{{.+}}, %{{.+}} :
// CHECK: "stablehlo.collective_permute"(%[[LOOP]]#2)
// CHECK: %[[TURNED:.+]] = stablehlo.transpose {{.*}} dims = [1, 0, 2]
// CHECK: stablehlo.reshape %[[TURNED]] : (tensor<4x5x6xf32>) -> tensor<4x30xf32>
func.func @blocks_along_the_last_dimension(%first: tensor<4x6xf32>, %start: tensor<4x30xf32>) -> tensor<4x30xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<4x30xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{is sunk after the loop}}
    %r = "stablehlo.collective_permute"(%x) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %six = stablehlo.constant dense<6> : tensor<i32>
    %at = stablehlo.multiply %i, %six : tensor<i32>
    %next = stablehlo.dynamic_update_slice %c, %r, %zero, %at : (tensor<4x30xf32>, tensor<4x6xf32>, tensor<i32>, tensor<i32>) -> tensor<4x30xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<4x30xf32>
  }
  return %loop#2 : tensor<4x30xf32>
}

func.func private @put(%buffer: tensor<5x4x6xf32>, %x: tensor<4x6xf32>, %trip: tensor<i32>) -> tensor<5x4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %last = stablehlo.constant dense<4> : tensor<i32>
  %at = stablehlo.subtract %last, %trip : tensor<i32>
  // expected-remark @+1 {{is sunk after the loop}}
  %r = "stablehlo.collective_permute"(%x) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
  %slice = stablehlo.reshape %r : (tensor<4x6xf32>) -> tensor<1x4x6xf32>
  %next = stablehlo.dynamic_update_slice %buffer, %slice, %at, %zero, %zero : (tensor<5x4x6xf32>, tensor<1x4x6xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<5x4x6xf32>
  return %next : tensor<5x4x6xf32>
}

// CHECK-LABEL: @backwards_through_a_call(
// CHECK: %[[LOOP:.+]]:3 = stablehlo.while
// CHECK: %[[AT:.+]] = stablehlo.subtract
// CHECK: stablehlo.dynamic_update_slice %{{[^,]+}}, %{{[^,]+}}, %[[AT]],
// CHECK: "stablehlo.collective_permute"(%[[LOOP]]#2)
func.func @backwards_through_a_call(%first: tensor<4x6xf32>, %start: tensor<5x4x6xf32>) -> tensor<5x4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<5x4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    %next = func.call @put(%c, %x, %i) : (tensor<5x4x6xf32>, tensor<4x6xf32>, tensor<i32>) -> tensor<5x4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<5x4x6xf32>
  }
  return %loop#2 : tensor<5x4x6xf32>
}

sdy.mesh @mesh = <["d"=2]>

// CHECK-LABEL: @groups_given_as_mesh_axes(
// CHECK: %[[LOOP:.+]]:3 = stablehlo.while
// CHECK-NOT: stablehlo.all_reduce
// CHECK: stablehlo.return %{{.+}}, %{{.+}}, %{{.+}} :
// CHECK: "stablehlo.all_reduce"(%[[LOOP]]#2) {{.*}}replica_group_mesh_axes<mesh = @mesh
func.func @groups_given_as_mesh_axes(%first: tensor<4x6xf32>, %start: tensor<5x4x6xf32>) -> tensor<5x4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<5x4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{is sunk after the loop}}
    %r = "stablehlo.all_reduce"(%x) <{replica_groups = #stablehlo.replica_group_mesh_axes<mesh = @mesh, axes = [#stablehlo.axis_ref<name = "d">]>}> ({
    ^bb0(%a: tensor<f32>, %b: tensor<f32>):
      %s = stablehlo.add %a, %b : tensor<f32>
      stablehlo.return %s : tensor<f32>
    }) : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %slice = stablehlo.reshape %r : (tensor<4x6xf32>) -> tensor<1x4x6xf32>
    %next = stablehlo.dynamic_update_slice %c, %slice, %i, %zero, %zero : (tensor<5x4x6xf32>, tensor<1x4x6xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<5x4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<5x4x6xf32>
  }
  return %loop#2 : tensor<5x4x6xf32>
}
