// RUN: hlopass-opt %s --kernels --vector-bits=256 --conv-select-form='form="along the output features"' --conv-fuse-padding --remarks 2>&1 | FileCheck %s

// CHECK-COUNT-2: conv-fuse-padding: generated kernel that moves each element once
// CHECK-NOT: conv-fuse-padding

!k = tensor<3x5x16x16xf32>
!y = tensor<2x40x34x16xf32>

// CHECK-LABEL: @periodic
// CHECK-NEXT: %[[P:.+]] = stablehlo.custom_call @hlopass.kernel(%arg0) {{.*}} -> tensor<2x42x38x16xf32>
// CHECK-NEXT: stablehlo.custom_call @hlopass.kernel(%[[P]], %arg1)
func.func @periodic(%x: !y, %k: !k) -> !y {
  %top = stablehlo.slice %x [0:2, 0:2, 0:34, 0:16] : (tensor<2x40x34x16xf32>) -> tensor<2x2x34x16xf32>
  %tall = stablehlo.concatenate %x, %top, dim = 1 : (tensor<2x40x34x16xf32>, tensor<2x2x34x16xf32>) -> tensor<2x42x34x16xf32>
  %left = stablehlo.slice %tall [0:2, 0:42, 0:4, 0:16] : (tensor<2x42x34x16xf32>) -> tensor<2x42x4x16xf32>
  %p = stablehlo.concatenate %tall, %left, dim = 2 : (tensor<2x42x34x16xf32>, tensor<2x42x4x16xf32>) -> tensor<2x42x38x16xf32>
  %y = stablehlo.convolution(%p, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {} {batch_group_count = 1, feature_group_count = 1} : (tensor<2x42x38x16xf32>, !k) -> !y
  return %y : !y
}

// The gradient of a periodic pad adds the last two rows to the first two.
// CHECK-LABEL: @gradient
// CHECK-NEXT: %[[Y:.+]] = stablehlo.custom_call @hlopass.kernel(%arg0, %arg1)
// CHECK-NEXT: %[[G:.+]] = stablehlo.custom_call @hlopass.kernel(%[[Y]]) {{.*}} -> tensor<2x38x34x16xf32>
// CHECK-NEXT: return %[[G]]
func.func @gradient(%p: tensor<2x42x38x16xf32>, %k: !k) -> tensor<2x38x34x16xf32> {
  %y = stablehlo.convolution(%p, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {} {batch_group_count = 1, feature_group_count = 1} : (tensor<2x42x38x16xf32>, !k) -> !y
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %most = stablehlo.slice %y [0:2, 0:38, 0:34, 0:16] : (tensor<2x40x34x16xf32>) -> tensor<2x38x34x16xf32>
  %rest = stablehlo.slice %y [0:2, 38:40, 0:34, 0:16] : (tensor<2x40x34x16xf32>) -> tensor<2x2x34x16xf32>
  %back = stablehlo.pad %rest, %zero, low = [0, 0, 0, 0], high = [0, 36, 0, 0], interior = [0, 0, 0, 0] : (tensor<2x2x34x16xf32>, tensor<f32>) -> tensor<2x38x34x16xf32>
  %g = stablehlo.add %most, %back : tensor<2x38x34x16xf32>
  return %g : tensor<2x38x34x16xf32>
}

// XLA pads one axis in one pass, as a kernel would.
// CHECK-LABEL: @one_axis_stays
// CHECK: stablehlo.concatenate
func.func @one_axis_stays(%x: tensor<2x40x38x16xf32>, %k: !k) -> !y {
  %top = stablehlo.slice %x [0:2, 0:2, 0:38, 0:16] : (tensor<2x40x38x16xf32>) -> tensor<2x2x38x16xf32>
  %p = stablehlo.concatenate %x, %top, dim = 1 : (tensor<2x40x38x16xf32>, tensor<2x2x38x16xf32>) -> tensor<2x42x38x16xf32>
  %y = stablehlo.convolution(%p, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {} {batch_group_count = 1, feature_group_count = 1} : (tensor<2x42x38x16xf32>, !k) -> !y
  return %y : !y
}

// The second concatenation takes its columns from a second source.
// CHECK-LABEL: @another_tensor_stays
// CHECK-COUNT-2: stablehlo.concatenate
func.func @another_tensor_stays(%x: !y, %left: tensor<2x42x4x16xf32>, %k: !k) -> !y {
  %top = stablehlo.slice %x [0:2, 0:2, 0:34, 0:16] : (tensor<2x40x34x16xf32>) -> tensor<2x2x34x16xf32>
  %tall = stablehlo.concatenate %x, %top, dim = 1 : (tensor<2x40x34x16xf32>, tensor<2x2x34x16xf32>) -> tensor<2x42x34x16xf32>
  %p = stablehlo.concatenate %tall, %left, dim = 2 : (tensor<2x42x34x16xf32>, tensor<2x42x4x16xf32>) -> tensor<2x42x38x16xf32>
  %y = stablehlo.convolution(%p, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {} {batch_group_count = 1, feature_group_count = 1} : (tensor<2x42x38x16xf32>, !k) -> !y
  return %y : !y
}
