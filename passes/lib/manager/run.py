"""What a pass is given beside its module, and what it leaves behind."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.conv.words import describe
from hlopass.dialect_utils.sharding.module_shardings import ModuleShardings
from hlopass.dialect_utils.sharding.propagation import ShardingRuleProvider
from hlopass.passes.lib.manager.options import ACCELERATORS, Options

# Of a function that the user compiles with `jit`.
USUAL_RUNS = 250
# In all runs together. A form takes about 0.1 s to plan and compile, and stock may be three times as fast as expected.
_LEAST_SECONDS, _LEAST_SELDOM_SECONDS = 5e-3, 0.3


class PassError(Exception):
    """The module is wrong at `op`, in a way that its author must mend."""

    def __init__(self, op: ir.OpView, message: str) -> None:
        super().__init__(message)
        self.location: ir.Location = op.location


@dataclass(frozen=True)
class Remark:
    pass_name: str
    op_name: str
    location: ir.Location
    message: str
    rewritten: bool
    gain: float | None = None
    operand_types: tuple[ir.Type, ...] = ()
    details: str = ""
    is_tunable: bool = False
    saved_seconds: float | None = None
    """The time that a cost model expects the rewrite to save in one run of the module. Reports rank by it."""


@dataclass(frozen=True)
class CompileContext:
    """What will become of a module."""

    is_native: bool = False
    """Whether this process will compile it, so that it may call generated kernels. Otherwise it stays portable."""
    runs: int = USUAL_RUNS
    """How often it is expected to run. The time to compile is spread over these runs."""
    vector_bits: int | None = None
    """The width of the kernels' vectors, if it is not to be this CPU's."""
    is_explained: bool = True
    """Whether anyone reads the remarks on what is left alone."""

    @staticmethod
    def is_worth(seconds: float, runs: int) -> bool:
        """Whether an op that takes this long, and runs so often, could gain enough to pay for planning it."""
        return seconds * runs >= (_LEAST_SECONDS if runs >= USUAL_RUNS else _LEAST_SELDOM_SECONDS)


@dataclass
class Run:
    """One run of a pipeline: the platform (such as `cpu`, `cuda` or `tpu`), the options, and the remarks so far."""

    platform: str
    options: Options = field(default_factory=Options)
    remarks: list[Remark] = field(default_factory=list)
    _pass_name: str = ""
    _context: CompileContext = field(default_factory=CompileContext)
    _saved_seconds: float = field(default=0.0, init=False, repr=False, compare=False)
    _shardings: dict[ShardingRuleProvider | None, ModuleShardings] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )
    _before_rewrite: Callable[[], object] = field(default=lambda: None, init=False, repr=False, compare=False)

    def rewrote(self, op: ir.OpView, message: str, gain: float | None = None) -> None:
        """Records what `op` becomes, and how many times faster that is expected to be. Call it before erasing `op`."""
        self._before_rewrite()
        self._shardings.clear()
        self._remark(op, message, True, gain)

    def left_alone(self, op: ir.OpView, reason: str) -> None:
        """Records why `op`, a near miss, stays as it is."""
        self._remark(op, reason, False, None)

    def _expect_saving(self, seconds: float) -> None:
        """Attach an expected saving, for one run of the module, to the remark that was just recorded."""
        self.remarks[-1] = replace(self.remarks[-1], saved_seconds=seconds)

    def _left_to_tuning(self, op: ir.OpView, reason: str) -> None:
        self._remark(op, reason, False, None, tunable=True)

    def _remark(self, op: ir.OpView, message: str, rewritten: bool, gain: float | None, tunable: bool = False) -> None:
        types = tuple(operand.type for operand in op.operands)
        details = describe(op) if isinstance(op, stablehlo.ConvolutionOp) else ""
        self.remarks.append(
            Remark(self._pass_name, op.operation.name, op.location, message, rewritten, gain, types, details, tunable)
        )


def shared_shardings(module: ir.Module, run: Run, rule: ShardingRuleProvider | None = None) -> ModuleShardings:
    """The analysis that the passes of a run share until one rewrites an op. It propagates on a clone of the module."""
    if rule not in run._shardings:
        run._shardings[rule] = ModuleShardings(module, rule, on_accelerator=run.platform in ACCELERATORS)
    return run._shardings[rule]
