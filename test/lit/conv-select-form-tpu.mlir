// RUN: hlopass-opt %s --platform=tpu --conv-select-form='form="band of"' | FileCheck %s --check-prefix=BAND
// RUN: hlopass-opt %s --platform=tpu --conv-select-form='form="block-diagonal"' | FileCheck %s --check-prefix=GROUPS
// RUN: hlopass-opt %s --hlopass-pipeline=platform=tpu --remarks 2>&1 | FileCheck %s --check-prefix=DEFAULT \
// RUN:   --implicit-check-not=hlopass.planned

// DEFAULT-DAG: tune=True would time: band of
// DEFAULT-DAG: tune=True would time: crossed band of
// DEFAULT-DAG: tune=True would time: block-diagonal in 32s
// DEFAULT-DAG: no form within the memory limit would fill the matrix unit clearly better
// DEFAULT-DAG: tpu has forms only for float32 and bfloat16

// Both bands are whole, so each leaves a dimension of one position. The op itself is the guard's fallback.
// BAND-LABEL: @few_features
// BAND-NOT: stablehlo.gather
// BAND: stablehlo.is_finite
// BAND: stablehlo.if
// BAND-NOT: stablehlo.gather
// BAND: stablehlo.convolution{{.*}}(tensor<8x8x8x1x1x64xbf16>, tensor<3x3x1x1x64x144xbf16>) -> tensor<8x6x6x1x1x144xf32>
// BAND: stablehlo.convolution{{.*}}(tensor<8x8x8x8x8x1xbf16>, tensor<3x3x3x3x1x4xbf16>)
func.func @few_features(%x: tensor<8x8x8x8x8x1xbf16>, %k: tensor<3x3x3x3x1x4xbf16>) -> tensor<8x6x6x6x6x4xbf16> {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, 2, 3, f]x[0, 1, 2, 3, i, o]->[b, 0, 1, 2, 3, f], window = {}
    {batch_group_count = 1, feature_group_count = 1}
    : (tensor<8x8x8x8x8x1xbf16>, tensor<3x3x3x3x1x4xbf16>) -> tensor<8x6x6x6x6x4xbf16>
  return %y : tensor<8x6x6x6x6x4xbf16>
}

// The tiles cover the cotangent exactly, so no zeros are added, and there is no guard.
// BAND-LABEL: @kernel_gradient
// BAND-NOT: stablehlo.{{if|gather}}
// Stock may keep so few features off the matrix unit, so the band multiplies in full float32.
// BAND: stablehlo.convolution{{.*}}HIGHEST{{.*}} -> tensor<128x2x128xf32>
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

// BAND-LABEL: @wide
// BAND-NOT: hlopass.planned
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
