// RUN: hlopass-opt %s --conv-select-form='form="shifted multiply-adds"' | FileCheck %s --check-prefix=SHIFTED
// RUN: hlopass-opt %s --conv-select-form=form=matmul | FileCheck %s --check-prefix=PRODUCT
// RUN: hlopass-opt %s --conv-select-form='form="matrix product"' | FileCheck %s --check-prefix=PRODUCT
// RUN: hlopass-opt %s --conv-select-form=form=none-such --remarks 2>&1 | FileCheck %s --check-prefix=NONE

// The option `form` forces a form, by its name in remarks (matmul) or in tuning files (matrix product). The op is too
// small for any cost model to rewrite it.
// SHIFTED-COUNT-3: stablehlo.multiply
// SHIFTED-NOT: stablehlo.{{multiply|convolution}}
// PRODUCT: stablehlo.dot_general
// NONE: no form's name contains 'none-such'
// NONE: stablehlo.convolution
func.func @main(%x: tensor<1x8x4xf32>, %k: tensor<3x1x4xf32>) -> tensor<1x6x4xf32> {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
    {batch_group_count = 1, feature_group_count = 4} : (tensor<1x8x4xf32>, tensor<3x1x4xf32>) -> tensor<1x6x4xf32>
  return %y : tensor<1x6x4xf32>
}
