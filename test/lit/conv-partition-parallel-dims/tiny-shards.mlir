// RUN: hlopass-opt %s --platform=cpu --conv-partition-parallel-dims | FileCheck %s

// On CPU, a tiny shard keeps its parallel dimension, and a larger one turns it into groups.
// docs/sharding.md describes the encodings.

sdy.mesh @mesh = <["a"=4]>

// Encoding B of size 12 becomes encoding A of size 3.
// CHECK-LABEL: @tiny
// CHECK: stablehlo.convolution{{.*}}stride = [2]{{.*}}lhs_dilate = [3], rhs_dilate = [1]{{.*}}feature_group_count = 1{{.*}} -> tensor<2x3x7xf32>
func.func @tiny(%x: tensor<2x12x5xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {"a"}, {}]>}, %k: tensor<12x5x7xf32>) -> tensor<2x12x7xf32> {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {lhs_dilate = [12], rhs_dilate = [11]} {batch_group_count = 1, feature_group_count = 1} : (tensor<2x12x5xf32>, tensor<12x5x7xf32>) -> tensor<2x12x7xf32>
  return %y : tensor<2x12x7xf32>
}

// CHECK-LABEL: @larger
// CHECK: stablehlo.convolution{{.*}}feature_group_count = 3{{.*}} -> tensor<2000x21xf32>
func.func @larger(%x: tensor<2000x12x5xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {"a"}, {}]>}, %k: tensor<12x5x7xf32>) -> tensor<2000x12x7xf32> {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {lhs_dilate = [12], rhs_dilate = [11]} {batch_group_count = 1, feature_group_count = 1} : (tensor<2000x12x5xf32>, tensor<12x5x7xf32>) -> tensor<2000x12x7xf32>
  return %y : tensor<2000x12x7xf32>
}
