// RUN: hlopass-opt %s --collective-pipeline --remarks --verify-diagnostics | FileCheck %s

// Accumulating: a collective whose results are only added to a carry runs once, after the loop, on a partial sum.

// The initial value joins the sum after the collective, so it counts once.
// CHECK-LABEL: @all_reduce(
// CHECK: %[[LOOP:.+]]:3 = stablehlo.while
// CHECK-NOT: stablehlo.all_reduce
// CHECK: stablehlo.return %{{.+}}, %{{.+}}, %{{.+}} :
// CHECK: %[[R:.+]] = "stablehlo.all_reduce"(%[[LOOP]]#2)
// CHECK: %[[START:.+]] = stablehlo.convert %arg1
// CHECK: %[[WIDE:.+]] = stablehlo.add %[[START]], %[[R]]
// CHECK: %[[TOTAL:.+]] = stablehlo.convert %[[WIDE]]
// CHECK: return %[[TOTAL]]
func.func @all_reduce(%first: tensor<4x6xf32>, %start: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{runs once, after the loop}}
    %r = "stablehlo.all_reduce"(%x) <{replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>}> ({
    ^bb0(%a: tensor<f32>, %b: tensor<f32>):
      %s = stablehlo.add %a, %b : tensor<f32>
      stablehlo.return %s : tensor<f32>
    }) : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %next = stablehlo.add %c, %r : tensor<4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  }
  return %loop#2 : tensor<4x6xf32>
}

// CHECK-LABEL: @all_gather(
// CHECK: %[[LOOP:.+]]:3 = stablehlo.while
// CHECK-NOT: stablehlo.all_gather
// CHECK: stablehlo.return %{{.+}}, %{{.+}}, %{{.+}} :
// CHECK: %[[R:.+]] = "stablehlo.all_gather"(%[[LOOP]]#2)
// CHECK: %[[TOTAL:.+]] = stablehlo.add %arg1, %[[R]]
// CHECK: return %[[TOTAL]]
func.func @all_gather(%first: tensor<4x6xf32>, %start: tensor<4x12xf32>) -> tensor<4x12xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<4x12xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{runs once, after the loop}}
    %r = "stablehlo.all_gather"(%x) <{all_gather_dim = 1 : i64, replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x12xf32>
    %next = stablehlo.add %c, %r : tensor<4x12xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<4x12xf32>
  }
  return %loop#2 : tensor<4x12xf32>
}

// CHECK-LABEL: @reduce_scatter(
// CHECK: %[[LOOP:.+]]:3 = stablehlo.while
// CHECK-NOT: stablehlo.reduce_scatter
// CHECK: stablehlo.return %{{.+}}, %{{.+}}, %{{.+}} :
// CHECK: %[[R:.+]] = "stablehlo.reduce_scatter"(%[[LOOP]]#2)
// CHECK: %[[START:.+]] = stablehlo.convert %arg1
// CHECK: %[[WIDE:.+]] = stablehlo.add %[[START]], %[[R]]
// CHECK: %[[TOTAL:.+]] = stablehlo.convert %[[WIDE]]
// CHECK: return %[[TOTAL]]
func.func @reduce_scatter(%first: tensor<4x6xf32>, %start: tensor<4x3xf32>) -> tensor<4x3xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<4x3xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{runs once, after the loop}}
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

// CHECK-LABEL: @all_to_all(
// CHECK: %[[LOOP:.+]]:3 = stablehlo.while
// CHECK-NOT: stablehlo.all_to_all
// CHECK: stablehlo.return %{{.+}}, %{{.+}}, %{{.+}} :
// CHECK: %[[R:.+]] = "stablehlo.all_to_all"(%[[LOOP]]#2)
// CHECK: %[[TOTAL:.+]] = stablehlo.add %arg1, %[[R]]
// CHECK: return %[[TOTAL]]
func.func @all_to_all(%first: tensor<4x6xf32>, %start: tensor<8x3xf32>) -> tensor<8x3xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<8x3xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{runs once, after the loop}}
    %r = "stablehlo.all_to_all"(%x) <{split_dimension = 1 : i64, concat_dimension = 0 : i64, split_count = 2 : i64, replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<8x3xf32>
    %next = stablehlo.add %c, %r : tensor<8x3xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<8x3xf32>
  }
  return %loop#2 : tensor<8x3xf32>
}

