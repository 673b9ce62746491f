"""Check that the passes handle a chain of calls that is deeper than Python's stack, and that the depth has a limit."""

import pytest

import hlopass
from hlopass._reader import MAX_CALL_DEPTH

TYPES = "(tensor<2x9x9x9x9x2xf32>, tensor<3x3x3x3x2x2xf32>) -> tensor<2x7x7x7x7x2xf32>"
SIGNATURE = "(%x: tensor<2x9x9x9x9x2xf32>, %k: tensor<3x3x3x3x2x2xf32>) -> tensor<2x7x7x7x7x2xf32>"
CONVOLUTION = """stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, 2, 3, f]x[0, 1, 2, 3, i, o]->[b, 0, 1, 2, 3, f],
    window = {} {batch_group_count = 1, feature_group_count = 1}"""


def call_chain(depth):
    """Return a module in which `main` gets to a convolution through `depth` nested calls."""
    names = ["@main", *(f"private @f{index}" for index in range(depth))]
    ops = [*(f"call @f{index}(%x, %k)" for index in range(depth)), CONVOLUTION]
    return "".join(
        f"func.func {name}{SIGNATURE} {{\n%y = {op} : {TYPES}\nreturn %y : tensor<2x7x7x7x7x2xf32>\n}}\n"
        for name, op in zip(names, ops, strict=True)
    )


@pytest.mark.parametrize("mesh", ["", 'sdy.mesh @mesh = <["a"=2]>\n'])
@pytest.mark.parametrize("passes", ["default", "inline,default"])
def test_the_op_at_the_end_of_a_deep_chain_is_rewritten(mesh, passes):
    module = hlopass.optimize(mesh + call_chain(1200), platform="cpu", passes=passes)
    # The convolution of four spatial dimensions is gone.
    assert "[b, 0, 1, 2, 3, f]" not in str(module)


def test_a_chain_past_the_limit_is_refused():
    with pytest.raises(ValueError, match=r":\d+:\d+: error: calls are nested deeper than the limit"):
        hlopass.optimize(call_chain(MAX_CALL_DEPTH + 1), platform="cpu")
