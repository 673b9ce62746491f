// RUN: hlopass-opt %s --kernels --vector-bits=256 --fast-math --conv-select-form='form="at 6x6 points"' | FileCheck %s
// RUN: hlopass-opt %s --kernels --vector-bits=256 --conv-select-form --remarks 2>&1 | FileCheck %s --check-prefix=EXACT

// EXACT-NOT: Winograd

// Each of the 2 x 5 x 7 tiles, and the kernel, has 36 points.
// CHECK-LABEL: @dense
// CHECK: stablehlo.custom_call @hlopass.kernel(%arg0) {{.*}} -> tensor<40320xf32>
// CHECK: stablehlo.custom_call @hlopass.kernel(%arg1) {{.*}} -> tensor<18432xf32>
// CHECK: stablehlo.custom_call @hlopass.kernel(%{{.+}}, %{{.+}})
// CHECK: %[[Y:.+]] = stablehlo.custom_call @hlopass.kernel({{.*}} -> tensor<2x20x28x32xf32>
// CHECK-NEXT: return %[[Y]]
func.func @dense(%x: tensor<2x22x30x16xf32>, %k: tensor<3x3x16x32xf32>) -> tensor<2x20x28x32xf32> {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {} {batch_group_count = 1, feature_group_count = 1} : (tensor<2x22x30x16xf32>, tensor<3x3x16x32xf32>) -> tensor<2x20x28x32xf32>
  return %y : tensor<2x20x28x32xf32>
}

// CHECK-LABEL: @strided_stays
// CHECK-NEXT: stablehlo.convolution
func.func @strided_stays(%x: tensor<2x22x30x16xf32>, %k: tensor<3x3x16x32xf32>) -> tensor<2x10x14x32xf32> {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {stride = [2, 2]} {batch_group_count = 1, feature_group_count = 1} : (tensor<2x22x30x16xf32>, tensor<3x3x16x32xf32>) -> tensor<2x10x14x32xf32>
  return %y : tensor<2x10x14x32xf32>
}
