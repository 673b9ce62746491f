"""Checks that a pad, a slice, a reverse or a constant that almost fits a rewrite is not taken into a form wrongly."""

import numpy as np
import pytest
from conv_checks import module_text, rewrite, whole_numbers
from jax import lax
from near_misses import assert_values_kept

from hlopass.dialect_utils import Convolution, Layout, Window

X, KERNEL = whole_numbers((2, 9, 8, 4), (3, 3, 4, 6))
NONE = 0, 0, 0


def conv(x, kernel, padding="VALID", holes=None, groups=1):
    """Return a channels-last convolution of stride 1. `holes` is its input dilation."""
    numbers = ("NHWC", "HWIO", "NHWC") if x.ndim == 4 else ("NHWDC", "HWDIO", "NHWDC")
    return lax.conv_general_dilated(x, kernel, (1,) * (x.ndim - 2), padding, holes, None, numbers, groups)


def pad(x, rows, value=0, batch=NONE):
    """Pad the rows and the batch of an NHWC array, each by (low, high, interior)."""
    return lax.pad(x, np.float32(value), [batch, rows, NONE, NONE])


PROGRAMS = {
    "holes of ones": lambda x, k: conv(pad(x, (0, 0, 1), 1), k),
    "holes in the batch": lambda x, k: conv(pad(x, (0, 0, 1), batch=(0, 0, 1)), k),
    "holes twice": lambda x, k: conv(pad(x, (1, 0, 1)), k, [(0, 0)] * 2, (2, 1)),
    "a cropped start that is padded again": lambda x, k: conv(pad(x, (-2, 0, 1)), k, [(2, 0), (0, 0)]),
    "a cropped end that is padded again": lambda x, k: conv(pad(x, (0, -2, 1)), k, [(0, 2), (0, 0)]),
    "a stride over the features": lambda x, k: lax.slice(y := conv(x, k), (0,) * 4, y.shape, (1, 2, 1, 2)),
    "a slice of the negative": lambda x, k: lax.slice(y := -conv(x, k), (0,) * 4, y.shape, (1, 2, 1, 1)),
    "a slice of nothing": lambda x, k: lax.slice(y := conv(x, k), (0, 0, 6, 0), y.shape, (1, 2, 1, 1)),
    "a slice and another use": lambda x, k: (lax.slice(y := conv(x, k), (0,) * 4, y.shape, (1, 2, 1, 1)), y),
    "a pad that adds, then a slice": lambda x, k: lax.slice(
        y := pad(conv(x, k), (1, -1, 0)), (0,) * 4, y.shape, (1, 2, 1, 1)
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_pad_or_a_slice_that_is_no_part_of_the_window(name):
    assert assert_values_kept(PROGRAMS[name], X, KERNEL, passes="conv-select-form{form=shifted}")


PICKS = np.eye(9, dtype=np.float32)


@pytest.mark.parametrize(
    "groups",
    [(2 * PICKS, 2 * PICKS), (PICKS, PICKS[::-1]), (PICKS + np.roll(PICKS, 1, 0),) * 2],
    ids=["no ones", "groups differ", "two taps"],
)
def test_a_constant_kernel_that_almost_picks_patches(groups):
    kernel = np.concatenate(groups, 1).reshape(3, 3, 1, 18)
    assert assert_values_kept(
        lambda x: conv(x, kernel, groups=2), X[..., :2], passes='conv-select-form{form=" "}', kernels=False
    )


@pytest.mark.parametrize(
    ("form", "shapes", "axes"),
    [
        ("along the taps", [(1, 3, 90, 1), (2, 70, 1, 1)], (0, 1)),
        ("along the output features", [(2, 9, 8, 4), (3, 3, 4, 16)], (0, 3)),
        ("Winograd", [(16, 14, 14, 4), (12, 12, 4, 16)], (0, 1)),
        ("Winograd", [(1, 5, 12, 12, 16), (3, 3, 3, 16, 16)], (0, 1, 2)),
    ],
)
def test_a_reverse_that_a_kernel_cannot_take_in(form, shapes, axes):
    def fn(x, kernel):
        return (conv(x, lax.rev(kernel, axes)) + 0.25).round()

    passes = f'conv-select-form{{form="{form}"}}'
    assert assert_values_kept(fn, *whole_numbers(*shapes), passes=passes, fast_math=True)


@pytest.mark.parametrize(("operands", "result"), [("float32", "int32"), ("complex64", "float32"), ("int32", "bool")])
def test_a_result_of_a_narrower_kind_stays(operands, result):
    text = module_text(Convolution((Window(9, 3),) * 4, 2, 1, 3, 4), Layout.channels_last(4), operands, result)
    assert rewrite(text, "cpu")[1] == []
