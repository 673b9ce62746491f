// RUN: hlopass-opt %s --kernels --vector-bits=256 --conv-select-form=form=generated --kernel-prepare-calls | FileCheck %s
// RUN: hlopass-opt %s --kernels --vector-bits=256 --conv-select-form=form=generated --kernel-prepare-calls --kernel-prepare-calls | FileCheck %s
// RUN: hlopass-opt %s --kernels --no-huge-pages --conv-select-form=form=generated --kernel-prepare-calls | FileCheck %s --check-prefix=SMALL-PAGES
// RUN: hlopass-opt %s --kernel-prepare-calls | FileCheck %s --check-prefix=PORTABLE

// One kernel gets an untaken branch that states the flops of all, and a call with a large buffer asks for huge
// pages. A second run changes nothing, and a module without kernels is left alone.

// SMALL-PAGES-NOT: pages =
// PORTABLE-NOT: stablehlo.if

!k = tensor<3x5x16x32xf32>

// The two layers have 2 x 40 x 34 and 2 x 3 outputs of 32 features, with 240 multiply-adds each.
// CHECK-LABEL: @main
// CHECK: %[[NEVER:.+]] = "stablehlo.if"
// CHECK: window_dimensions = array<i64: 41871361>
// CHECK: stablehlo.custom_call @hlopass.kernel(%arg0, %arg2, %[[NEVER]]) {{.*}} pages = "huge"
// CHECK-NOT: stablehlo.if
// CHECK: stablehlo.custom_call @hlopass.kernel(%arg1, %arg2)
// CHECK-NOT: pages =
func.func @main(%large: tensor<2x42x38x16xf32>, %small: tensor<1x4x7x16xf32>, %k: !k) -> (tensor<2x40x34x32xf32>, tensor<1x2x3x32xf32>) {
  %y = stablehlo.convolution(%large, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {} {batch_group_count = 1, feature_group_count = 1} : (tensor<2x42x38x16xf32>, !k) -> tensor<2x40x34x32xf32>
  %z = stablehlo.convolution(%small, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {} {batch_group_count = 1, feature_group_count = 1} : (tensor<1x4x7x16xf32>, !k) -> tensor<1x2x3x32xf32>
  return %y, %z : tensor<2x40x34x32xf32>, tensor<1x2x3x32xf32>
}
