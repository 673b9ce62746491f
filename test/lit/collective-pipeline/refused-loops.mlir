// RUN: hlopass-opt %s > %t
// RUN: hlopass-opt %s --collective-pipeline="forward backward" --remarks --verify-diagnostics | diff %t -

// Loops and collectives that no rewrite may touch. Each gets a remark, and the module stays unchanged.

func.func @no_trips(%first: tensor<4x6xf32>, %start: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<0> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{the loop runs no trips}}
    %r = "stablehlo.collective_permute"(%x) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %next = stablehlo.add %c, %r : tensor<4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  }
  return %loop#2 : tensor<4x6xf32>
}

func.func @one_trip(%first: tensor<4x6xf32>, %start: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<1> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{the loop runs once}}
    %r = "stablehlo.collective_permute"(%x) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %next = stablehlo.add %c, %r : tensor<4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  }
  return %loop#2 : tensor<4x6xf32>
}

func.func @unknown_trips_under_a_conditional(%first: tensor<4x6xf32>, %start: tensor<4x6xf32>, %flag: tensor<i1>, %count: tensor<i32>) -> tensor<4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %result = "stablehlo.if"(%flag) ({
    %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
    cond {
      %go = stablehlo.compare LT, %i, %count : (tensor<i32>, tensor<i32>) -> tensor<i1>
      stablehlo.return %go : tensor<i1>
    } do {
      // expected-remark @+1 {{some devices may not reach it}}
      %r = "stablehlo.collective_permute"(%x) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
      %next = stablehlo.add %c, %r : tensor<4x6xf32>
      %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
      %j = stablehlo.add %i, %one : tensor<i32>
      stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
    }
    stablehlo.return %loop#2 : tensor<4x6xf32>
  }, {
    stablehlo.return %start : tensor<4x6xf32>
  }) : (tensor<i1>) -> tensor<4x6xf32>
  return %result : tensor<4x6xf32>
}

func.func @under_a_conditional(%first: tensor<4x6xf32>, %start: tensor<4x6xf32>, %flag: tensor<i1>) -> tensor<4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    %next = "stablehlo.if"(%flag) ({
      // expected-remark @+1 {{it is under a conditional}}
      %r = "stablehlo.collective_permute"(%x) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
      %sum = stablehlo.add %c, %r : tensor<4x6xf32>
      stablehlo.return %sum : tensor<4x6xf32>
    }, {
      stablehlo.return %c : tensor<4x6xf32>
    }) : (tensor<i1>) -> tensor<4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  }
  return %loop#2 : tensor<4x6xf32>
}

func.func @in_the_condition(%first: tensor<4x6xf32>, %start: tensor<4x6xf32>, %count: tensor<i32>) -> tensor<4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  cond {
    // expected-remark @+1 {{it is in the loop's condition}}
    %most = "stablehlo.all_reduce"(%count) <{replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>}> ({
    ^bb0(%a: tensor<i32>, %b: tensor<i32>):
      %s = stablehlo.maximum %a, %b : tensor<i32>
      stablehlo.return %s : tensor<i32>
    }) : (tensor<i32>) -> tensor<i32>
    %go = stablehlo.compare LT, %i, %most : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    %next = stablehlo.add %c, %x : tensor<4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  }
  return %loop#2 : tensor<4x6xf32>
}

func.func @side_effects(%first: tensor<4x6xf32>, %start: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{`custom_call` in the loop has side effects}}
    %r = "stablehlo.collective_permute"(%x) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %next = stablehlo.add %c, %r : tensor<4x6xf32>
    stablehlo.custom_call @log(%x) {has_side_effect = true} : (tensor<4x6xf32>) -> ()
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  }
  return %loop#2 : tensor<4x6xf32>
}

