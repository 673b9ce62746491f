"""What each platform refuses, which forms it offers, and at what price. No platform is named outside this folder."""

from hlopass.passes.conv.targets.cpu.target import Cpu
from hlopass.passes.conv.targets.gpu.target import Cuda, Gpu
from hlopass.passes.conv.targets.target import Target
from hlopass.passes.conv.targets.tpu.target import Tpu
from hlopass.passes.conv.targets.unpriced import Unpriced
from hlopass.passes.manager.run import Run

_TARGETS = {target.platform: target for target in (Cpu(), Cuda(), Gpu("rocm"), Gpu("oneapi"), Tpu())}


def target_for(platform: str) -> Target:
    """The target for one of JAX's names of a platform."""
    return _TARGETS.get(platform) or Unpriced(platform)


def target_of(run: Run) -> Target:
    target = target_for(run.platform)
    return target.in_this_process(run.options.kernels) if run._destiny.is_native else target
