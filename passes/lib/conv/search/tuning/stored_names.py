"""The names under which ops and forms are stored in the tuning file.

A tuning file must keep working in every later release: each op must still get the same key, and each stored winner must
still be recognised. All the text that goes into a key or a form's stored name is therefore frozen, and all of it is in
this module. A class, a field or a remark can be renamed freely: only the code here has to follow, and the strings that
it produces must not change. `test/unit/conv/test_stored_names.py` checks them.

The one-letter codes of axes (`n`, `g`, `o0`, ...) and the names of dtypes are stored as they are.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any

from hlopass.passes.lib.conv.forms.form import Form
from hlopass.passes.lib.conv.problem.task import Problem, Task
from hlopass.passes.lib.conv.target import Target

# The stored name of the candidate that leaves the op as it is.
ORIGINAL = "original"

# The stored name of each kind of axis.
_AXES = {"n": "batch", "g": "groups", "c": "input features", "f": "output features", "o": "outputs", "w": "taps"}


def stored_name(form: Form | None) -> str:
    """Return the name of a form in the tuning file. None stands for the op as it is."""
    if form is None:
        return ORIGINAL
    return "; ".join(STORED_NAMES[type(part).__name__](part) for part in (*form.transforms, form.lowering))


def op_key(task: Task, precision: str | None, target: Target) -> str:
    """Return the hash that identifies an op, and the options that bear on it, in the tuning file.

    `precision` is the op's `precision_config` as MLIR prints it, or None if it has none.
    """
    problem = task.problem
    op: dict[str, object] = {
        "windows": _windows(problem),
        "sizes": problem.shape("ngcf"),
        "axes": problem.orders,
        "types": (task.operand_type.name, task.result_type.name),
        "precision": precision,
        "options": (task.memory_limit, task.fast_math, task.in_loop),
        "as written": _windows(task.as_written) if task.as_written else None,
        "constant": (task.sparsity.terms, task.sparsity.picks) if task.sparsity else None,
    }
    # A trait enters the key only where it holds. A new trait can so be added without changing the keys of other ops.
    traits = {
        "reversed kernel": task.reversed_kernel,
        "kernels": target.is_native,
        # A form that won with low-precision products says nothing of its time with full-precision ones.
        "full products": target.precision(task) != task.precision,
    }
    op |= {name: True for name, holds in traits.items() if holds}
    return hashlib.sha256(repr(op).encode()).hexdigest()[:32]


def _windows(problem: Problem) -> list[tuple[int, ...]]:
    """Return the fields of each window, in their stored order."""
    return [
        (w.size, w.taps, w.stride, w.low, w.high, w.input_dilation, w.kernel_dilation, w.reversed)
        for w in problem.conv.windows
    ]


def _suffix(text: str, condition: object) -> str:
    """Return `text` if the condition holds, and else nothing."""
    return text if condition else ""


def _tile_loop(loop: Any) -> str:
    """Return a name such as `loop over the outputs of dimension 0 in 2s`."""
    # An axis is named by a letter for its kind, and then by its spatial dimension if it has one, as in `o0` or `n`.
    kind = loop.axis[0]
    dimension = loop.axis[1:]
    # A convolution sums over its input features and its taps, so the tiles of those are added up.
    verb = "sum" if kind in "cw" else "loop"
    return f"{verb} over the {_AXES[kind]}{_suffix(f' of dimension {dimension}', dimension)} in {loop.size}s"


def _dropped_dimension(drop: Any) -> str:
    """Return a name such as `dimension 1 joins the batch`."""
    # A dimension with one index that matters leaves the axis that it joins as long as it was.
    if len(drop.indices) == 1:
        return f"dimension {drop.dimension} is dropped"
    return f"dimension {drop.dimension} joins the {_AXES[drop.into]}"


def _product(name: str, lowering: Any) -> str:
    """Return a name such as `matrix product (taps in on 0+1, band of 16 on 1), taps innermost`.

    For each spatial dimension, `lowering.strategies` has "i" for im2col ("taps in"), "o" for col2im ("taps out") or "k"
    to keep the dimension, and `lowering.block_sizes` has the size of its Toeplitz blocks ("band"), or 0 for none.
    `lowering.minor` is the kind of the innermost axis. Its default, the input features, is not named.
    """
    block_sizes = "x".join(str(size) for size in lowering.block_sizes if size)
    dimensions = {
        "taps in": [d for d, strategy in enumerate(lowering.strategies) if strategy == "i"],
        "taps out": [d for d, strategy in enumerate(lowering.strategies) if strategy == "o"],
        f"band of {block_sizes}": [d for d, size in enumerate(lowering.block_sizes) if size],
    }
    steps = ", ".join(f"{step} on {'+'.join(map(str, dims))}" for step, dims in dimensions.items() if dims)
    minor = _suffix(f", {_AXES[lowering.minor]} innermost", lowering.minor != "c")
    return name + _suffix(f" ({steps})", steps) + minor


def _convolution(lowering: Any) -> str:
    """Return a name such as `2-D convolution (taps in on 0)`. Its rank is the number of kept ("k") dimensions."""
    return _product(f"{lowering.strategies.count('k')}-D convolution", lowering)


def _shifted_sum(lowering: Any) -> str:
    """Return a name such as `shifted multiply-adds, outputs innermost`."""
    # `terms` is set only if the sum leaves out the zeros of a constant kernel.
    sparse = _suffix(" of the non-zero taps", lowering.terms)
    return "shifted multiply-adds" + sparse + _suffix(", outputs innermost", lowering.minor == "o")


# For each transform and base lowering, the function that gives its stored name. A key is the name of a class in the
# code, and not the class itself, because this layer may not import the lowerings of `passes/lib/targets/`.
STORED_NAMES: dict[str, Callable[[Any], str]] = {
    # Transforms.
    "BlockDiagonal": lambda part: f"block-diagonal in {part.count}s",
    "BlockDiagonalGradient": lambda part: f"groups crossed in {part.count}s",
    "DropDimension": _dropped_dimension,
    "ReverseKernel": lambda part: "reverse the kernel",
    "SplitPhases": lambda part: f"phases of dimension {part.dimension}",
    "SwapOperands": lambda part: "operands swapped",
    "TileLoop": _tile_loop,
    "ToeplitzBlocks": lambda part: f"band of {part.block_size} on {part.dimension}",
    "ToeplitzGradient": lambda part: f"crossed band of {part.block_size} on {part.dimension}",
    # Base lowerings for any platform.
    "Fourier": lambda part: "FFT",
    "LibraryConvolution": _convolution,
    "Matmul": lambda part: _product("matrix product", part) + _suffix(", kernel transposed", part.transposes_kernel),
    "MultiplyReduce": lambda part: _product("multiply and reduce", part),
    "Patches": lambda part: "slices of the input",
    "ShiftedSum": _shifted_sum,
    "WideConvolution": _convolution,
    "Zeros": lambda part: "zeros, as no input is read",
    # Base lowerings that call generated kernels, from `passes/lib/targets/cpu/`.
    "DirectConvolution": lambda part: f"generated kernel, vectors along the {_AXES[part.vector]}",
    "DepthwiseConvolution": lambda _: "generated kernel, depthwise",
    "ImplicitGemm": lambda part: (
        "generated kernel, packed panels" + _suffix(", skipping the input's zeros", part.skips_zeros)
    ),
    "Winograd": lambda part: f"Winograd's algorithm at {'x'.join(map(str, part.points))} points, in generated kernels",
}
