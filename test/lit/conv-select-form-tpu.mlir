// RUN: hlopass-opt %s --platform=tpu --conv-select-form='form="Toeplitz blocks of"' | FileCheck %s --check-prefix=BLOCKS
// RUN: hlopass-opt %s --platform=tpu --conv-select-form='form="block-diagonal"' | FileCheck %s --check-prefix=GROUPS
// RUN: hlopass-opt %s --hlopass-pipeline=platform=tpu --remarks 2>&1 | FileCheck %s --check-prefix=DEFAULT \
// RUN:   --implicit-check-not=hlopass.planned

// DEFAULT-DAG: tune=True would time: Toeplitz blocks of
// DEFAULT-DAG: tune=True would time: gradient of Toeplitz blocks of
// DEFAULT-DAG: tune=True would time: block-diagonal kernel of 32 groups
// DEFAULT-DAG: no form within the memory limit would fill the matrix unit clearly better
// DEFAULT-DAG: tpu has forms only for float32 and bfloat16

// Each of the last two dimensions is one single block, and so shrinks to one position. The op itself is the NaN
// guard's fallback.
// BLOCKS-LABEL: @few_features
// BLOCKS-NOT: stablehlo.gather
// BLOCKS: stablehlo.is_finite
// BLOCKS: stablehlo.if
// BLOCKS-NOT: stablehlo.gather
// BLOCKS: stablehlo.convolution{{.*}}(tensor<8x8x8x1x1x64xbf16>, tensor<3x3x1x1x64x144xbf16>) -> tensor<8x6x6x1x1x144xf32>
// BLOCKS: stablehlo.convolution{{.*}}(tensor<8x8x8x8x8x1xbf16>, tensor<3x3x3x3x1x4xbf16>)
func.func @few_features(%x: tensor<8x8x8x8x8x1xbf16>, %k: tensor<3x3x3x3x1x4xbf16>) -> tensor<8x6x6x6x6x4xbf16> {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, 2, 3, f]x[0, 1, 2, 3, i, o]->[b, 0, 1, 2, 3, f], window = {}
    {batch_group_count = 1, feature_group_count = 1}
    : (tensor<8x8x8x8x8x1xbf16>, tensor<3x3x3x3x1x4xbf16>) -> tensor<8x6x6x6x6x4xbf16>
  return %y : tensor<8x6x6x6x6x4xbf16>
}

// The blocks cover the cotangent exactly, so no zeros are added, and there is no guard.
// BLOCKS-LABEL: @kernel_gradient
// BLOCKS-NOT: stablehlo.{{if|gather}}
// Stock may keep so few features off the matrix unit, so the form multiplies in full float32.
// BLOCKS: stablehlo.convolution{{.*}}HIGHEST{{.*}} -> tensor<128x2x128xf32>
func.func @kernel_gradient(%x: tensor<8x4100x2xf32>, %dy: tensor<8x4096x2xf32>) -> tensor<5x2x2xf32> {
  %dk = stablehlo.convolution(%x, %dy) dim_numbers = [f, 0, b]x[i, 0, o]->[0, b, f], window = {}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<8x4100x2xf32>, tensor<8x4096x2xf32>) -> tensor<5x2x2xf32>
  return %dk : tensor<5x2x2xf32>
}

// GROUPS-LABEL: @narrow_groups
// GROUPS-NOT: stablehlo.gather
// GROUPS: stablehlo.convolution{{.*}}feature_group_count = 2 {{.*}}tensor<3x128x256xf32>
func.func @narrow_groups(%x: tensor<8x100x256xf32>, %k: tensor<3x4x256xf32>) -> tensor<8x98x256xf32> {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
    {batch_group_count = 1, feature_group_count = 64} : (tensor<8x100x256xf32>, tensor<3x4x256xf32>) -> tensor<8x98x256xf32>
  return %y : tensor<8x98x256xf32>
}

// BLOCKS-LABEL: @wide
// BLOCKS-NOT: hlopass.planned
func.func @wide(%x: tensor<8x100x128xf32>, %k: tensor<3x128x128xf32>) -> tensor<8x98x128xf32> {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<8x100x128xf32>, tensor<3x128x128xf32>) -> tensor<8x98x128xf32>
  return %y : tensor<8x98x128xf32>
}

func.func @half(%x: tensor<8x100x1xf16>, %k: tensor<3x1x1xf16>) -> tensor<8x98x1xf16> {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
    {batch_group_count = 1, feature_group_count = 1} : (tensor<8x100x1xf16>, tensor<3x1x1xf16>) -> tensor<8x98x1xf16>
  return %y : tensor<8x98x1xf16>
}
