// RUN: hlopass-opt %s --platform=cpu --reduce-widen-sums --remarks --verify-diagnostics | FileCheck %s
// RUN: hlopass-opt %s --platform=cuda --reduce-widen-sums | FileCheck %s --check-prefix=GPU

// GPU-NOT: stablehlo.convert

// CHECK-LABEL: @bias_gradient
// CHECK: %[[WIDE:.+]] = stablehlo.convert %arg0 : {{.*}} -> tensor<512x16xf32>
// CHECK: %[[SUM:.+]] = stablehlo.reduce(%[[WIDE]] {{.*}} -> tensor<16xf32>
// CHECK: %[[ROUNDED:.+]] = stablehlo.convert %[[SUM]] : {{.*}} -> tensor<16xbf16>
// CHECK: return %[[ROUNDED]]
func.func @bias_gradient(%x: tensor<512x16xbf16>, %zero: tensor<bf16>) -> tensor<16xbf16> {
  // expected-remark @+1 {{added up in float32}}
  %y = stablehlo.reduce(%x init: %zero) applies stablehlo.add across dimensions = [0] : (tensor<512x16xbf16>, tensor<bf16>) -> tensor<16xbf16>
  return %y : tensor<16xbf16>
}

// CHECK-LABEL: @float16_reductions_stay
// CHECK-NOT: stablehlo.convert
func.func @float16_reductions_stay(%x: tensor<512x16xf16>, %short: tensor<4x16xf16>, %any: tensor<?x16xf16>, %start: tensor<f16>) -> (tensor<16xf16>, tensor<16xf16>, tensor<16xf16>) {
  %a = stablehlo.reduce(%x init: %start) applies stablehlo.maximum across dimensions = [0] : (tensor<512x16xf16>, tensor<f16>) -> tensor<16xf16>
  %b = stablehlo.reduce(%short init: %start) applies stablehlo.add across dimensions = [0] : (tensor<4x16xf16>, tensor<f16>) -> tensor<16xf16>
  %c = stablehlo.reduce(%any init: %start) applies stablehlo.add across dimensions = [0] : (tensor<?x16xf16>, tensor<f16>) -> tensor<16xf16>
  return %a, %b, %c : tensor<16xf16>, tensor<16xf16>, tensor<16xf16>
}

// CHECK-LABEL: @few_terms_float16_and_a_dynamic_shape_stay
// CHECK-NOT: stablehlo.convert
func.func @few_terms_float16_and_a_dynamic_shape_stay(%few: tensor<9000x32xbf16>, %half: tensor<9000x32xf16>, %any: tensor<?x32xbf16>, %zero: tensor<bf16>, %start: tensor<f16>) -> (tensor<9000xbf16>, tensor<32xf16>, tensor<32xbf16>) {
  %a = stablehlo.reduce(%few init: %zero) applies stablehlo.add across dimensions = [1] : (tensor<9000x32xbf16>, tensor<bf16>) -> tensor<9000xbf16>
  %b = stablehlo.reduce(%half init: %start) applies stablehlo.add across dimensions = [0] : (tensor<9000x32xf16>, tensor<f16>) -> tensor<32xf16>
  // expected-remark @+1 {{it has a dynamic shape}}
  %c = stablehlo.reduce(%any init: %zero) applies stablehlo.add across dimensions = [0] : (tensor<?x32xbf16>, tensor<bf16>) -> tensor<32xbf16>
  return %a, %b, %c : tensor<9000xbf16>, tensor<32xf16>, tensor<32xbf16>
}

// CHECK-LABEL: @bfloat16_maximum_stays
// CHECK-NOT: stablehlo.convert
func.func @bfloat16_maximum_stays(%x: tensor<512x16xbf16>, %start: tensor<bf16>) -> tensor<16xbf16> {
  %y = stablehlo.reduce(%x init: %start) applies stablehlo.maximum across dimensions = [0] : (tensor<512x16xbf16>, tensor<bf16>) -> tensor<16xbf16>
  return %y : tensor<16xbf16>
}
