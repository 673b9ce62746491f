// RUN: hlopass-opt %s > %t
// RUN: hlopass-opt %s --collective-pipeline --remarks --verify-diagnostics | diff %t -

// Near misses of sinking. Each gets a remark, and the module stays unchanged.

func.func @two_dimensions_are_sliced(%first: tensor<4x6xf32>, %start: tensor<20x7xf32>) -> tensor<20x7xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<20x7xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{in 2 dimensions, not in exactly one}}
    %r = "stablehlo.collective_permute"(%x) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %next = stablehlo.dynamic_update_slice %c, %r, %i, %zero : (tensor<20x7xf32>, tensor<4x6xf32>, tensor<i32>, tensor<i32>) -> tensor<20x7xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<20x7xf32>
  }
  return %loop#2 : tensor<20x7xf32>
}

func.func @no_dimension_is_sliced(%first: tensor<4x6xf32>, %start: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{in 0 dimensions, not in exactly one}}
    %r = "stablehlo.collective_permute"(%x) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %next = stablehlo.dynamic_update_slice %c, %r, %i, %zero : (tensor<4x6xf32>, tensor<4x6xf32>, tensor<i32>, tensor<i32>) -> tensor<4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  }
  return %loop#2 : tensor<4x6xf32>
}

func.func @more_slices_than_trips(%first: tensor<4x6xf32>, %start: tensor<6x4x6xf32>) -> tensor<6x4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<6x4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{5 trips write slices of size 1 to a dimension of size 6}}
    %r = "stablehlo.collective_permute"(%x) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %slice = stablehlo.reshape %r : (tensor<4x6xf32>) -> tensor<1x4x6xf32>
    %next = stablehlo.dynamic_update_slice %c, %slice, %i, %zero, %zero : (tensor<6x4x6xf32>, tensor<1x4x6xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<6x4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<6x4x6xf32>
  }
  return %loop#2 : tensor<6x4x6xf32>
}

func.func @unknown_trip_count(%first: tensor<4x6xf32>, %start: tensor<5x4x6xf32>, %count: tensor<i32>) -> tensor<5x4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<5x4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %count : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{the trip count is unknown}}
    %r = "stablehlo.collective_permute"(%x) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %slice = stablehlo.reshape %r : (tensor<4x6xf32>) -> tensor<1x4x6xf32>
    %next = stablehlo.dynamic_update_slice %c, %slice, %i, %zero, %zero : (tensor<5x4x6xf32>, tensor<1x4x6xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<5x4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<5x4x6xf32>
  }
  return %loop#2 : tensor<5x4x6xf32>
}

func.func @the_update_is_not_one_slice(%first: tensor<4x6xf32>, %start: tensor<5x4x6xf32>, %rows: tensor<4x2xi32>) -> tensor<5x4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<5x4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{the update is not shaped as one slice}}
    %r = "stablehlo.collective_permute"(%x) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %next = "stablehlo.scatter"(%c, %rows, %r) <{scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [1], inserted_window_dims = [0, 1], scatter_dims_to_operand_dims = [0, 1], index_vector_dim = 1>}> ({
    ^bb0(%old: tensor<f32>, %new: tensor<f32>):
      stablehlo.return %new : tensor<f32>
    }) : (tensor<5x4x6xf32>, tensor<4x2xi32>, tensor<4x6xf32>) -> tensor<5x4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<5x4x6xf32>
  }
  return %loop#2 : tensor<5x4x6xf32>
}

func.func @the_chain_has_more_than_formatting(%first: tensor<4x6xf32>, %start: tensor<5x4x4xf32>) -> tensor<5x4x4xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<5x4x4xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{read by `dot_general`, which is not a formatting op}}
    %r = "stablehlo.collective_permute"(%x) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %gram = stablehlo.dot_general %r, %r, contracting_dims = [1] x [1] : (tensor<4x6xf32>, tensor<4x6xf32>) -> tensor<4x4xf32>
    %slice = stablehlo.reshape %gram : (tensor<4x4xf32>) -> tensor<1x4x4xf32>
    %next = stablehlo.dynamic_update_slice %c, %slice, %i, %zero, %zero : (tensor<5x4x4xf32>, tensor<1x4x4xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<5x4x4xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<5x4x4xf32>
  }
  return %loop#2 : tensor<5x4x4xf32>
}

