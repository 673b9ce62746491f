// RUN: native-opt %s conv-move-features | FileCheck %s
// RUN: hlopass-opt %s --conv-move-features | FileCheck %s --check-prefix=PORTABLE

// PORTABLE-NOT: [b, 0, 1, f]

!x = tensor<2x3x22x32xf32>
!k = tensor<16x3x3x3xf32>
!h = tensor<2x16x20x30xf32>
!l = tensor<5x16x3x3xf32>

// CHECK-LABEL: @bias_and_slice_follow
// CHECK: stablehlo.convolution{{.*}}[b, f, 0, 1]x[o, i, 0, 1]->[b, 0, 1, f]{{.*}} -> tensor<2x20x30x16xf32>
// CHECK-NEXT: stablehlo.broadcast_in_dim %arg2, dims = [3]
// CHECK-NEXT: stablehlo.add
// CHECK-NEXT: stablehlo.slice %{{.+}} [0:2, 1:20, 0:30:2, 0:16]
// CHECK-NEXT: stablehlo.convolution{{.*}}[b, 0, 1, f]x[o, i, 0, 1]->[b, f, 0, 1]{{.*}} -> tensor<2x5x17x13xf32>
func.func @bias_and_slice_follow(%x: !x, %k: !k, %b: tensor<16xf32>, %l: !l) -> tensor<2x5x17x13xf32> {
  %h = stablehlo.convolution(%x, %k) dim_numbers = [b, f, 0, 1]x[o, i, 0, 1]->[b, f, 0, 1], window = {} {batch_group_count = 1, feature_group_count = 1} : (!x, !k) -> !h
  %bias = stablehlo.broadcast_in_dim %b, dims = [1] : (tensor<16xf32>) -> !h
  %z = stablehlo.add %h, %bias : !h
  %s = stablehlo.slice %z [0:2, 0:16, 1:20, 0:30:2] : (!h) -> tensor<2x16x19x15xf32>
  %y = stablehlo.convolution(%s, %l) dim_numbers = [b, f, 0, 1]x[o, i, 0, 1]->[b, f, 0, 1], window = {} {batch_group_count = 1, feature_group_count = 1} : (tensor<2x16x19x15xf32>, !l) -> tensor<2x5x17x13xf32>
  return %y : tensor<2x5x17x13xf32>
}

// CHECK-LABEL: @small_result_is_transposed_back
// CHECK: stablehlo.convolution{{.*}}->[b, 0, 1, f]
// CHECK-NEXT: stablehlo.slice
// CHECK-NEXT: %[[T:.+]] = stablehlo.transpose %{{.+}}, dims = [0, 3, 1, 2]
// CHECK-NEXT: return %[[T]]
func.func @small_result_is_transposed_back(%x: !x, %k: !k) -> tensor<2x16x3x4xf32> {
  %h = stablehlo.convolution(%x, %k) dim_numbers = [b, f, 0, 1]x[o, i, 0, 1]->[b, f, 0, 1], window = {} {batch_group_count = 1, feature_group_count = 1} : (!x, !k) -> !h
  %s = stablehlo.slice %h [0:2, 0:16, 0:3, 0:4] : (!h) -> tensor<2x16x3x4xf32>
  return %s : tensor<2x16x3x4xf32>
}

// CHECK-LABEL: @returned_tensor_stays
// CHECK-NOT: [b, 0, 1, f]
// CHECK: return
func.func @returned_tensor_stays(%x: !x, %k: !k, %l: !l) -> (!h, tensor<2x5x18x28xf32>) {
  %h = stablehlo.convolution(%x, %k) dim_numbers = [b, f, 0, 1]x[o, i, 0, 1]->[b, f, 0, 1], window = {} {batch_group_count = 1, feature_group_count = 1} : (!x, !k) -> !h
  %y = stablehlo.convolution(%h, %l) dim_numbers = [b, f, 0, 1]x[o, i, 0, 1]->[b, f, 0, 1], window = {} {batch_group_count = 1, feature_group_count = 1} : (!h, !l) -> tensor<2x5x18x28xf32>
  return %h, %y : !h, tensor<2x5x18x28xf32>
}
