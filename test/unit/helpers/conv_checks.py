"""Running convolutions through the passes, from JAX and as modules."""

import jax
import numpy as np
import reference
from jax import lax
from jax.extend import backend
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters.mlir import make_ir_context

import hlopass
from hlopass.dialect_utils import find_ops
from hlopass.passes.lib.conv.rewrite.read import spatial_rank
from hlopass.passes.lib.manager.options import Options
from hlopass.passes.lib.manager.run import CompileContext, Run
from hlopass.passes.lib.manager.runner import Pipeline

TYPES = {"float32": "f32", "float64": "f64", "float16": "f16", "bfloat16": "bf16", "bool": "i1"}
TYPES |= {"complex64": "complex<f32>", "complex128": "complex<f64>", "float8_e4m3fn": "f8E4M3FN"}
TYPES |= {f"{sign}int{bits}": f"{sign}i{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}


def module_text(conv, layout, dtype="float32", result_dtype=None):
    """One op, written without the builder that the passes use."""

    def labels(order, names):
        return "[" + ", ".join(str(names[index]) for index in np.argsort(order)) + "]"

    spatial, windows = range(conv.rank), conv.windows
    numbers = (
        f"{labels(layout.input, ['b', *spatial, 'f'])}x{labels(layout.kernel, [*spatial, 'i', 'o'])}"
        f"->{labels(layout.result, ['b', *spatial, 'f'])}"
    )
    window = (
        f"stride = {[w.stride for w in windows]}, pad = {[[w.low, w.high] for w in windows]}, "
        f"lhs_dilate = {[w.input_dilation for w in windows]}, rhs_dilate = {[w.kernel_dilation for w in windows]}, "
        f"reverse = {str([bool(w.reversed) for w in windows]).lower()}"
    )
    dtypes = dtype, dtype, result_dtype or dtype
    x, kernel, y = (
        f"tensor<{''.join(f'{size}x' for size in shape)}{TYPES[dtype_name]}>"
        for shape, dtype_name in zip(reference.shapes(conv, layout), dtypes, strict=True)
    )
    batch_groups = conv.groups if layout.batch_grouped else 1
    return f"""func.func @main(%x: {x}, %k: {kernel}) -> {y} {{
      %y = stablehlo.convolution(%x, %k) dim_numbers = {numbers}, window = {{{window if windows else ""}}}
        {{batch_group_count = {batch_groups}, feature_group_count = {conv.groups // batch_groups}}}
        : ({x}, {kernel}) -> {y}
      return %y : {y}
    }}"""


def rewrite(text, platform, destiny=None, **options):
    """The module after the passes, and what they rewrote."""
    module, run = (
        ir.Module.parse(text, make_ir_context()),
        Run(platform, Options(**options), _context=destiny or CompileContext()),
    )
    Pipeline.from_options(run.options).run(module, run)
    return module, [remark.message for remark in run.remarks if remark.rewritten]


def execute(module, *inputs):
    device = jax.devices()[0]
    compiled = device.client.compile_and_load(str(module), [device], backend.get_compile_options(1, 1))
    with jax.enable_x64():
        return np.asarray(compiled.execute(jax.device_put(list(inputs), device))[0])


def convolutions(module):
    return find_ops(module, stablehlo.ConvolutionOp)


def highest_rank(module):
    return max(map(spatial_rank, convolutions(module)), default=0)


def as_function(conv, layout):
    def spec(order):
        return order[0], order[-1], *order[1:-1]

    kernel_spec = layout.kernel[-1], layout.kernel[-2], *layout.kernel[:-2]
    windows, batch_groups = conv.windows, conv.groups if layout.batch_grouped else 1
    return lambda x, kernel: lax.conv_general_dilated(
        x,
        kernel,
        [w.stride for w in windows],
        [(w.low, w.high) for w in windows],
        [w.input_dilation for w in windows],
        [w.kernel_dilation for w in windows],
        lax.ConvDimensionNumbers(spec(layout.input), kernel_spec, spec(layout.result)),
        conv.groups // batch_groups,
        batch_groups,
    )


def lower(fn, *args, platform="cpu", kernels=False, **options):
    with hlopass.enable(strict=True, kernels=kernels, **options):
        return jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,))


def rewrites(fn, *args, platform="cpu", **options):
    """What the passes say of the ops of `fn` that they rewrite."""
    return rewrite(jax.jit(fn).lower(*args).as_text(), platform, **options)[1]


def rewritten(fn, *args, platform="cpu", **options):
    """The result of `fn`, once the passes are seen to have changed it. Any platform's module runs on CPU."""
    lowered = lower(fn, *args, platform=platform, **options)
    assert lowered.as_text() != jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,)).as_text()
    return lowered.compile()(*args)


def whole_numbers(*shapes, dtype=np.float32, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(-2, 3, shape).astype(dtype) for shape in shapes]