func.func @the_chain_reads_a_changing_value(%first: tensor<4x6xf32>, %start: tensor<5x4x6xf32>) -> tensor<5x4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<5x4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{combined with a value that changes from trip to trip}}
    %r = "stablehlo.collective_permute"(%x) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %mixed = stablehlo.multiply %r, %x : tensor<4x6xf32>
    %slice = stablehlo.reshape %mixed : (tensor<4x6xf32>) -> tensor<1x4x6xf32>
    %next = stablehlo.dynamic_update_slice %c, %slice, %i, %zero, %zero : (tensor<5x4x6xf32>, tensor<1x4x6xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<5x4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<5x4x6xf32>
  }
  return %loop#2 : tensor<5x4x6xf32>
}

func.func @the_result_is_carried_too(%first: tensor<4x6xf32>, %start: tensor<5x4x6xf32>) -> tensor<5x4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:4 = stablehlo.while(%i = %zero, %x = %first, %c = %start, %d = %first) : tensor<i32>, tensor<4x6xf32>, tensor<5x4x6xf32>, tensor<4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{its result is carried to the next trip}}
    %r = "stablehlo.collective_permute"(%x) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %slice = stablehlo.reshape %r : (tensor<4x6xf32>) -> tensor<1x4x6xf32>
    %next = stablehlo.dynamic_update_slice %c, %slice, %i, %zero, %zero : (tensor<5x4x6xf32>, tensor<1x4x6xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<5x4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next, %r : tensor<i32>, tensor<4x6xf32>, tensor<5x4x6xf32>, tensor<4x6xf32>
  }
  return %loop#2 : tensor<5x4x6xf32>
}

func.func @the_buffer_is_not_a_parameter(%first: tensor<4x6xf32>, %start: tensor<5x4x6xf32>) -> tensor<5x4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<5x4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{is not a parameter of the loop}}
    %r = "stablehlo.collective_permute"(%x) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %halved = stablehlo.sqrt %c : tensor<5x4x6xf32>
    %slice = stablehlo.reshape %r : (tensor<4x6xf32>) -> tensor<1x4x6xf32>
    %next = stablehlo.dynamic_update_slice %halved, %slice, %i, %zero, %zero : (tensor<5x4x6xf32>, tensor<1x4x6xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<5x4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<5x4x6xf32>
  }
  return %loop#2 : tensor<5x4x6xf32>
}

func.func @the_buffer_is_read(%first: tensor<4x6xf32>, %start: tensor<5x4x6xf32>) -> tensor<5x4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:4 = stablehlo.while(%i = %zero, %x = %first, %c = %start, %d = %start) : tensor<i32>, tensor<4x6xf32>, tensor<5x4x6xf32>, tensor<5x4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{has another use in the loop}}
    %r = "stablehlo.collective_permute"(%x) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %slice = stablehlo.reshape %r : (tensor<4x6xf32>) -> tensor<1x4x6xf32>
    %next = stablehlo.dynamic_update_slice %c, %slice, %i, %zero, %zero : (tensor<5x4x6xf32>, tensor<1x4x6xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<5x4x6xf32>
    %seen = stablehlo.add %d, %c : tensor<5x4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next, %seen : tensor<i32>, tensor<4x6xf32>, tensor<5x4x6xf32>, tensor<5x4x6xf32>
  }
  return %loop#2 : tensor<5x4x6xf32>
}

func.func @another_index_changes(%first: tensor<4x6xf32>, %start: tensor<5x4x6xf32>) -> tensor<5x4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<5x4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{the index of dimension 2, which is not sliced, is not a constant}}
    %r = "stablehlo.collective_permute"(%x) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %slice = stablehlo.reshape %r : (tensor<4x6xf32>) -> tensor<1x4x6xf32>
    %next = stablehlo.dynamic_update_slice %c, %slice, %i, %zero, %i : (tensor<5x4x6xf32>, tensor<1x4x6xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<5x4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<5x4x6xf32>
  }
  return %loop#2 : tensor<5x4x6xf32>
}

