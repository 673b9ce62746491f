// RUN: hlopass-opt %s --conv-remove-trivial-dims --remarks --verify-diagnostics | FileCheck %s

// CHECK-LABEL: @size_one
// CHECK-NEXT: %[[X:.+]] = stablehlo.reshape %arg0 : {{.*}} -> tensor<2x9x7x4xf32>
// CHECK-NEXT: %[[K:.+]] = stablehlo.reshape %arg1 : {{.*}} -> tensor<3x2x4x5xf32>
// CHECK-NEXT: %[[Y:.+]] = stablehlo.convolution(%[[X]], %[[K]]) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]
// CHECK-NEXT: stablehlo.reshape %[[Y]] : {{.*}} -> tensor<2x7x1x6x5xf32>
func.func @size_one(%x: tensor<2x9x1x7x4xf32>, %k: tensor<3x1x2x4x5xf32>) -> tensor<2x7x1x6x5xf32> {
  // expected-remark @+1 {{dimension 1 is dropped}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, 2, f]x[0, 1, 2, i, o]->[b, 0, 1, 2, f], window = {}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<2x9x1x7x4xf32>, tensor<3x1x2x4x5xf32>) -> tensor<2x7x1x6x5xf32>
  return %y : tensor<2x7x1x6x5xf32>
}

// CHECK-LABEL: @any_layout
// CHECK-NOT: stablehlo.transpose
// CHECK: stablehlo.convolution{{.*}} [f, 0, b]x[o, 0, i]->[0, f, b], window = {stride = [2]
// CHECK-NOT: stablehlo.transpose
func.func @any_layout(%x: tensor<1x4x9x2x1xf32>, %k: tensor<5x1x3x1x4xf32>) -> tensor<4x1x5x2x1xf32> {
  // expected-remark @+1 {{dimension 2 is dropped; dimension 0 is dropped}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [2, f, 1, b, 0]x[o, 0, 1, 2, i]->[1, 0, f, b, 2], window = {stride = [1, 2, 1]}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<1x4x9x2x1xf32>, tensor<5x1x3x1x4xf32>) -> tensor<4x1x5x2x1xf32>
  return %y : tensor<4x1x5x2x1xf32>
}

// CHECK-LABEL: @size_one_padded
// CHECK: stablehlo.slice %arg1 [3:4, 0:3, 0:4, 0:6]
// CHECK: stablehlo.convolution{{.*}} -> tensor<2x7x6xf32>
func.func @size_one_padded(%x: tensor<2x1x9x4xf32>, %k: tensor<5x3x4x6xf32>) -> tensor<2x1x7x6xf32> {
  // expected-remark @+1 {{dimension 0 is dropped}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {pad = [[3, 1], [0, 0]]}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<2x1x9x4xf32>, tensor<5x3x4x6xf32>) -> tensor<2x1x7x6xf32>
  return %y : tensor<2x1x7x6xf32>
}

// CHECK-LABEL: @size_one_with_several_outputs
// CHECK: stablehlo.reverse %arg1, dims = [0]
// CHECK: stablehlo.convolution{{.*}} (tensor<2x9x4xf32>, tensor<3x4x30xf32>) -> tensor<2x7x30xf32>
func.func @size_one_with_several_outputs(%x: tensor<2x1x9x4xf32>, %k: tensor<5x3x4x6xf32>) -> tensor<2x5x7x6xf32> {
  // expected-remark @+1 {{dimension 0 joins the output features}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {pad = [[4, 4], [0, 0]]}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<2x1x9x4xf32>, tensor<5x3x4x6xf32>) -> tensor<2x5x7x6xf32>
  return %y : tensor<2x5x7x6xf32>
}

// CHECK-LABEL: @window_one
// CHECK: stablehlo.slice %arg0 [0:2, 0:11:2, 0:9, 0:4]
// CHECK: stablehlo.convolution{{.*}} (tensor<12x9x4xf32>, tensor<3x4x5xf32>) -> tensor<12x7x5xf32>
func.func @window_one(%x: tensor<2x11x9x4xf32>, %k: tensor<1x3x4x5xf32>) -> tensor<2x6x7x5xf32> {
  // expected-remark @+1 {{dimension 0 joins the batch}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {stride = [2, 1]}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<2x11x9x4xf32>, tensor<1x3x4x5xf32>) -> tensor<2x6x7x5xf32>
  return %y : tensor<2x6x7x5xf32>
}

