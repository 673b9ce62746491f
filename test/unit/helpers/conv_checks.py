"""Helpers that run convolutions through the passes, starting from a JAX function or from the text of a module."""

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
    """Return the text of a module with one convolution. It is written without the builder that the passes use."""

    def labels(order, names):
        return "[" + ", ".join(str(names[index]) for index in np.argsort(order)) + "]"

    spatial = range(conv.rank)
    windows = conv.windows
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


def rewrite(text, platform, context=None, **options):
    """Run the pipeline on a module's text. Return the new module, and the remark of each op that was rewritten."""
    module = ir.Module.parse(text, make_ir_context())
    run = Run(platform, Options(**options), _context=context or CompileContext())
    Pipeline.from_options(run.options).run(module, run)
    return module, [remark.message for remark in run.remarks if remark.rewritten]


def execute(module, *inputs):
    """Compile a module for the CPU, run it, and return its first result."""
    device = jax.devices()[0]
    compiled = device.client.compile_and_load(str(module), [device], backend.get_compile_options(1, 1))
    with jax.enable_x64():
        return np.asarray(compiled.execute(jax.device_put(list(inputs), device))[0])


def convolutions(module):
    """Return the module's convolution ops."""
    return find_ops(module, stablehlo.ConvolutionOp)


def highest_rank(module):
    """Return the most spatial dimensions of any convolution in the module, or 0 if it has none."""
    return max(map(spatial_rank, convolutions(module)), default=0)


def as_function(conv, layout):
    """Return a JAX function of the input and the kernel that computes this convolution. No window may be reversed."""

    def spec(order):
        return order[0], order[-1], *order[1:-1]

    kernel_spec = layout.kernel[-1], layout.kernel[-2], *layout.kernel[:-2]
    windows = conv.windows
    batch_groups = conv.groups if layout.batch_grouped else 1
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
    """Lower `fn` with hlopass enabled, in strict mode, and by default without generated kernels."""
    with hlopass.enable(strict=True, kernels=kernels, **options):
        return jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,))


def rewrites(fn, *args, platform="cpu", **options):
    """Return the remarks of the ops of `fn` that the passes rewrite."""
    return rewrite(jax.jit(fn).lower(*args).as_text(), platform, **options)[1]


def rewritten(fn, *args, platform="cpu", **options):
    """Check that the passes change `fn`, and return its result. The module of any platform is run on the CPU."""
    lowered = lower(fn, *args, platform=platform, **options)
    assert lowered.as_text() != jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,)).as_text()
    return lowered.compile()(*args)


def whole_numbers(*shapes, dtype=np.float32, seed=0):
    """Return an array of each shape, of small whole numbers, whose sums are exact in any order."""
    rng = np.random.default_rng(seed)
    return [rng.integers(-2, 3, shape).astype(dtype) for shape in shapes]
