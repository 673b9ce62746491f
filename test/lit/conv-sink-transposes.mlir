// RUN: hlopass-opt %s --kernels --conv-sink-transposes --remarks --verify-diagnostics | FileCheck %s
// RUN: hlopass-opt %s --conv-sink-transposes | FileCheck %s --check-prefix=PORTABLE

// PORTABLE-NOT: [b, 0, f]

!x = tensor<2x48x600xf32>
!k = tensor<48x48x3xf32>

// Only the argument and the result are transposed. A fence on either side keeps the residual sum out of the transpose.
// CHECK-LABEL: @residual_block
// CHECK: stablehlo.transpose %arg0, dims = [0, 2, 1]
// CHECK: %[[Y:.+]] = stablehlo.convolution(%[[X:.+]], %arg1) dim_numbers = [b, 0, f]x[o, i, 0]->[b, 0, f]
// CHECK-NEXT: %[[B:.+]] = stablehlo.broadcast_in_dim %arg2, dims = [2] : (tensor<48xf32>) -> tensor<2x600x48xf32>
// CHECK-NEXT: %[[Z:.+]] = stablehlo.add %[[Y]], %[[B]]
// CHECK-NEXT: stablehlo.reduce(%[[Z]] {{.*}} dimensions = [0, 1]
// CHECK-NEXT: %[[A:.+]] = call @activation(%[[Z]])
// CHECK-NEXT: %[[W:.+]] = stablehlo.convolution(%[[A]], %arg1) dim_numbers = [b, 0, f]x[o, i, 0]->[b, 0, f]
// CHECK-NEXT: %[[R:.+]] = stablehlo.add %[[W]], %[[X]]
// CHECK-NEXT: call @hlopass.flatten.2x600x48xf32(%[[R]])
// CHECK: %[[T:.+]] = stablehlo.transpose
// CHECK-NEXT: call @hlopass.flatten.2x48x600xf32(%[[T]])
func.func @residual_block(%x: !x, %k: !k, %b: tensor<48xf32>) -> (!x, tensor<48xf32>) {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  // expected-remark @+1 {{run channels last (convolutions: 2, transposes at the borders: 2)}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, f, 0]x[o, i, 0]->[b, f, 0], window = {pad = [[1, 1]]} {batch_group_count = 1, feature_group_count = 1} : (!x, !k) -> !x
  %bias = stablehlo.broadcast_in_dim %b, dims = [1] : (tensor<48xf32>) -> !x
  %z = stablehlo.add %y, %bias : !x
  %s = stablehlo.reduce(%z init: %zero) applies stablehlo.add across dimensions = [0, 2] : (!x, tensor<f32>) -> tensor<48xf32>
  %a = call @activation(%z) : (!x) -> !x
  %w = stablehlo.convolution(%a, %k) dim_numbers = [b, f, 0]x[o, i, 0]->[b, f, 0], window = {pad = [[1, 1]]} {batch_group_count = 1, feature_group_count = 1} : (!x, !k) -> !x
  %r = stablehlo.add %w, %x : !x
  return %r, %s : !x, tensor<48xf32>
}

// CHECK: func.func private @activation(%arg0: tensor<2x600x48xf32>) -> tensor<2x600x48xf32>
func.func private @activation(%x: !x) -> !x {
  %y = stablehlo.tanh %x : !x
  return %y : !x
}