// CHECK-LABEL: @output_one
// CHECK-NOT: stablehlo.transpose
// CHECK: stablehlo.convolution{{.*}} (tensor<2x9x24xf32>, tensor<3x24x5xf32>) -> tensor<2x7x5xf32>
func.func @output_one(%x: tensor<2x9x6x4xf32>, %k: tensor<3x6x4x5xf32>) -> tensor<2x7x1x5xf32> {
  // expected-remark @+1 {{dimension 1 joins the input features}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<2x9x6x4xf32>, tensor<3x6x4x5xf32>) -> tensor<2x7x1x5xf32>
  return %y : tensor<2x7x1x5xf32>
}

// CHECK-LABEL: @parallel
// CHECK: stablehlo.convolution{{.*}} feature_group_count = 6 {{.*}} (tensor<2x9x24xf32>, tensor<3x4x30xf32>)
func.func @parallel(%x: tensor<2x6x9x4xf32>, %k: tensor<6x3x4x5xf32>) -> tensor<2x6x7x5xf32> {
  // expected-remark @+1 {{dimension 0 joins the groups}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {stride = [5, 1], lhs_dilate = [6, 1]}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<2x6x9x4xf32>, tensor<6x3x4x5xf32>) -> tensor<2x6x7x5xf32>
  return %y : tensor<2x6x7x5xf32>
}

// CHECK-LABEL: @only_padding_is_read
// CHECK: stablehlo.constant dense<0.0
// CHECK-NOT: stablehlo.convolution
func.func @only_padding_is_read(%x: tensor<2x1x9x4xf32>, %k: tensor<1x3x4x5xf32>) -> tensor<2x1x7x5xf32> {
  // expected-remark @+1 {{zeros, as no input is read}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {stride = [2, 1], pad = [[1, 0], [0, 0]]}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<2x1x9x4xf32>, tensor<1x3x4x5xf32>) -> tensor<2x1x7x5xf32>
  return %y : tensor<2x1x7x5xf32>
}

// With a stride of 4 in place of 5, outputs share taps.
// CHECK-LABEL: @nearly_parallel_stays
// CHECK-NEXT: stablehlo.convolution
// CHECK-NEXT: return
func.func @nearly_parallel_stays(%x: tensor<2x6x4xf32>, %k: tensor<6x4x5xf32>) -> tensor<2x6x5xf32> {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {stride = [4], pad = [[0, -5]], lhs_dilate = [6]}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<2x6x4xf32>, tensor<6x4x5xf32>) -> tensor<2x6x5xf32>
  return %y : tensor<2x6x5xf32>
}

// CHECK-LABEL: @working_dimensions_stay
// CHECK-NEXT: stablehlo.convolution
// CHECK-NEXT: return
func.func @working_dimensions_stay(%x: tensor<1x3x2x1xf32>, %k: tensor<2x2x1x1xf32>) -> tensor<1x2x2x1xf32> {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {pad = [[0, 0], [1, 0]]}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<1x3x2x1xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x2x1xf32>
  return %y : tensor<1x2x2x1xf32>
}

// CHECK-LABEL: @dynamic_shape_stays
// CHECK-NEXT: stablehlo.convolution
// CHECK-NEXT: return
func.func @dynamic_shape_stays(%x: tensor<?x1x9x4xf32>, %k: tensor<1x3x4x5xf32>) -> tensor<?x1x7x5xf32> {
  // expected-remark @+1 {{has a dynamic shape}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<?x1x9x4xf32>, tensor<1x3x4x5xf32>) -> tensor<?x1x7x5xf32>
  return %y : tensor<?x1x7x5xf32>
}

// CHECK-LABEL: @unknown_attribute_stays
// CHECK-NEXT: stablehlo.convolution
// CHECK-NEXT: return
func.func @unknown_attribute_stays(%x: tensor<2x1x9x4xf32>, %k: tensor<1x3x4x5xf32>) -> tensor<2x1x7x5xf32> {
  // expected-remark @+1 {{its attribute my.note is unknown}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
    {batch_group_count = 1, feature_group_count = 1, my.note = 1} : (tensor<2x1x9x4xf32>, tensor<1x3x4x5xf32>) -> tensor<2x1x7x5xf32>
  return %y : tensor<2x1x7x5xf32>
}
