// RUN: hlopass-opt %s --collective-pipeline="combine=false" --remarks --verify-diagnostics | FileCheck %s
// RUN: hlopass-opt %s --collective-pipeline="combine=false" --platform=tpu | FileCheck %s --check-prefix=TPU
// RUN: hlopass-opt %s --collective-pipeline --fast-math | FileCheck %s --check-prefix=FAST

// The type of a partial sum of floats: widened, compensated, or with --fast-math left as it is.

// The devices' terms may cancel, so each device adds its own in float64. A TPU has none, and compensates.
// CHECK-LABEL: @float32(
// CHECK: %[[LOOP:.+]]:3 = stablehlo.while{{.*}} tensor<4x6xf64>
// CHECK: "stablehlo.all_reduce"(%[[LOOP]]#2)
// CHECK: stablehlo.convert {{.*}} -> tensor<4x6xf32>
// TPU-LABEL: @float32(
// TPU-NOT: f64
// TPU: :4 = stablehlo.while
// TPU-NOT: f64
// TPU: {{^    }}return
// FAST-LABEL: @float32(
// FAST: :3 = stablehlo.while{{.*}} : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
func.func @float32(%first: tensor<4x6xf32>, %start: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<1000> : tensor<i32>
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

// The other term may cancel the collective's, so its sum needs as many digits.
// CHECK-LABEL: @another_term(
// CHECK: stablehlo.while{{.*}} : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf64>, tensor<4x6xf64>
func.func @another_term(%first: tensor<4x6xf32>, %start: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<1000> : tensor<i32>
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
    %both = stablehlo.subtract %r, %x : tensor<4x6xf32>
    %next = stablehlo.add %c, %both : tensor<4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  }
  return %loop#2 : tensor<4x6xf32>
}

// A second carry holds the rounding errors. The devices agree on a scale, and then sum two sets of digits.
// CHECK-LABEL: @float64(
// CHECK: :4 = stablehlo.while
// CHECK: stablehlo.is_finite
// CHECK: stablehlo.abs
// CHECK: "stablehlo.all_reduce"
// CHECK: stablehlo.maximum
// CHECK-COUNT-2: "stablehlo.all_reduce"
func.func @float64(%first: tensor<4x6xf64>, %start: tensor<4x6xf64>) -> tensor<4x6xf64> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<1000> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf64>, tensor<4x6xf64>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{runs once, after the loop}}
    %r = "stablehlo.all_reduce"(%x) <{replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>}> ({
    ^bb0(%a: tensor<f64>, %b: tensor<f64>):
      %s = stablehlo.add %a, %b : tensor<f64>
      stablehlo.return %s : tensor<f64>
    }) : (tensor<4x6xf64>) -> tensor<4x6xf64>
    %next = stablehlo.add %c, %r : tensor<4x6xf64>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf64>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf64>, tensor<4x6xf64>
  }
  return %loop#2 : tensor<4x6xf64>
}

// CHECK-LABEL: @complex128_stays(
// CHECK: } do {
// CHECK-NEXT: "stablehlo.all_reduce"
func.func @complex128_stays(%first: tensor<4x6xcomplex<f64>>, %start: tensor<4x6xcomplex<f64>>) -> tensor<4x6xcomplex<f64>> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<1000> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xcomplex<f64>>, tensor<4x6xcomplex<f64>>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{could lose digits, and no type is wider}}
    %r = "stablehlo.all_reduce"(%x) <{replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>}> ({
    ^bb0(%a: tensor<complex<f64>>, %b: tensor<complex<f64>>):
      %s = stablehlo.add %a, %b : tensor<complex<f64>>
      stablehlo.return %s : tensor<complex<f64>>
    }) : (tensor<4x6xcomplex<f64>>) -> tensor<4x6xcomplex<f64>>
    %next = stablehlo.add %c, %r : tensor<4x6xcomplex<f64>>
    %y = stablehlo.multiply %x, %x : tensor<4x6xcomplex<f64>>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xcomplex<f64>>, tensor<4x6xcomplex<f64>>
  }
  return %loop#2 : tensor<4x6xcomplex<f64>>
}