func.func @the_index_is_not_monotonic(%first: tensor<4x6xf32>, %start: tensor<5x4x6xf32>) -> tensor<5x4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<5x4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{not known to be monotonic}}
    %r = "stablehlo.collective_permute"(%x) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %two = stablehlo.constant dense<2> : tensor<i32>
    %at = stablehlo.remainder %i, %two : tensor<i32>
    %slice = stablehlo.reshape %r : (tensor<4x6xf32>) -> tensor<1x4x6xf32>
    %next = stablehlo.dynamic_update_slice %c, %slice, %at, %zero, %zero : (tensor<5x4x6xf32>, tensor<1x4x6xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<5x4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<5x4x6xf32>
  }
  return %loop#2 : tensor<5x4x6xf32>
}

// The last write is clamped onto the one before it.
func.func @the_index_starts_past_the_first_slice(%first: tensor<4x6xf32>, %start: tensor<5x4x6xf32>) -> tensor<5x4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<5x4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{the index goes from 1 in steps of 1, and so misses some slices}}
    %r = "stablehlo.collective_permute"(%x) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %at = stablehlo.add %i, %one : tensor<i32>
    %slice = stablehlo.reshape %r : (tensor<4x6xf32>) -> tensor<1x4x6xf32>
    %next = stablehlo.dynamic_update_slice %c, %slice, %at, %zero, %zero : (tensor<5x4x6xf32>, tensor<1x4x6xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<5x4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<5x4x6xf32>
  }
  return %loop#2 : tensor<5x4x6xf32>
}

func.func @two_outputs(%first: tensor<4x6xf32>, %start: tensor<5x4x6xf32>) -> tensor<5x4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:4 = stablehlo.while(%i = %zero, %x = %first, %c = %start, %d = %start) : tensor<i32>, tensor<4x6xf32>, tensor<5x4x6xf32>, tensor<5x4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{does not go to exactly one output}}
    %r = "stablehlo.collective_permute"(%x) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %slice = stablehlo.reshape %r : (tensor<4x6xf32>) -> tensor<1x4x6xf32>
    %next = stablehlo.dynamic_update_slice %c, %slice, %i, %zero, %zero : (tensor<5x4x6xf32>, tensor<1x4x6xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<5x4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next, %next : tensor<i32>, tensor<4x6xf32>, tensor<5x4x6xf32>, tensor<5x4x6xf32>
  }
  return %loop#2 : tensor<5x4x6xf32>
}

func.func @the_buffers_change_places(%first: tensor<4x6xf32>, %start: tensor<5x4x6xf32>) -> tensor<5x4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:4 = stablehlo.while(%i = %zero, %x = %first, %c = %start, %d = %start) : tensor<i32>, tensor<4x6xf32>, tensor<5x4x6xf32>, tensor<5x4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{goes to another output than the parameter}}
    %r = "stablehlo.collective_permute"(%x) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %slice = stablehlo.reshape %r : (tensor<4x6xf32>) -> tensor<1x4x6xf32>
    %next = stablehlo.dynamic_update_slice %c, %slice, %i, %zero, %zero : (tensor<5x4x6xf32>, tensor<1x4x6xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<5x4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %d, %next : tensor<i32>, tensor<4x6xf32>, tensor<5x4x6xf32>, tensor<5x4x6xf32>
  }
  return %loop#2 : tensor<5x4x6xf32>
}

func.func @scatter_add(%first: tensor<4x6xf32>, %start: tensor<5x4x6xf32>) -> tensor<5x4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<5x4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{a scatter combines its result with what the buffer already holds}}
    %r = "stablehlo.all_reduce"(%x) <{replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>}> ({
    ^bb0(%a: tensor<f32>, %b: tensor<f32>):
      %s = stablehlo.add %a, %b : tensor<f32>
      stablehlo.return %s : tensor<f32>
    }) : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %index = stablehlo.reshape %i : (tensor<i32>) -> tensor<1xi32>
    %next = "stablehlo.scatter"(%c, %index, %r) <{scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [0, 1], inserted_window_dims = [0], scatter_dims_to_operand_dims = [0]>}> ({
    ^bb0(%old: tensor<f32>, %new: tensor<f32>):
      %both = stablehlo.add %old, %new : tensor<f32>
      stablehlo.return %both : tensor<f32>
    }) : (tensor<5x4x6xf32>, tensor<1xi32>, tensor<4x6xf32>) -> tensor<5x4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<5x4x6xf32>
  }
  return %loop#2 : tensor<5x4x6xf32>
}
