// RUN: hlopass-opt %s --sharding-verify --split-input-file --verify-diagnostics | FileCheck %s

// Valid shardings pass, and each invalid one gets an error at its own location.

// CHECK-LABEL: @valid
module attributes {mhlo.num_partitions = 4 : i32} {
  func.func @valid(%x: tensor<7x3xf32> {mhlo.sharding = "{devices=[2,1,2]<=[4] last_tile_dim_replicate}"}) -> (tensor<7x3xf32> {mhlo.sharding = "{maximal device=3}"}) {
    %y:2 = stablehlo.optimization_barrier {mhlo.sharding = "{{replicated}, {devices=[2,2]3,2,1,0}}"} %x, %x : tensor<7x3xf32>, tensor<7x3xf32>
    return %y#0 : tensor<7x3xf32>
  }
}

// -----

module attributes {mhlo.num_partitions = 4 : i32} {
  // expected-error @+1 {{result 0 of @every_fault_is_reported: it uses device 4, but there are only 4 devices}}
  func.func @every_fault_is_reported(
    // expected-error @+1 {{argument 0 of @every_fault_is_reported: it tiles 1 dimensions, but the tensor has 2; it covers 2 of the 4 devices}}
    %x: tensor<8x3xf32> {mhlo.sharding = "{devices=[2]<=[2]}"}
  ) -> (tensor<8x3xf32> {mhlo.sharding = "{maximal device=4}"}) {
    // expected-error @+1 {{invalid sharding of @Sharding: device 0 holds more than one tile}}
    %0 = stablehlo.custom_call @Sharding(%x) {mhlo.sharding = "{devices=[4,1]0,0,1,2}"} : (tensor<8x3xf32>) -> tensor<8x3xf32>
    // expected-error @+1 {{found 'replicate', at character 2}}
    %1 = stablehlo.abs %0 {mhlo.sharding = "{replicate}"} : tensor<8x3xf32>
    // expected-error @+1 {{mhlo.sharding is a string}}
    %2 = stablehlo.abs %1 {mhlo.sharding = 3} : tensor<8x3xf32>
    // expected-error @+1 {{the sharding has 1 elements, but the tuple has 2}}
    %3:2 = stablehlo.optimization_barrier {mhlo.sharding = "{{replicated}}"} %2, %2 : tensor<8x3xf32>, tensor<8x3xf32>
    // expected-error @+1 {{it leaves dimension 2 unspecified}}
    %4 = stablehlo.custom_call @Sharding(%x) {backend_config = "unspecified_dims=[2]", mhlo.sharding = "{devices=[4,1]<=[4]}"} : (tensor<8x3xf32>) -> tensor<8x3xf32>
    return %4 : tensor<8x3xf32>
  }
}

// -----

module attributes {mhlo.num_partitions = 4 : i32} {
  // expected-error @+1 {{invalid mesh @mesh: it has 6 devices, but there are 4}}
  sdy.mesh @mesh = <["a"=3, "b"=2]>
  // expected-error @+1 {{it uses device 7, but there are only 4 devices}}
  sdy.mesh @one = <[], device_ids=[7]>
}

// -----

// Old versions of JAX wrote this for an argument with no sharding, and XLA takes it.
func.func @empty_text(%x: tensor<4xf32> {mhlo.sharding = ""}) -> tensor<4xf32> {
  return %x : tensor<4xf32>
}
