// RUN: hlopass-opt %s --platform=cuda --conv-reduce-rank --remarks --verify-diagnostics | FileCheck %s
// RUN: hlopass-opt %s --platform=tpu --conv-reduce-rank | FileCheck %s --check-prefix=TPU
// RUN: hlopass-opt %s --platform=cuda --fast-math --conv-reduce-rank | FileCheck %s --check-prefix=FAST

// FAST-LABEL: @four_dimensions
// FAST: hlopass.planned, precision_config = [#stablehlo<precision HIGH>, #stablehlo<precision HIGH>]

// TPU-LABEL: @four_dimensions
// TPU-NEXT: stablehlo.convolution{{.*}} [b, 0, 1, 2, 3, f]

// CHECK-LABEL: @four_dimensions
// CHECK: stablehlo.gather
// CHECK: stablehlo.convolution{{.*}} [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]
// Stock's loop nest multiplies in full float32, whatever precision the op asks for.
// CHECK-SAME: hlopass.planned, precision_config = [#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]
// CHECK-NOT: [b, 0, 1, 2, 3, f]
func.func @four_dimensions(%x: tensor<8x19x18x17x16x16xf32>, %k: tensor<5x5x5x5x16x16xf32>) -> tensor<8x15x14x13x12x16xf32> {
  // expected-remark @+1 {{2-D convolution}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, 2, 3, f]x[0, 1, 2, 3, i, o]->[b, 0, 1, 2, 3, f], window = {}
    {batch_group_count = 1, feature_group_count = 1, precision_config = [#stablehlo<precision HIGH>, #stablehlo<precision HIGH>]} : (tensor<8x19x18x17x16x16xf32>, tensor<5x5x5x5x16x16xf32>) -> tensor<8x15x14x13x12x16xf32>
  return %y : tensor<8x15x14x13x12x16xf32>
}

// CHECK-LABEL: @every_attribute
// CHECK-NOT: 2, 3, {{.*}}f]
func.func @every_attribute(%x: tensor<4x9x8x7x6x5x3xf32>, %k: tensor<3x2x4x2x3x3x10xf32>) -> tensor<2x4x14x1x7x3x10xf32> {
  // expected-remark @+1 {{reverse the kernel; }}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, 2, 3, 4, f]x[0, 1, 2, 3, 4, i, o]->[b, 0, 1, 2, 3, 4, f], window = {stride = [2, 1, 1, 1, 1], pad = [[1, 0], [0, 0], [0, 0], [-1, 3], [0, 0]], lhs_dilate = [1, 2, 1, 1, 1], rhs_dilate = [1, 1, 2, 1, 1], reverse = [true, false, false, false, true]}
    {batch_group_count = 2, feature_group_count = 1} : (tensor<4x9x8x7x6x5x3xf32>, tensor<3x2x4x2x3x3x10xf32>) -> tensor<2x4x14x1x7x3x10xf32>
  return %y : tensor<2x4x14x1x7x3x10xf32>
}

// CHECK-LABEL: @empty
// CHECK-NOT: stablehlo.convolution
func.func @empty(%x: tensor<0x9x8x7x6x16xf32>, %k: tensor<3x3x3x3x16x32xf32>) -> tensor<0x7x6x5x4x32xf32> {
  // expected-remark @+1 {{zeros}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, 2, 3, f]x[0, 1, 2, 3, i, o]->[b, 0, 1, 2, 3, f], window = {}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<0x9x8x7x6x16xf32>, tensor<3x3x3x3x16x32xf32>) -> tensor<0x7x6x5x4x32xf32>
  return %y : tensor<0x7x6x5x4x32xf32>
}

// CHECK-LABEL: @three_dimensions_stay
// CHECK-NEXT: stablehlo.convolution
// CHECK-NEXT: return
func.func @three_dimensions_stay(%x: tensor<2x9x8x7x16xf32>, %k: tensor<3x3x3x16x32xf32>) -> tensor<2x7x6x5x32xf32> {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, 2, f]x[0, 1, 2, i, o]->[b, 0, 1, 2, f], window = {}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<2x9x8x7x16xf32>, tensor<3x3x3x16x32xf32>) -> tensor<2x7x6x5x32xf32>
  return %y : tensor<2x7x6x5x32xf32>
}

// CHECK-LABEL: @dynamic_shape_stays
// CHECK-NEXT: stablehlo.convolution
// CHECK-NEXT: return
func.func @dynamic_shape_stays(%x: tensor<?x9x8x7x6x16xf32>, %k: tensor<3x3x3x3x16x32xf32>) -> tensor<?x7x6x5x4x32xf32> {
  // expected-remark @+1 {{has a dynamic shape}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, 2, 3, f]x[0, 1, 2, 3, i, o]->[b, 0, 1, 2, 3, f], window = {}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<?x9x8x7x6x16xf32>, tensor<3x3x3x3x16x32xf32>) -> tensor<?x7x6x5x4x32xf32>
  return %y : tensor<?x7x6x5x4x32xf32>
}

// CHECK-LABEL: @opted_out_stays
// CHECK-NEXT: stablehlo.convolution
// CHECK-NEXT: return
func.func @opted_out_stays(%x: tensor<2x9x8x7x6x16xf32>, %k: tensor<3x3x3x3x16x32xf32>) -> tensor<2x7x6x5x4x32xf32> {
  // expected-remark @+1 {{hlopass.leave_alone()}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, 2, 3, f]x[0, 1, 2, 3, i, o]->[b, 0, 1, 2, 3, f], window = {}
    {batch_group_count = 1, feature_group_count = 1, mhlo.frontend_attributes = {hlopass_leave_alone = "true"}} : (tensor<2x9x8x7x6x16xf32>, tensor<3x3x3x3x16x32xf32>) -> tensor<2x7x6x5x4x32xf32>
  return %y : tensor<2x7x6x5x4x32xf32>
}
