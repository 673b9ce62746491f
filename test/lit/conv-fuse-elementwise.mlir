// RUN: hlopass-opt %s --kernels --vector-bits=256 --conv-select-form='form="along the output features"' --conv-fuse-elementwise --remarks 2>&1 | FileCheck %s

// CHECK: conv-fuse-elementwise: it compares the activation's result, which is stored anyway
// CHECK: conv-fuse-elementwise: the kernel also applies add, maximum
// CHECK: conv-fuse-elementwise: the kernel also applies select
// CHECK: conv-fuse-elementwise: left alone: the ops after it have too many operands

!x = tensor<2x42x38x16xf32>
!k = tensor<3x5x16x32xf32>
!y = tensor<2x40x34x32xf32>
!mask = tensor<2x40x34x32xi1>

func.func private @relu(%z: !y) -> !y {
  %scalar = stablehlo.constant dense<0.0> : tensor<f32>
  %zeros = stablehlo.broadcast_in_dim %scalar, dims = [] : (tensor<f32>) -> !y
  %y = stablehlo.maximum %z, %zeros : !y
  return %y : !y
}

// The comparison uses the relu's result in place of %z. So the first kernel stores only that, and the second loads it.
// CHECK-LABEL: @bias_relu_and_its_mask
// CHECK-SAME: (%[[X:[a-z0-9]+]]: {{[^,]+}}, %[[K:[a-z0-9]+]]: {{[^,]+}}, %[[B:[a-z0-9]+]]: {{[^,]+}}, %[[D:[a-z0-9]+]]:
// CHECK-NEXT: %[[Y:.+]] = stablehlo.custom_call @hlopass.kernel(%[[X]], %[[K]], %[[B]])
// CHECK-NEXT: %[[G:.+]] = stablehlo.custom_call @hlopass.kernel(%[[D]], %[[K]], %[[Y]])
// CHECK-NEXT: return %[[Y]], %[[G]]
func.func @bias_relu_and_its_mask(%x: !x, %k: !k, %b: tensor<32xf32>, %d: !x) -> (!y, !y) {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {} {batch_group_count = 1, feature_group_count = 1} : (!x, !k) -> !y
  %bias = stablehlo.broadcast_in_dim %b, dims = [3] : (tensor<32xf32>) -> !y
  %z = stablehlo.add %y, %bias : !y
  %a = func.call @relu(%z) : (!y) -> !y
  %scalar = stablehlo.constant dense<0.0> : tensor<f32>
  %zeros = stablehlo.broadcast_in_dim %scalar, dims = [] : (tensor<f32>) -> !y
  %mask = stablehlo.compare GT, %z, %zeros : (!y, !y) -> !mask
  %e = stablehlo.convolution(%d, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {} {batch_group_count = 1, feature_group_count = 1} : (!x, !k) -> !y
  %g = stablehlo.select %mask, %e, %zeros : !mask, !y
  return %a, %g : !y, !y
}

// CHECK-LABEL: @result_with_another_use_stays
// CHECK-NEXT: %[[Y:.+]] = stablehlo.custom_call @hlopass.kernel(%arg0, %arg1) {
// CHECK-NEXT: call @relu(%[[Y]])
func.func @result_with_another_use_stays(%x: !x, %k: !k) -> (!y, !y) {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {} {batch_group_count = 1, feature_group_count = 1} : (!x, !k) -> !y
  %a = func.call @relu(%y) : (!y) -> !y
  return %y, %a : !y, !y
}

// XLA makes one pass for both ops, and would still make it for the second.
// CHECK-LABEL: @op_that_xla_fuses_stays
// CHECK-NEXT: %[[Y:.+]] = stablehlo.custom_call @hlopass.kernel(%arg0, %arg1) {
// CHECK-NEXT: stablehlo.negate %[[Y]]
func.func @op_that_xla_fuses_stays(%x: !x, %k: !k) -> !y {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {} {batch_group_count = 1, feature_group_count = 1} : (!x, !k) -> !y
  %n = stablehlo.negate %y : !y
  %t = stablehlo.sine %n : !y
  return %t : !y
}

// An exponential is worth fusing even if XLA would not have stored its result.
// CHECK-LABEL: @silu_before_a_sum
// CHECK: %[[Y:.+]] = stablehlo.custom_call @hlopass.kernel(%arg0, %arg1) {{.*}}negate{{.*}}exponential{{.*}}multiply
// CHECK-NOT: stablehlo.logistic
// CHECK: stablehlo.reduce(%[[Y]]
func.func @silu_before_a_sum(%x: !x, %k: !k) -> tensor<2x32xf32> {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {} {batch_group_count = 1, feature_group_count = 1} : (!x, !k) -> !y
  %s = stablehlo.logistic %y : !y
  %a = stablehlo.multiply %y, %s : !y
  %m = stablehlo.reduce(%a init: %zero) applies stablehlo.add across dimensions = [1, 2] : (!y, tensor<f32>) -> tensor<2x32xf32>
  return %m : tensor<2x32xf32>
}

// CHECK-LABEL: @rounded_as_it_is_stored
// CHECK-NEXT: %[[Y:.+]] = stablehlo.custom_call @hlopass.kernel(%arg0, %arg1) {{.*}} -> tensor<2x40x34x32xbf16>
// CHECK-NEXT: return %[[Y]]
func.func @rounded_as_it_is_stored(%x: !x, %k: !k) -> tensor<2x40x34x32xbf16> {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {} {batch_group_count = 1, feature_group_count = 1} : (!x, !k) -> !y
  %n = stablehlo.convert %y : (!y) -> tensor<2x40x34x32xbf16>
  return %n : tensor<2x40x34x32xbf16>
}

// An epilogue has at most five full-size operands.
// CHECK-LABEL: @six_operands_stay
// CHECK-NEXT: stablehlo.custom_call @hlopass.kernel(%arg0, %arg1) {
// CHECK-COUNT-6: stablehlo.add
func.func @six_operands_stay(%x: !x, %k: !k, %a: !y, %b: !y, %c: !y, %d: !y, %e: !y, %f: !y) -> !y {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {} {batch_group_count = 1, feature_group_count = 1} : (!x, !k) -> !y
  %0 = stablehlo.add %y, %a : !y
  %1 = stablehlo.add %0, %b : !y
  %2 = stablehlo.add %1, %c : !y
  %3 = stablehlo.add %2, %d : !y
  %4 = stablehlo.add %3, %e : !y
  %5 = stablehlo.add %4, %f : !y
  return %5 : !y
}
