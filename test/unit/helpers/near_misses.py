"""A helper for testing *near misses*.

A near miss is a program that is almost what a rewrite takes, and that the rewrite would get wrong without one of its
checks.
"""

import jax
import numpy as np
from jax.extend import backend
from jax.extend.mlir import ir
from jax.interpreters.mlir import make_ir_context

from hlopass.passes.lib.manager.options import Options
from hlopass.passes.lib.manager.run import CompileContext, Run
from hlopass.passes.lib.manager.runner import Pipeline


def _results(module, args):
    """Compile a module, or its text, for the CPU, and return all its results."""
    device = jax.devices()[0]
    compiled = device.client.compile_and_load(str(module), [device], backend.get_compile_options(1, 1))
    return jax.device_get(compiled.execute(jax.device_put(list(args), device)))


def assert_values_kept(fn, *args, edit=None, signs=False, kernels=True, **options):
    """Assert that the passes change no result of `fn`, and return the remarks of the ops that they rewrote.

    `edit` changes the module's text first, to make one that JAX does not write. With `signs`, the signs of zeros must
    be kept too.
    """
    text = jax.jit(fn, keep_unused=True).lower(*args).as_text()
    if edit:
        assert edit(text) != text
        text = edit(text)
    module = ir.Module.parse(text, make_ir_context())
    run = Run("cpu", Options(**options), _context=CompileContext(kernels))
    Pipeline.from_options(run.options).for_jax(1).run(module, run)
    for ours, stock in zip(_results(module, args), _results(text, args), strict=True):
        np.testing.assert_array_equal(ours, stock, strict=True)
        if signs:
            np.testing.assert_array_equal(np.signbit(ours) & (ours == 0), np.signbit(stock) & (stock == 0))
    return [remark.message for remark in run.remarks if remark.rewritten]
