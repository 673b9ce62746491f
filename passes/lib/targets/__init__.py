"""What each platform refuses, which forms it offers, and at what price. No platform is named outside this folder."""

from hlopass.passes.lib.conv.target import Target
from hlopass.passes.lib.manager.run import Run
from hlopass.passes.lib.targets.cpu.target import Cpu
from hlopass.passes.lib.targets.gpu.target import Cuda, Gpu
from hlopass.passes.lib.targets.tpu.target import Tpu
from hlopass.passes.lib.targets.unpriced import Unpriced

_TARGETS = {target.platform: target for target in (Cpu(), Cuda(), Gpu("rocm", has_float64=True), Gpu("oneapi"), Tpu())}


def target_for(platform: str) -> Target:
    """The target for one of JAX's names of a platform."""
    return _TARGETS.get(platform) or Unpriced(platform)


def target_of(run: Run) -> Target:
    target, destiny = target_for(run.platform), run._context
    return target.in_this_process(run.options.kernels, destiny.vector_bits) if destiny.is_native else target
