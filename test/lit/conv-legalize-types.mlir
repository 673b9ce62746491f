// RUN: hlopass-opt %s --platform=cuda --conv-legalize-types --remarks --verify-diagnostics | FileCheck %s
// RUN: hlopass-opt %s --platform=cpu --conv-legalize-types | FileCheck %s --check-prefix=CPU
// RUN: hlopass-opt %s --platform=rocm --conv-legalize-types | FileCheck %s --check-prefix=ROCM

// ROCM-NOT: stablehlo.convolution{{.*}}x{{f64|i8|f8E4M3FN}}>
// CPU-NOT: stablehlo.dot_general

// A sum of 144 products of int8 stays below 2**24, so float32 is exact. It is converted back through int32, to wrap.
// CHECK-LABEL: @int8
// CHECK: stablehlo.dot_general{{.*}} precision = [HIGHEST, HIGHEST] {{.*}}xf32>
// CHECK: stablehlo.convert {{.*}}xf32>) -> tensor<{{.*}}xi32>
// CHECK: stablehlo.convert {{.*}}xi32>) -> tensor<{{.*}}xi8>
func.func @int8(%x: tensor<2x19x18x16xi8>, %k: tensor<3x3x16x32xi8>) -> tensor<2x17x16x32xi8> {
  // expected-remark @+1 {{matmul}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<2x19x18x16xi8>, tensor<3x3x16x32xi8>) -> tensor<2x17x16x32xi8>
  return %y : tensor<2x17x16x32xi8>
}

// CHECK-LABEL: @int32
// CHECK-NOT: f32
// CHECK: stablehlo.dot_general{{.*}} -> tensor<{{.*}}xi32>
// CHECK-NOT: f32
func.func @int32(%x: tensor<2x19x18x16xi32>, %k: tensor<3x3x16x32xi32>) -> tensor<2x17x16x32xi32> {
  // expected-remark @+1 {{matmul}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<2x19x18x16xi32>, tensor<3x3x16x32xi32>) -> tensor<2x17x16x32xi32>
  return %y : tensor<2x17x16x32xi32>
}

// CHECK-LABEL: @long_int8_sum
// CHECK-NOT: f32
// CHECK: stablehlo.dot_general{{.*}} -> tensor<{{.*}}xi32>
func.func @long_int8_sum(%x: tensor<2x19x18x300xi8>, %k: tensor<3x3x300x32xi8>) -> tensor<2x17x16x32xi32> {
  // expected-remark @+1 {{matmul}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<2x19x18x300xi8>, tensor<3x3x300x32xi8>) -> tensor<2x17x16x32xi32>
  return %y : tensor<2x17x16x32xi32>
}

// CHECK-LABEL: @float8_that_the_library_lacks
// CHECK: stablehlo.convolution{{.*}} (tensor<2x19x18x16xf32>, tensor<3x3x16x32xf32>)
func.func @float8_that_the_library_lacks(%x: tensor<2x19x18x16xf8E4M3FNUZ>, %k: tensor<3x3x16x32xf8E4M3FNUZ>) -> tensor<2x17x16x32xf32> {
  // expected-remark @+1 {{convolution}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<2x19x18x16xf8E4M3FNUZ>, tensor<3x3x16x32xf8E4M3FNUZ>) -> tensor<2x17x16x32xf32>
  return %y : tensor<2x17x16x32xf32>
}

// CHECK-LABEL: @half_reversed_window
// CHECK: stablehlo.reverse %arg1, dims = [0]
// CHECK: stablehlo.convolution{{.*}} reverse = [false, false]
func.func @half_reversed_window(%x: tensor<2x19x18x16xf32>, %k: tensor<3x3x16x32xf32>) -> tensor<2x17x16x32xf32> {
  // expected-remark @+1 {{reverse the kernel}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {reverse = [true, false]}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<2x19x18x16xf32>, tensor<3x3x16x32xf32>) -> tensor<2x17x16x32xf32>
  return %y : tensor<2x17x16x32xf32>
}

// CHECK-LABEL: @too_many_elements
// CHECK: stablehlo.while
// CHECK: stablehlo.convolution{{.*}} (tensor<{{[12]?[0-9]}}x1024x1024x64xbf16>
func.func @too_many_elements(%x: tensor<64x1024x1024x64xbf16>, %k: tensor<3x3x64x64xbf16>) -> tensor<64x1022x1022x64xbf16> {
  // expected-remark @+1 {{loop over the batch}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<64x1024x1024x64xbf16>, tensor<3x3x64x64xbf16>) -> tensor<64x1022x1022x64xbf16>
  return %y : tensor<64x1022x1022x64xbf16>
}

// CHECK-LABEL: @bfloat16_stays
// CHECK-NEXT: stablehlo.convolution
// CHECK-NEXT: return
func.func @bfloat16_stays(%x: tensor<2x19x18x16xbf16>, %k: tensor<3x3x16x32xbf16>) -> tensor<2x17x16x32xbf16> {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<2x19x18x16xbf16>, tensor<3x3x16x32xbf16>) -> tensor<2x17x16x32xbf16>
  return %y : tensor<2x17x16x32xbf16>
}

