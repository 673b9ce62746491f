// RUN: hlopass-opt %s --collective-pipeline --remarks --verify-diagnostics | FileCheck %s

// The sums of training steps: a gradient that is sharded over some of its summed axes, and scatters.

sdy.mesh @mesh = <["a"=2, "b"=2]>

// The result is sharded over "a", so that sum stays as a reduce-scatter. The sum over the replicas leaves the loop.
// CHECK-LABEL: @replicas(
// CHECK: stablehlo.while{{.*}} tensor<2x6x6xf64>
// CHECK: "stablehlo.reduce_scatter"{{.*}}dense<{{\[}}[0, 2], [1, 3]]>
// CHECK: stablehlo.return {{.*}} tensor<2x6x6xf64>
// CHECK: stablehlo.reduce({{.*}}dimensions = [0]
func.func @replicas(%x: tensor<8x6xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a", "b"}, {}]>}, %start: tensor<6x6xf32>) -> (tensor<6x6xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a"}, {}]>}) {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:2 = stablehlo.while(%i = %zero, %c = %start) : tensor<i32>, tensor<6x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+2 {{runs once, after the loop}}
    // expected-remark @+1 {{the reduce-scatter stays in the loop: its result is sharded}}
    %r = stablehlo.dot_general %x, %x, contracting_dims = [0] x [0] : (tensor<8x6xf32>, tensor<8x6xf32>) -> tensor<6x6xf32>
    %next = stablehlo.add %c, %r : tensor<6x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %next : tensor<i32>, tensor<6x6xf32>
  }
  return %loop#1 : tensor<6x6xf32>
}

// Each device scatters into a table of its own.
// CHECK-LABEL: @embedding(
// CHECK: input_batching_dims = [0]
// CHECK: (tensor<4x9x6xf64>, tensor<4x2x1xi32>, tensor<4x2x6xf64>) -> tensor<4x9x6xf64>
// CHECK: stablehlo.reduce({{.*}}dimensions = [0]
func.func @embedding(%x: tensor<8x6xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a", "b"}, {}]>}, %ids: tensor<8x1xi32> {sdy.sharding = #sdy.sharding<@mesh, [{"a", "b"}, {}]>}, %start: tensor<9x6xf32>) -> (tensor<9x6xf32>) {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:2 = stablehlo.while(%i = %zero, %c = %start) : tensor<i32>, tensor<9x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{runs once, after the loop}}
    %next = "stablehlo.scatter"(%c, %ids, %x) <{scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [1], inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>}> ({
    ^bb0(%p: tensor<f32>, %q: tensor<f32>):
      %s = stablehlo.add %p, %q : tensor<f32>
      stablehlo.return %s : tensor<f32>
    }) : (tensor<9x6xf32>, tensor<8x1xi32>, tensor<8x6xf32>) -> tensor<9x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %next : tensor<i32>, tensor<9x6xf32>
  }
  return %loop#1 : tensor<9x6xf32>
}

// CHECK-LABEL: @a_table_that_is_read(
// CHECK-NOT: batching_dims
func.func @a_table_that_is_read(%x: tensor<8x6xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a", "b"}, {}]>}, %ids: tensor<8x1xi32> {sdy.sharding = #sdy.sharding<@mesh, [{"a", "b"}, {}]>}, %start: tensor<9x6xf32>) -> (tensor<9x6xf32>) {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:2 = stablehlo.while(%i = %zero, %c = %start) : tensor<i32>, tensor<9x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{it adds to a tensor that is not only a running sum}}
    %r = "stablehlo.scatter"(%c, %ids, %x) <{scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [1], inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>}> ({
    ^bb0(%p: tensor<f32>, %q: tensor<f32>):
      %s = stablehlo.add %p, %q : tensor<f32>
      stablehlo.return %s : tensor<f32>
    }) : (tensor<9x6xf32>, tensor<8x1xi32>, tensor<8x6xf32>) -> tensor<9x6xf32>
    %next = stablehlo.multiply %r, %c : tensor<9x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %next : tensor<i32>, tensor<9x6xf32>
  }
  return %loop#1 : tensor<9x6xf32>
}

// CHECK-LABEL: @a_scatter_of_maxima(
// CHECK-NOT: batching_dims
func.func @a_scatter_of_maxima(%x: tensor<8x6xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a", "b"}, {}]>}, %ids: tensor<8x1xi32> {sdy.sharding = #sdy.sharding<@mesh, [{"a", "b"}, {}]>}, %start: tensor<9x6xf32>) -> (tensor<9x6xf32>) {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:2 = stablehlo.while(%i = %zero, %c = %start) : tensor<i32>, tensor<9x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+2 {{operand 1 must be gathered}}
    // expected-remark @+1 {{operand 2 must be gathered}}
    %next = "stablehlo.scatter"(%c, %ids, %x) <{scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [1], inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>}> ({
    ^bb0(%p: tensor<f32>, %q: tensor<f32>):
      %s = stablehlo.maximum %p, %q : tensor<f32>
      stablehlo.return %s : tensor<f32>
    }) : (tensor<9x6xf32>, tensor<8x1xi32>, tensor<8x6xf32>) -> tensor<9x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %next : tensor<i32>, tensor<9x6xf32>
  }
  return %loop#1 : tensor<9x6xf32>
}