// The axis of 12 features by 600 positions is split, and the slices are transposed rather than their operands.
// CHECK-LABEL: @groups_and_slices
// CHECK: %[[S:.+]] = stablehlo.slice %arg0
// CHECK-NEXT: call @hlopass.flatten.2x48x600xf32(%[[S]])
// CHECK: stablehlo.reduce{{.*}} dimensions = [1, 3] : (tensor<2x600x4x12xf32>
// CHECK: stablehlo.slice %{{.+}} [0:2, 0:600:2, 0:48]
// CHECK: stablehlo.transpose {{.*}} -> tensor<2x48x300xf32>
func.func @groups_and_slices(%long: tensor<2x48x700xf32>, %k: !k) -> (tensor<2x48x300xf32>, tensor<2x4xf32>) {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %x = stablehlo.slice %long [0:2, 0:48, 100:700] : (tensor<2x48x700xf32>) -> !x
  // expected-remark @+1 {{run channels last}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, f, 0]x[o, i, 0]->[b, f, 0], window = {pad = [[1, 1]]} {batch_group_count = 1, feature_group_count = 1} : (!x, !k) -> !x
  %g = stablehlo.reshape %y : (!x) -> tensor<2x4x7200xf32>
  %s = stablehlo.reduce(%g init: %zero) applies stablehlo.add across dimensions = [2] : (tensor<2x4x7200xf32>, tensor<f32>) -> tensor<2x4xf32>
  %h = stablehlo.slice %y [0:2, 0:48, 0:600:2] : (!x) -> tensor<2x48x300xf32>
  return %h, %s : tensor<2x48x300xf32>, tensor<2x4xf32>
}

// The first layer reads its 3 channels as they are, and the program's own transpose goes.
// CHECK-LABEL: @no_borders
// CHECK-NEXT: dim_numbers = [b, f, 0]x[o, i, 0]->[b, 0, f]
// CHECK-NEXT: %[[Y:.+]] = stablehlo.convolution
// CHECK-NEXT: return %[[Y]]
func.func @no_borders(%x: tensor<2x3x600xf32>, %first: tensor<48x3x3xf32>, %k: !k) -> tensor<2x600x48xf32> {
  // expected-remark @+1 {{transposes at the borders: 0}}
  %y = stablehlo.convolution(%x, %first) dim_numbers = [b, f, 0]x[o, i, 0]->[b, f, 0], window = {pad = [[1, 1]]} {batch_group_count = 1, feature_group_count = 1} : (tensor<2x3x600xf32>, tensor<48x3x3xf32>) -> !x
  %z = stablehlo.convolution(%y, %k) dim_numbers = [b, f, 0]x[o, i, 0]->[b, f, 0], window = {pad = [[1, 1]]} {batch_group_count = 1, feature_group_count = 1} : (!x, !k) -> !x
  %t = stablehlo.transpose %z, dims = [0, 2, 1] : (!x) -> tensor<2x600x48xf32>
  return %t : tensor<2x600x48xf32>
}

// These three stay as they are written: a fence's function, one that others may call, and an op that is opted out.
// CHECK-LABEL: @fixed_types
// CHECK: call @hlopass.flatten.2x48x600xf32(%{{.+}}) : (tensor<2x48x600xf32>)
// CHECK: call @exported(%{{.+}}) : (tensor<2x48x600xf32>)
// CHECK: stablehlo.sine {{.*}} : tensor<2x48x600xf32>
func.func @fixed_types(%x: !x, %k: !k) -> (tensor<f32>, !x, !x) {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  // expected-remark @+1 {{run channels last}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, f, 0]x[o, i, 0]->[b, f, 0], window = {pad = [[1, 1]]} {batch_group_count = 1, feature_group_count = 1} : (!x, !k) -> !x
  %z = stablehlo.convolution(%y, %k) dim_numbers = [b, f, 0]x[o, i, 0]->[b, f, 0], window = {pad = [[1, 1]]} {batch_group_count = 1, feature_group_count = 1} : (!x, !k) -> !x
  %f = call @hlopass.flatten.2x48x600xf32(%z) : (!x) -> tensor<57600xf32>
  %s = stablehlo.reduce(%f init: %zero) applies stablehlo.add across dimensions = [0] : (tensor<57600xf32>, tensor<f32>) -> tensor<f32>
  %e = call @exported(%z) : (!x) -> !x
  %o = stablehlo.sine %z {mhlo.frontend_attributes = {hlopass_leave_alone = "true"}} : !x
  return %s, %e, %o : tensor<f32>, !x, !x
}

func.func private @hlopass.flatten.2x48x600xf32(%x: !x) -> tensor<57600xf32> {
  %y = stablehlo.reshape %x : (!x) -> tensor<57600xf32>
  return %y : tensor<57600xf32>
}

