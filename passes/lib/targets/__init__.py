"""The targets: what each platform cannot run, which forms it offers, and what those cost.

Each implements `Target` of `passes/lib/conv/target.py`. A pass gets its own from `target_of`, and asks it instead of
testing a platform's name: only this folder and the options may name a platform.

    cpu/         XLA:CPU, with and without generated kernels
    gpu/         XLA:GPU: CUDA, ROCm and oneAPI
    tpu/         XLA:TPU
    unknown.py   any other platform, on which no convolution is rewritten
"""

from hlopass.passes.lib.conv.target import Target
from hlopass.passes.lib.manager.run import Run
from hlopass.passes.lib.targets.cpu.target import Cpu
from hlopass.passes.lib.targets.gpu.target import Cuda, Gpu
from hlopass.passes.lib.targets.tpu.target import Tpu
from hlopass.passes.lib.targets.unknown import UnknownPlatform

_TARGETS = {target.platform: target for target in (Cpu(), Cuda(), Gpu("rocm", has_float64=True), Gpu("oneapi"), Tpu())}


def target_for(platform: str) -> Target:
    """Return the target for one of JAX's names of a platform. It assumes nothing about this machine."""
    return _TARGETS.get(platform) or UnknownPlatform(platform)


def target_of(run: Run) -> Target:
    """Return the target of a run. If this process compiles the module itself, the target knows the local devices."""
    target = target_for(run.platform)
    context = run._context
    return target.in_this_process(run.options.kernels, context.vector_bits) if context.is_native else target