// CHECK-LABEL: @collective_permute(
// CHECK: %[[LOOP:.+]]:3 = stablehlo.while
// CHECK-NOT: stablehlo.collective_permute
// CHECK: stablehlo.return %{{.+}}, %{{.+}}, %{{.+}} :
// CHECK: %[[R:.+]] = "stablehlo.collective_permute"(%[[LOOP]]#2)
// CHECK: %[[TOTAL:.+]] = stablehlo.add %arg1, %[[R]]
// CHECK: return %[[TOTAL]]
func.func @collective_permute(%first: tensor<4x6xf32>, %start: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{runs once, after the loop}}
    %r = "stablehlo.collective_permute"(%x) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %next = stablehlo.add %c, %r : tensor<4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  }
  return %loop#2 : tensor<4x6xf32>
}

// CHECK-LABEL: @unknown_trip_count(
// CHECK: %[[LOOP:.+]]:3 = stablehlo.while
// CHECK-NOT: stablehlo.all_reduce
// CHECK: stablehlo.return %{{.+}}, %{{.+}}, %{{.+}} :
// CHECK: "stablehlo.all_reduce"(%[[LOOP]]#2)
func.func @unknown_trip_count(%first: tensor<4x6xf32>, %start: tensor<4x6xf32>, %count: tensor<i32>) -> tensor<4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %count : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{runs once, after the loop}}
    %r = "stablehlo.all_reduce"(%x) <{replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>}> ({
    ^bb0(%a: tensor<f32>, %b: tensor<f32>):
      %s = stablehlo.add %a, %b : tensor<f32>
      stablehlo.return %s : tensor<f32>
    }) : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %next = stablehlo.add %c, %r : tensor<4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  }
  return %loop#2 : tensor<4x6xf32>
}

// CHECK-LABEL: @a_constant_factor_stays_and_a_transpose_follows(
// CHECK: %[[LOOP:.+]]:3 = stablehlo.while
// CHECK: %[[MEAN:.+]] = stablehlo.divide
// CHECK: stablehlo.negate %[[MEAN]]
// CHECK: %[[R:.+]] = "stablehlo.all_reduce"(%[[LOOP]]#2)
// CHECK: %[[TURNED:.+]] = stablehlo.transpose %[[R]]
// CHECK: stablehlo.add %{{.+}}, %[[TURNED]]
func.func @a_constant_factor_stays_and_a_transpose_follows(%first: tensor<4x6xf32>, %start: tensor<6x4xf32>) -> tensor<6x4xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<6x4xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{runs once, after the loop}}
    %r = "stablehlo.all_reduce"(%x) <{replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>}> ({
    ^bb0(%a: tensor<f32>, %b: tensor<f32>):
      %s = stablehlo.add %a, %b : tensor<f32>
      stablehlo.return %s : tensor<f32>
    }) : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %four = stablehlo.constant dense<4.0> : tensor<4x6xf32>
    %mean = stablehlo.divide %r, %four : tensor<4x6xf32>
    %turned = stablehlo.transpose %mean, dims = [1, 0] : (tensor<4x6xf32>) -> tensor<6x4xf32>
    %next = stablehlo.subtract %c, %turned : tensor<6x4xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<6x4xf32>
  }
  return %loop#2 : tensor<6x4xf32>
}

// CHECK-LABEL: @low_precision_floats_are_added_in_f32(
// CHECK: %[[LOOP:.+]]:3 = stablehlo.while({{.*}}, tensor<4x6xf32>
// CHECK: "stablehlo.all_reduce"(%[[LOOP]]#2)
// CHECK: (tensor<4x6xf32>) -> tensor<4x6xf32>
// CHECK: %[[TOTAL:.+]] = stablehlo.add
// CHECK: stablehlo.convert %[[TOTAL]] : (tensor<4x6xf32>) -> tensor<4x6xbf16>
func.func @low_precision_floats_are_added_in_f32(%first: tensor<4x6xbf16>, %start: tensor<4x6xbf16>) -> tensor<4x6xbf16> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xbf16>, tensor<4x6xbf16>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{runs once, after the loop}}
    %r = "stablehlo.all_reduce"(%x) <{replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>}> ({
    ^bb0(%a: tensor<bf16>, %b: tensor<bf16>):
      %s = stablehlo.add %a, %b : tensor<bf16>
      stablehlo.return %s : tensor<bf16>
    }) : (tensor<4x6xbf16>) -> tensor<4x6xbf16>
    %next = stablehlo.add %c, %r : tensor<4x6xbf16>
    %y = stablehlo.multiply %x, %x : tensor<4x6xbf16>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xbf16>, tensor<4x6xbf16>
  }
  return %loop#2 : tensor<4x6xbf16>
}