func.func @exported(%x: !x) -> !x {
  return %x : !x
}

// Transposing all examples once would be cheapest, but would need a second copy of them.
// CHECK-LABEL: @large_argument_is_not_copied
// CHECK-NOT: stablehlo.transpose
// CHECK: stablehlo.slice %arg0
func.func @large_argument_is_not_copied(%all: tensor<3x48x600xf32>, %k: !k) -> !x {
  %x = stablehlo.slice %all [0:2, 0:48, 0:600] : (tensor<3x48x600xf32>) -> !x
  %other = stablehlo.slice %all [1:3, 0:48, 0:600] : (tensor<3x48x600xf32>) -> !x
  // expected-remark @+1 {{run channels last}}
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, f, 0]x[o, i, 0]->[b, f, 0], window = {pad = [[1, 1]]} {batch_group_count = 1, feature_group_count = 1} : (!x, !k) -> !x
  %sum = stablehlo.add %y, %other : !x
  %z = stablehlo.convolution(%sum, %k) dim_numbers = [b, f, 0]x[o, i, 0]->[b, f, 0], window = {pad = [[1, 1]]} {batch_group_count = 1, feature_group_count = 1} : (!x, !k) -> !x
  return %z : !x
}

// CHECK-LABEL: @one_layer_stays
// CHECK-NOT: [b, 0, f]
func.func @one_layer_stays(%x: !x, %k: !k) -> !x {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, f, 0]x[o, i, 0]->[b, f, 0], window = {pad = [[1, 1]]} {batch_group_count = 1, feature_group_count = 1} : (!x, !k) -> !x
  %z = stablehlo.tanh %y : !x
  return %z : !x
}

!few = tensor<2x4x9000xf32>
!filters = tensor<48x1x3xf32>
!tiny = tensor<1x32x2xf32>

// CHECK-LABEL: @few_channels_stay
// CHECK-NOT: [b, 0, f]
func.func @few_channels_stay(%x: !few, %k: tensor<4x4x3xf32>) -> !few {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, f, 0]x[o, i, 0]->[b, f, 0], window = {pad = [[1, 1]]} {batch_group_count = 1, feature_group_count = 1} : (!few, tensor<4x4x3xf32>) -> !few
  %z = stablehlo.convolution(%y, %k) dim_numbers = [b, f, 0]x[o, i, 0]->[b, f, 0], window = {pad = [[1, 1]]} {batch_group_count = 1, feature_group_count = 1} : (!few, tensor<4x4x3xf32>) -> !few
  return %z : !few
}

// CHECK-LABEL: @depthwise_filters_stay
// CHECK-NOT: [b, 0, f]
func.func @depthwise_filters_stay(%x: !x, %k: !filters) -> !x {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, f, 0]x[o, i, 0]->[b, f, 0], window = {pad = [[1, 1]]} {batch_group_count = 1, feature_group_count = 48} : (!x, !filters) -> !x
  %z = stablehlo.convolution(%y, %k) dim_numbers = [b, f, 0]x[o, i, 0]->[b, f, 0], window = {pad = [[1, 1]]} {batch_group_count = 1, feature_group_count = 48} : (!x, !filters) -> !x
  return %z : !x
}

// CHECK-LABEL: @layers_too_small_for_kernels_stay
// CHECK-NOT: [b, 0, f]
// CHECK: return
func.func @layers_too_small_for_kernels_stay(%x: !tiny, %k: tensor<32x32x1xf32>) -> !tiny {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, f, 0]x[o, i, 0]->[b, f, 0], window = {pad = [[0, 0]]} {batch_group_count = 1, feature_group_count = 1} : (!tiny, tensor<32x32x1xf32>) -> !tiny
  %z = stablehlo.convolution(%y, %k) dim_numbers = [b, f, 0]x[o, i, 0]->[b, f, 0], window = {pad = [[0, 0]]} {batch_group_count = 1, feature_group_count = 1} : (!tiny, tensor<32x32x1xf32>) -> !tiny
  return %z : !tiny
}
