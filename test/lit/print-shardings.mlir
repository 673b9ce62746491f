// RUN: hlopass-opt %s --print-shardings --split-input-file | FileCheck %s

// The pictures of stated and of propagated shardings, under Shardy and under GSPMD.

// CHECK:      // @shardy %arg0 : tensor<6x8xf32> {devices=[2,2,2]<=[8] last_tile_dim_replicate}
// CHECK-NEXT: //          d1 0:4   d1 4:8
// CHECK-NEXT: //        +--------+--------+
// CHECK-NEXT: // d0 0:3 |  0,1   |  2,3   |
// CHECK-NEXT: //        +--------+--------+
// CHECK-NEXT: // d0 3:6 |  4,5   |  6,7   |
// CHECK:      // @shardy %0, %1 : tensor<8x6xf32>
// CHECK:      // d0 0:4 |  0,1   |  4,5   |
// CHECK:      func.func @shardy
sdy.mesh @mesh = <["a"=2, "b"=2, "c"=2]>
func.func @shardy(%x: tensor<6x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a"}, {"b"}]>}) -> tensor<8x6xf32> {
  %0 = stablehlo.transpose %x, dims = [1, 0] : (tensor<6x8xf32>) -> tensor<8x6xf32>
  %1 = stablehlo.abs %0 : tensor<8x6xf32>
  return %1 : tensor<8x6xf32>
}

// -----

// CHECK:      // @gspmd %arg0, %0 : tensor<6xf32> {devices=[2]1,0}
// CHECK:      // |   1    |   0    |
// CHECK:      // @gspmd %arg1 : tensor<3xf32> {maximal device=1}
// CHECK-NEXT: //   device 1 holds all of it
func.func @gspmd(%x: tensor<6xf32> {mhlo.sharding = "{devices=[2]1,0}"}, %y: tensor<3xf32> {mhlo.sharding = "{maximal device=1}"}) -> tensor<6xf32> {
  %0 = stablehlo.abs %x : tensor<6xf32>
  return %0 : tensor<6xf32>
}
