// RUN: hlopass-opt %s --split-input-file --kernels --vector-bits=256 --conv-select-form --dot-generate-kernel | FileCheck %s
// RUN: hlopass-opt %s --split-input-file --dot-generate-kernel | FileCheck %s --check-prefix=PORTABLE

// PORTABLE-NOT: custom_call

// CHECK-LABEL: @narrow_layer
// CHECK-NOT: dot_general
// CHECK: stablehlo.custom_call @hlopass.kernel
// CHECK: return {{.*}} tensor<8x4000x96xf32>
func.func @narrow_layer(%x: tensor<8x4000x24xf32>, %w: tensor<24x96xf32>) -> tensor<8x4000x96xf32> {
  %y = stablehlo.dot_general %x, %w, contracting_dims = [2] x [0] : (tensor<8x4000x24xf32>, tensor<24x96xf32>) -> tensor<8x4000x96xf32>
  return %y : tensor<8x4000x96xf32>
}

// -----

// CHECK-LABEL: @gradient_of_its_weights
// CHECK-NOT: dot_general
// CHECK: stablehlo.custom_call @hlopass.kernel
// CHECK: return {{.*}} tensor<24x96xf32>
func.func @gradient_of_its_weights(%x: tensor<8x4000x24xf32>, %d: tensor<8x4000x96xf32>) -> tensor<24x96xf32> {
  %y = stablehlo.dot_general %x, %d, contracting_dims = [0, 1] x [0, 1] : (tensor<8x4000x24xf32>, tensor<8x4000x96xf32>) -> tensor<24x96xf32>
  return %y : tensor<24x96xf32>
}

// -----

// CHECK-LABEL: @wide_layer_stays
// CHECK-NEXT: stablehlo.dot_general
func.func @wide_layer_stays(%x: tensor<8000x256xf32>, %w: tensor<256x384xf32>) -> tensor<8000x384xf32> {
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<8000x256xf32>, tensor<256x384xf32>) -> tensor<8000x384xf32>
  return %y : tensor<8000x384xf32>
}

// -----

// CHECK-LABEL: @batch_stays
// CHECK-NEXT: stablehlo.dot_general
func.func @batch_stays(%x: tensor<2x4000x24xf32>, %w: tensor<2x24x96xf32>) -> tensor<2x4000x96xf32> {
  %y = stablehlo.dot_general %x, %w, batching_dims = [0] x [0], contracting_dims = [2] x [1] : (tensor<2x4000x24xf32>, tensor<2x24x96xf32>) -> tensor<2x4000x96xf32>
  return %y : tensor<2x4000x96xf32>
}

// -----

// XLA's library adds up the rows as it computes them.
// CHECK-LABEL: @product_before_a_sum_stays
// CHECK-NEXT: stablehlo.dot_general
func.func @product_before_a_sum_stays(%x: tensor<32000x24xf32>, %w: tensor<24x96xf32>, %zero: tensor<f32>) -> tensor<32000xf32> {
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<32000x24xf32>, tensor<24x96xf32>) -> tensor<32000x96xf32>
  %s = stablehlo.reduce(%y init: %zero) applies stablehlo.add across dimensions = [1] : (tensor<32000x96xf32>, tensor<f32>) -> tensor<32000xf32>
  return %s : tensor<32000xf32>
}

// -----

// CHECK-LABEL: @wide_gradient_beside_a_convolution
// CHECK: %[[Y:.+]] = stablehlo.custom_call @hlopass.kernel(%arg0, %arg1)
// CHECK-NOT: stablehlo.transpose
// CHECK: stablehlo.custom_call @hlopass.kernel{{.*}}DenseGradient
// CHECK-NOT: stablehlo.transpose
// CHECK: return {{.*}} tensor<256x384xbf16>
func.func @wide_gradient_beside_a_convolution(%x: tensor<2x502x128xbf16>, %k: tensor<3x128x256xbf16>, %d: tensor<2x500x384xbf16>) -> tensor<256x384xbf16> {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {} {batch_group_count = 1, feature_group_count = 1} : (tensor<2x502x128xbf16>, tensor<3x128x256xbf16>) -> tensor<2x500x256xbf16>
  %g = stablehlo.dot_general %d, %y, contracting_dims = [0, 1] x [0, 1] : (tensor<2x500x384xbf16>, tensor<2x500x256xbf16>) -> tensor<384x256xbf16>
  %t = stablehlo.transpose %g, dims = [1, 0] : (tensor<384x256xbf16>) -> tensor<256x384xbf16>
  return %t : tensor<256x384xbf16>
}