// CHECK-LABEL: @wholly_reversed_window_stays
// CHECK-NEXT: stablehlo.convolution
// CHECK-NEXT: return
func.func @wholly_reversed_window_stays(%x: tensor<2x19x18x16xf32>, %k: tensor<3x3x16x32xf32>) -> tensor<2x17x16x32xf32> {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {reverse = [true, true]}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<2x19x18x16xf32>, tensor<3x3x16x32xf32>) -> tensor<2x17x16x32xf32>
  return %y : tensor<2x17x16x32xf32>
}

// CHECK-LABEL: @complex
// CHECK: stablehlo.dot_general{{.*}}xcomplex<f32>>
func.func @complex(%x: tensor<2x19x18x16xcomplex<f32>>, %k: tensor<3x3x16x32xcomplex<f32>>) -> tensor<2x17x16x32xcomplex<f32>> {
  // expected-remark @+1 {{matmul}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<2x19x18x16xcomplex<f32>>, tensor<3x3x16x32xcomplex<f32>>) -> tensor<2x17x16x32xcomplex<f32>>
  return %y : tensor<2x17x16x32xcomplex<f32>>
}

// CHECK-LABEL: @reversed_window_of_one_dimension
// CHECK: stablehlo.reverse %arg1, dims = [0]
// CHECK-NOT: reverse = [true]
func.func @reversed_window_of_one_dimension(%x: tensor<2x19x16xf32>, %k: tensor<3x16x32xf32>) -> tensor<2x17x32xf32> {
  // expected-remark @+1 {{reverse the kernel}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {reverse = [true]}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<2x19x16xf32>, tensor<3x16x32xf32>) -> tensor<2x17x32xf32>
  return %y : tensor<2x17x32xf32>
}

// CHECK-LABEL: @float64_stays
// CHECK-NEXT: stablehlo.convolution
// CHECK-NEXT: return
func.func @float64_stays(%x: tensor<2x19x18x16xf64>, %k: tensor<3x3x16x32xf64>) -> tensor<2x17x16x32xf64> {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<2x19x18x16xf64>, tensor<3x3x16x32xf64>) -> tensor<2x17x16x32xf64>
  return %y : tensor<2x17x16x32xf64>
}

// CHECK-LABEL: @float8_stays
// CHECK-NEXT: stablehlo.convolution
// CHECK-NEXT: return
func.func @float8_stays(%x: tensor<2x19x18x16xf8E4M3FN>, %k: tensor<3x3x16x32xf8E4M3FN>) -> tensor<2x17x16x32xf32> {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<2x19x18x16xf8E4M3FN>, tensor<3x3x16x32xf8E4M3FN>) -> tensor<2x17x16x32xf32>
  return %y : tensor<2x17x16x32xf32>
}

// CHECK-LABEL: @int8_as_float32_stays
// CHECK-NEXT: stablehlo.convolution
func.func @int8_as_float32_stays(%x: tensor<2x19x18x16xi8>, %k: tensor<3x3x16x32xi8>) -> tensor<2x17x16x32xf32> {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<2x19x18x16xi8>, tensor<3x3x16x32xi8>) -> tensor<2x17x16x32xi32>
  %f = stablehlo.convert %y : (tensor<2x17x16x32xi32>) -> tensor<2x17x16x32xf32>
  return %f : tensor<2x17x16x32xf32>
}

// CHECK-LABEL: @int8_clamped_to_int8_stays
// CHECK: stablehlo.convolution
func.func @int8_clamped_to_int8_stays(%x: tensor<2x19x18x16xi8>, %k: tensor<3x3x16x32xi8>) -> tensor<2x17x16x32xi8> {
  %low = stablehlo.constant dense<-128> : tensor<i32>
  %high = stablehlo.constant dense<127> : tensor<i32>
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<2x19x18x16xi8>, tensor<3x3x16x32xi8>) -> tensor<2x17x16x32xi32>
  %c = stablehlo.clamp %low, %y, %high : (tensor<i32>, tensor<2x17x16x32xi32>, tensor<i32>) -> tensor<2x17x16x32xi32>
  %n = stablehlo.convert %c : (tensor<2x17x16x32xi32>) -> tensor<2x17x16x32xi8>
  return %n : tensor<2x17x16x32xi8>
}

// XLA fuses a clamp to the whole range of int8 only, and cannot compile this one.
// CHECK-LABEL: @int8_clamped_to_less
// CHECK: stablehlo.dot_general
func.func @int8_clamped_to_less(%x: tensor<2x19x18x16xi8>, %k: tensor<3x3x16x32xi8>) -> tensor<2x17x16x32xi8> {
  %low = stablehlo.constant dense<-127> : tensor<i32>
  %high = stablehlo.constant dense<127> : tensor<i32>
  // expected-remark @+1 {{matmul}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<2x19x18x16xi8>, tensor<3x3x16x32xi8>) -> tensor<2x17x16x32xi32>
  %c = stablehlo.clamp %low, %y, %high : (tensor<i32>, tensor<2x17x16x32xi32>, tensor<i32>) -> tensor<2x17x16x32xi32>
  %n = stablehlo.convert %c : (tensor<2x17x16x32xi32>) -> tensor<2x17x16x32xi8>
  return %n : tensor<2x17x16x32xi8>
}
