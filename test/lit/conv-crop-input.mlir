// RUN: hlopass-opt %s --conv-crop-input --remarks --verify-diagnostics | FileCheck %s
// RUN: hlopass-opt %s --platform=cuda --conv-crop-input | FileCheck %s --check-prefix=GPU

// GPU-NOT: stablehlo.pad

// Only the dimension with both signs changes.
// CHECK-LABEL: @cropped_and_padded
// CHECK: %[[X:.+]] = stablehlo.pad %arg0, %{{.+}}, low = [0, 0, -2, 0], high = [0, 0, 1, 0]
// CHECK: stablehlo.convolution(%[[X]], %arg1) {{.*}}pad = {{\[}}[1, 1], [0, 0]]
func.func @cropped_and_padded(%x: tensor<2x7x12x8xf32>, %k: tensor<3x2x8x5xf32>) -> tensor<2x7x10x5xf32> {
  // expected-remark @+1 {{would read past its end}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {pad = [[1, 1], [-2, 1]]} {batch_group_count = 1, feature_group_count = 1} : (tensor<2x7x12x8xf32>, tensor<3x2x8x5xf32>) -> tensor<2x7x10x5xf32>
  return %y : tensor<2x7x10x5xf32>
}

// CHECK-LABEL: @other_paddings_and_dilated_inputs_stay
// CHECK-NOT: stablehlo.pad
func.func @other_paddings_and_dilated_inputs_stay(%x: tensor<2x7x12x8xf32>, %k: tensor<3x2x8x5xf32>) -> tensor<2x4x21x5xf32> {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {pad = [[1, -2], [-2, 1]], lhs_dilate = [1, 2]} {batch_group_count = 1, feature_group_count = 1} : (tensor<2x7x12x8xf32>, tensor<3x2x8x5xf32>) -> tensor<2x4x21x5xf32>
  return %y : tensor<2x4x21x5xf32>
}