func.func @a_token(%first: tensor<4x6xf32>, %start: tensor<4x6xf32>, %token: !stablehlo.token) -> tensor<4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:4 = stablehlo.while(%i = %zero, %x = %first, %c = %start, %d = %token) : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>, !stablehlo.token
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{the loop carries a token}}
    %r = "stablehlo.collective_permute"(%x) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %next = stablehlo.add %c, %r : tensor<4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next, %d : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>, !stablehlo.token
  }
  return %loop#2 : tensor<4x6xf32>
}

func.func @dynamic_shapes(%first: tensor<4x6xf32>, %start: tensor<4x6xf32>, %other: tensor<?xf32>) -> tensor<4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:4 = stablehlo.while(%i = %zero, %x = %first, %c = %start, %d = %other) : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>, tensor<?xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{not a statically shaped tensor}}
    %r = "stablehlo.collective_permute"(%x) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %next = stablehlo.add %c, %r : tensor<4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next, %d : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>, tensor<?xf32>
  }
  return %loop#2 : tensor<4x6xf32>
}

func.func @opted_out(%first: tensor<4x6xf32>, %start: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{it was traced inside hlopass.leave_alone()}}
    %r = "stablehlo.collective_permute"(%x) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> {mhlo.frontend_attributes = {hlopass_leave_alone = "true"}} : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %next = stablehlo.add %c, %r : tensor<4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  }
  return %loop#2 : tensor<4x6xf32>
}

func.func @scheduled(%first: tensor<4x6xf32>, %start: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{it has frontend attributes}}
    %r = "stablehlo.collective_permute"(%x) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> {mhlo.frontend_attributes = {_scheduling_group_id = "1"}} : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %next = stablehlo.add %c, %r : tensor<4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  }
  return %loop#2 : tensor<4x6xf32>
}

func.func @several_operands(%first: tensor<4x6xf32>, %start: tensor<4x12xf32>) -> tensor<4x12xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<4x12xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    // expected-remark @+1 {{it has several operands}}
    %r:2 = "stablehlo.all_gather"(%x, %x) <{all_gather_dim = 1 : i64, replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>, tensor<4x6xf32>) -> (tensor<4x12xf32>, tensor<4x12xf32>)
    %both = stablehlo.add %r#0, %r#1 : tensor<4x12xf32>
    %next = stablehlo.add %c, %both : tensor<4x12xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<4x12xf32>
  }
  return %loop#2 : tensor<4x12xf32>
}

func.func private @send(%x: tensor<4x6xf32>) -> tensor<4x6xf32> {
  // expected-remark @+1 {{in a call or a region that cannot be inlined}}
  %r = "stablehlo.collective_permute"(%x) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
  return %r : tensor<4x6xf32>
}

func.func @a_call_that_must_stay_one(%first: tensor<4x6xf32>, %start: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    %r = func.call @send(%x) {mhlo.frontend_attributes = {inlineable = "false"}} : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %next = stablehlo.add %c, %r : tensor<4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  }
  return %loop#2 : tensor<4x6xf32>
}

sdy.mesh @mesh = <["d"=2]>

func.func @a_shard_map_inside_the_loop(%first: tensor<4x6xf32>, %start: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %n = stablehlo.constant dense<5> : tensor<i32>
  %loop:3 = stablehlo.while(%i = %zero, %x = %first, %c = %start) : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  cond {
    %go = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    %sent = sdy.manual_computation(%x) in_shardings=[<@mesh, [{}, {}]>] out_shardings=[<@mesh, [{}, {}]>] manual_axes={"d"} (%local: tensor<4x6xf32>) {
      // expected-remark @+1 {{put the loop inside the shard_map}}
      %r = "stablehlo.collective_permute"(%local) <{source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4x6xf32>) -> tensor<4x6xf32>
      sdy.return %r : tensor<4x6xf32>
    } : (tensor<4x6xf32>) -> tensor<4x6xf32>
    %next = stablehlo.add %c, %sent : tensor<4x6xf32>
    %y = stablehlo.multiply %x, %x : tensor<4x6xf32>
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %y, %next : tensor<i32>, tensor<4x6xf32>, tensor<4x6xf32>
  }
  return %loop#2 : tensor<4x6xf32>
}
