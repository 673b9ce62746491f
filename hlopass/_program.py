"""A JAX function with its arguments, lowered by stock JAX, for `explain` and `check`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir

from hlopass._hook import refuse_under_trace, state
from hlopass._jax_private import LoweredParts, lowering
from hlopass._rewrite import rewrite
from hlopass.dialect_utils.ir.modules import copy_module
from hlopass.passes.lib.manager.run import CompileContext, Remark
from hlopass.passes.lib.manager.runner import Pipeline


class TracedProgram:
    """The arrays among the arguments are traced. All else is static, so `function` may be jitted or not."""

    def __init__(self, caller: str, function: Callable[..., Any], args: Sequence[Any]) -> None:
        refuse_under_trace(caller)
        if not callable(function):
            raise TypeError(f"{caller} takes a function and then its arguments, not {type(function).__name__}")
        leaves, tree = jax.tree.flatten(args)
        self.arrays = [leaf for leaf in leaves if _is_array(leaf)]
        self.is_abstract = any(isinstance(array, jax.ShapeDtypeStruct) for array in self.arrays)

        def call(*arrays: Any) -> Any:
            traced = iter(arrays)
            return function(*jax.tree.unflatten(tree, [next(traced) if _is_array(leaf) else leaf for leaf in leaves]))

        call.__name__ = getattr(function, "__name__", caller)
        self.traced = jax.jit(call, keep_unused=True).trace(*self.arrays)

    def lower(self, platform: str | None = None) -> LoweredProgram:
        with state(None):
            return LoweredProgram(self.traced.lower(lowering_platforms=None if platform is None else (platform,)))


class LoweredProgram(LoweredParts):
    def __init__(self, lowered: jax.stages.Lowered) -> None:
        super().__init__(lowered)
        self.module: ir.Module = lowered.compiler_ir()
        if self.needs_shape_refinement:
            self.module = lowering.refine_polymorphic_shapes(self.module)
        self.output_paths = [path for path, _ in jax.tree.leaves_with_path(lowered.out_info)]

    def rewritten(self, pipeline: Pipeline, is_native: bool = True) -> tuple[ir.Module, list[Remark]]:
        """`is_native` says that it is meant for this process's own devices."""
        # JAX caches the module that it lowered, so the passes get a copy.
        module = copy_module(self.module)
        with state(None):
            return module, rewrite(pipeline, module, self.platforms, self.device_count, CompileContext(is_native))


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)
