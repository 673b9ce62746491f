// RUN: hlopass-opt %s --kernels --vector-bits=256 --resize-select-form | FileCheck %s --check-prefixes=CHECK,NATIVE
// RUN: hlopass-opt %s --resize-select-form | FileCheck %s --check-prefixes=CHECK,PORTABLE
// RUN: hlopass-opt %s --platform=cuda --resize-select-form | FileCheck %s --check-prefix=GPU

// On CPU a resize becomes a generated kernel (NATIVE) or StableHLO ops (PORTABLE). On a GPU it stays.

// GPU-COUNT-3: stablehlo.dot_general
// GPU: stablehlo.gather

!x = tensor<30x64x200xf32>

// The weights are those of linear interpolation: a triangle around each output.
// CHECK-LABEL: @doubled
// CHECK-NOT: stablehlo.dot_general
// NATIVE: %[[Y:.+]] = stablehlo.custom_call @hlopass.kernel(%arg0, %{{.+}}) {{.*}}Resample{{.*}} -> tensor<30x128x200xf32>
// NATIVE-NEXT: return %[[Y]]
// PORTABLE: stablehlo.concatenate
// PORTABLE-NOT: stablehlo.transpose
func.func @doubled(%x: !x) -> tensor<30x128x200xf32> {
  %inputs = stablehlo.iota dim = 0 : tensor<64x128xf32>
  %outputs = stablehlo.iota dim = 1 : tensor<64x128xf32>
  %half = stablehlo.constant dense<0.5> : tensor<64x128xf32>
  %one = stablehlo.constant dense<1.0> : tensor<64x128xf32>
  %zero = stablehlo.constant dense<0.0> : tensor<64x128xf32>
  %places = stablehlo.multiply %outputs, %half : tensor<64x128xf32>
  %apart = stablehlo.subtract %places, %inputs : tensor<64x128xf32>
  %far = stablehlo.abs %apart : tensor<64x128xf32>
  %hat = stablehlo.subtract %one, %far : tensor<64x128xf32>
  %m = stablehlo.maximum %hat, %zero : tensor<64x128xf32>
  %p = stablehlo.dot_general %x, %m, contracting_dims = [1] x [0] : (!x, tensor<64x128xf32>) -> tensor<30x200x128xf32>
  %y = stablehlo.transpose %p, dims = [0, 2, 1] : (tensor<30x200x128xf32>) -> tensor<30x128x200xf32>
  return %y : tensor<30x128x200xf32>
}

// CHECK-LABEL: @learned_matrix_stays
// CHECK-NEXT: stablehlo.dot_general
func.func @learned_matrix_stays(%x: !x, %m: tensor<64x128xf32>) -> tensor<30x200x128xf32> {
  %p = stablehlo.dot_general %x, %m, contracting_dims = [1] x [0] : (!x, tensor<64x128xf32>) -> tensor<30x200x128xf32>
  return %p : tensor<30x200x128xf32>
}

// CHECK-LABEL: @full_matrix_stays
// CHECK: stablehlo.dot_general
func.func @full_matrix_stays(%x: !x) -> tensor<30x200x128xf32> {
  %m = stablehlo.iota dim = 0 : tensor<64x128xf32>
  %p = stablehlo.dot_general %x, %m, contracting_dims = [1] x [0] : (!x, tensor<64x128xf32>) -> tensor<30x200x128xf32>
  return %p : tensor<30x200x128xf32>
}

// CHECK-LABEL: @repeated
// CHECK: stablehlo.broadcast_in_dim %arg0, dims = [0, 1] : (tensor<90000x3xf32>) -> tensor<90000x3x2xf32>
// CHECK-NOT: stablehlo.gather
func.func @repeated(%x: tensor<90000x3xf32>) -> tensor<90000x6xf32> {
  %indices = stablehlo.constant dense<[[0], [0], [1], [1], [2], [2]]> : tensor<6x1xi32>
  %y = "stablehlo.gather"(%x, %indices) <{dimension_numbers = #stablehlo.gather<offset_dims = [0], collapsed_slice_dims = [1], start_index_map = [1], index_vector_dim = 1>, slice_sizes = array<i64: 90000, 1>}> : (tensor<90000x3xf32>, tensor<6x1xi32>) -> tensor<90000x6xf32>
  return %y : tensor<90000x6xf32>
}

// CHECK-LABEL: @other_indices_stay
// CHECK: stablehlo.gather
func.func @other_indices_stay(%x: tensor<90000x3xf32>) -> tensor<90000x6xf32> {
  %indices = stablehlo.constant dense<[[0], [1], [2], [0], [1], [2]]> : tensor<6x1xi32>
  %y = "stablehlo.gather"(%x, %indices) <{dimension_numbers = #stablehlo.gather<offset_dims = [0], collapsed_slice_dims = [1], start_index_map = [1], index_vector_dim = 1>, slice_sizes = array<i64: 90000, 1>}> : (tensor<90000x3xf32>, tensor<6x1xi32>) -> tensor<90000x6xf32>
  return %y : tensor<90000x6xf32>
}