// Integer sums are exact, so the other term stays in the old carry. accuracy.mlir has the same case for floats.
// CHECK-LABEL: @a_local_term_stays_in_the_sum(
// CHECK: %[[LOOP:.+]]:4 = stablehlo.while(%{{[^,]+}}, %[[X:[^ ]+]] = %arg0, %[[SUM:[^ ]+]] = %arg1, %[[PART:[^ ]+]] =
// CHECK: stablehlo.add %[[SUM]], %[[X]]
// CHECK: stablehlo.add %[[PART]], %[[X]]
// CHECK: %[[R:.+]] = "stablehlo.all_reduce"(%[[LOOP]]#3)
// CHECK: stablehlo.add %[[LOOP]]#2, %[[R]]
func.func @a_local_term_stays_in_the_sum(%first: tensor<4x6xi32>, %start: tensor<4x6xi32>) -> tensor<4x6xi32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xi32>, tensor<4x6xi32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{runs once, after the loop}}
    %r = "stablehlo.all_reduce"(%x) <{replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>}> ({
    ^bb0(%a: tensor<i32>, %b: tensor<i32>):
      %s = stablehlo.add %a, %b : tensor<i32>
      stablehlo.return %s : tensor<i32>
    }) : (tensor<4x6xi32>) -> tensor<4x6xi32>
    %both = stablehlo.add %r, %x : tensor<4x6xi32>
    %next = stablehlo.add %c, %both : tensor<4x6xi32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xi32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xi32>, tensor<4x6xi32>
  }
  return %loop#2 : tensor<4x6xi32>
}

// CHECK-LABEL: @integer_maximum(
// CHECK: stablehlo.constant dense<-2147483648>
// CHECK: %[[LOOP:.+]]:3 = stablehlo.while
// CHECK-NOT: stablehlo.all_reduce
// CHECK: stablehlo.return %{{.+}}, %{{.+}}, %{{.+}} :
// CHECK: %[[R:.+]] = "stablehlo.all_reduce"(%[[LOOP]]#2)
// CHECK: stablehlo.maximum %arg1, %[[R]]
func.func @integer_maximum(%first: tensor<4x6xi32>, %start: tensor<4x6xi32>) -> tensor<4x6xi32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xi32>, tensor<4x6xi32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{runs once, after the loop}}
    %r = "stablehlo.all_reduce"(%x) <{replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>}> ({
    ^bb0(%a: tensor<i32>, %b: tensor<i32>):
      %s = stablehlo.maximum %a, %b : tensor<i32>
      stablehlo.return %s : tensor<i32>
    }) : (tensor<4x6xi32>) -> tensor<4x6xi32>
    %next = stablehlo.maximum %c, %r : tensor<4x6xi32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xi32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xi32>, tensor<4x6xi32>
  }
  return %loop#2 : tensor<4x6xi32>
}

// CHECK-LABEL: @nested_loops(
// CHECK: %[[LOOP:.+]]:3 = stablehlo.while
// CHECK-NOT: stablehlo.collective_permute
// CHECK: stablehlo.return %{{.+}}, %{{.+}}, %{{.+}} :
// CHECK: "stablehlo.collective_permute"(%[[LOOP]]#2)
func.func @nested_loops(%first: tensor<4x6xf32>, %start: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    %inner:2 = stablehlo.while(%k = %zero, %sum = %c) : tensor<i32>, tensor<4x6xf32>
    cond {
      %on = stablehlo.compare LT, %k, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
      stablehlo.return %on : tensor<i1>
    } do {
      %trip = stablehlo.convert %k : (tensor<i32>) -> tensor<f32>
      %spread = stablehlo.broadcast_in_dim %trip, dims = [] : (tensor<f32>) -> tensor<4x6xf32>
      %term = stablehlo.multiply %x, %spread : tensor<4x6xf32>
      // expected-remark @+2 {{runs once, after the loop}}
      // expected-remark @+1 {{runs once, after the loop}}
      %r = "stablehlo.collective_permute"(%term) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
      %more = stablehlo.add %sum, %r : tensor<4x6xf32>
      %l = stablehlo.add %k, %one : tensor<i32>
      stablehlo.return %l, %more : tensor<i32>, tensor<4x6xf32>
    }
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %inner#1 : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  }
  return %loop#2 : tensor<4x6xf32>
}
