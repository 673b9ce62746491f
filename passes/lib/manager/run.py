"""`Run`, the second argument of every pass, and what it holds: the remarks, and the context of the compilation.

An entry point makes a `Run` for each module, and `runner.py` hands it to the passes in turn. A *remark* records that a
pass rewrote an op or left it alone, and why. `hlopass.explain` and `hlopass-opt --remarks` print the remarks. The
members of `Run` that start with an underscore are hidden from users' passes, but the runner and the built-in passes use
them.

A `Run` is one application of the pipeline. In `runs`, and in "one run of the module", a run is instead one execution of
the compiled program.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.typing import ArrayLike

from hlopass.dialect_utils.conv.roles import describe_convolution
from hlopass.dialect_utils.ir.copying import copy_module
from hlopass.dialect_utils.sharding.module_shardings import ModuleShardings
from hlopass.dialect_utils.sharding.propagation import ShardingRuleProvider
from hlopass.passes.lib.manager.options import ACCELERATORS, Options, format_bytes

# How often a function that the user compiles with `jit` is assumed to run. An eager op is assumed to run once.
USUAL_RUNS = 250
# An op is planned only if all its runs together take at least this many seconds. The second limit is for code that
# runs less often than usual, where each rewrite must repay its own compilation: a form takes about 0.1 s to plan and
# compile, and stock JAX may be three times as fast as the cost model expects.
_MIN_TOTAL_SECONDS = 5e-3
_MIN_TOTAL_SECONDS_IF_RARELY_RUN = 0.3

# Compiles a finished module for a platform, and returns its temporary bytes on one device, or None if it cannot.
MemoryMeasure = Callable[[ir.Module, str], int | None]


class PassError(Exception):
    """An error in the module itself, which the author of the program must mend, as opposed to a failure of the pass.

    A pass raises it with the op that is at fault, and the message is reported at that op's location.
    """

    def __init__(self, op: ir.OpView, message: str) -> None:
        super().__init__(message)
        self.location: ir.Location = op.location

    def __reduce__(self) -> tuple[object, ...]:
        # A pool of processes pickles a worker's exception. A location cannot leave its MLIR context, so it stays here.
        return type(self).__new__, (type(self), *self.args), {k: v for k, v in vars(self).items() if k != "location"}


@dataclass(frozen=True)
class MemoryFit:
    """How a program fares under the option `peak_memory`. All sizes are temporary bytes on one device."""

    limit: int
    untiled_bytes: int
    is_untiled_compiled: bool
    """Whether `untiled_bytes` is XLA's own figure, and not an estimate."""
    bytes: int
    """What the program takes as it will run, in tiles or not."""
    is_compiled: bool
    """Whether `bytes` is XLA's own figure."""
    passes: int
    """The number of loops over tiles."""
    work: float | None
    """The multiply-adds of the convolutions and products, over those without tiles. None if there are none."""

    @property
    def fits(self) -> bool:
        """Whether the program is within the limit."""
        return self.bytes <= self.limit

    def __str__(self) -> str:
        def size(count: int, *, is_compiled: bool) -> str:
            return f"{format_bytes(count)} ({'compiled' if is_compiled else 'estimated'})"

        verdict = f"{'fits' if self.fits else 'does not fit'} into peak_memory={format_bytes(self.limit)}"
        after = size(self.bytes, is_compiled=self.is_compiled)
        if not self.passes:
            return f"the program {verdict} without tiles: its temporaries take {after}"
        before = size(self.untiled_bytes, is_compiled=self.is_untiled_compiled)
        passes = "1 pass" if self.passes == 1 else f"{self.passes} passes"
        work = "" if self.work is None else f", for {self.work:.2f} times the multiply-adds"
        return f"the program {verdict} with {passes} over tiles: its temporaries go from {before} to {after}{work}"


@dataclass(frozen=True)
class Remark:
    """A record of what one pass decided about one op."""

    pass_name: str
    op_name: str
    """The op's full name, such as `stablehlo.convolution`."""
    location: ir.Location
    message: str
    """What the op became, or why it was left alone."""
    rewritten: bool
    """Whether the op was rewritten, as opposed to left alone."""
    gain: float | None = None
    """How many times faster the rewrite is expected to be, or None if the pass has no estimate."""
    operand_types: tuple[ir.Type, ...] = ()
    details: str = ""
    """For a convolution, its description in terms of its layer, such as `input gradient, stride 2`. Otherwise empty."""
    is_tunable: bool = False
    """Whether the op was left alone, but `tune=True` might find a faster form for it."""
    saved_seconds: float | None = None
    """The time that a cost model expects the rewrite to save in one run of the module. Reports rank by it."""
    is_warning: bool = False
    """Whether the user must be told even without asking for remarks."""
    memory: MemoryFit | None = None
    """The figures behind the one remark that sums up how the program fares under `peak_memory`."""


@dataclass(frozen=True)
class CompileContext:
    """How the module will be compiled and used, which decides what a pass may emit and how much effort is
    worthwhile.
    """

    is_native: bool = False
    """Whether this process will compile the module, so that it may call generated kernels. Otherwise it stays
    portable.
    """
    runs: int = USUAL_RUNS
    """How often the module is expected to run. The time to compile it is spread over these runs."""
    vector_bits: int | None = None
    """The width of the generated kernels' SIMD vectors, or None for that of this CPU."""
    is_explained: bool = True
    """Whether anyone will read the remarks. If not, a pass may skip work that only explains why an op is left alone."""
    hoisted_constants: Sequence[ArrayLike] = field(default=(), compare=False, repr=False)
    """The arrays that JAX passes for the arguments of `main` that are marked `jax.const`, if they are known."""
    measure_memory: MemoryMeasure | None = None
    """The compiler by which `space-tile` checks its plans, or None if it must rely on its estimate."""

    @staticmethod
    def is_worth_planning(seconds: float, runs: int) -> bool:
        """Return whether `seconds` in each of `runs` runs add up to enough to repay planning and compiling a
        rewrite.
        """
        threshold = _MIN_TOTAL_SECONDS if runs >= USUAL_RUNS else _MIN_TOTAL_SECONDS_IF_RARELY_RUN
        return seconds * runs >= threshold


@dataclass
class Run:
    """The state of one run of a pipeline on one module. A pass reads its settings here, and records what it decides."""

    platform: str
    """The platform that the module is compiled for: `cpu`, `cuda`, `rocm`, `oneapi` or `tpu`."""
    options: Options = field(default_factory=Options)
    """The options of the whole pipeline, such as `fast_math`."""
    remarks: list[Remark] = field(default_factory=list)
    """The remarks of all the passes so far, in order."""
    _pass_name: str = ""
    """The name of the pass that is running, which the runner sets."""
    _context: CompileContext = field(default_factory=CompileContext)
    _saved_seconds: float = field(default=0.0, init=False, repr=False, compare=False)
    """The total that the CPU rewrites accepted so far are expected to save. The profitability check keeps it."""
    _shardings: dict[ShardingRuleProvider | None, ModuleShardings] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )
    """The cache of `shared_shardings`."""
    # The default does nothing. It comes from a factory, since a function stored on the class would become a method.
    _before_rewrite: Callable[[], object] | None = field(default=None, init=False, repr=False, compare=False)
    """A callback that `rewrote` runs. The runner uses it to note the shardings of the program's arguments and results
    before the first edit.
    """
    _run_later_passes: Callable[[ir.Module, Run], object] | None = field(
        default=None, init=False, repr=False, compare=False
    )
    """Runs the passes that follow the current one on another module. The runner sets it."""

    def rewrote(self, op: ir.OpView, message: str, gain: float | None = None) -> None:
        """Record that the pass rewrites `op`, for `hlopass.explain` and `--remarks`. Call this before erasing `op`.

        `message` says what the op becomes. `gain` is how many times faster that is expected to be, if the pass has an
        estimate. `--remarks` prints it, and `explain` has it in its `rows`.
        """
        if self._before_rewrite is not None:
            self._before_rewrite()
        self._shardings.clear()
        self._remark(op, message, rewritten=True, gain=gain)

    def left_alone(self, op: ir.OpView, reason: str) -> None:
        """Record why `op` stays as it is. Use this for an op that a user might expect the pass to rewrite."""
        self._remark(op, reason, rewritten=False)

    def _warn(self, op: ir.OpView, message: str, location: ir.Location | None = None) -> None:
        """Record a warning about `op`, at `location` or else at the op's own. The entry point shows it."""
        where = op.location if location is None else location
        self.remarks.append(
            Remark(self._pass_name, op.operation.name, where, message, rewritten=False, is_warning=True)
        )

    def _report_memory(self, function: ir.OpView, fit: MemoryFit, *, rewritten: bool) -> None:
        """Record how the entry point `function` fares under `peak_memory`, and whether it is about to be rewritten."""
        (self.rewrote if rewritten else self.left_alone)(function, str(fit))
        self.remarks[-1] = replace(self.remarks[-1], memory=fit)

    def _compiled_memory(self, module: ir.Module, options: Options) -> int | None:
        """Return XLA's figure for the temporaries of `module`, once the later passes have run on it with `options`.

        The module does not change. The result is None if no compiler for the platform is at hand.
        """
        if self._context.measure_memory is None or self._run_later_passes is None:
            return None
        finished = copy_module(module)
        self._run_later_passes(finished, Run(self.platform, options, _context=self._context))
        return self._context.measure_memory(finished, self.platform)

    def _expect_saving(self, seconds: float) -> None:
        """Attach an expected saving, for one run of the module, to the remark that was just recorded."""
        self.remarks[-1] = replace(self.remarks[-1], saved_seconds=seconds)

    def _left_to_tuning(self, op: ir.OpView, reason: str) -> None:
        """Record that `op` stays as it is, though `tune=True` might find a faster form for it."""
        self._remark(op, reason, rewritten=False, tunable=True)

    def _remark(
        self, op: ir.OpView, message: str, *, rewritten: bool, gain: float | None = None, tunable: bool = False
    ) -> None:
        """Record a remark of the current pass. All that it needs of `op` is copied, since the op may soon be erased."""
        remark = Remark(
            pass_name=self._pass_name,
            op_name=op.operation.name,
            location=op.location,
            message=message,
            rewritten=rewritten,
            gain=gain,
            operand_types=tuple(operand.type for operand in op.operands),
            details=describe_convolution(op) if isinstance(op, stablehlo.ConvolutionOp) else "",
            is_tunable=tunable,
        )
        self.remarks.append(remark)


def shared_shardings(module: ir.Module, run: Run, rule: ShardingRuleProvider | None = None) -> ModuleShardings:
    """Return the module's sharding analysis, which all passes share until one of them records a rewrite.

    Sharing it saves time, because the analysis runs Shardy's propagation on a clone of the module. `rule` may give ops
    a custom sharding rule to propagate by, and each rule has an analysis of its own.
    """
    if rule not in run._shardings:
        run._shardings[rule] = ModuleShardings(module, rule, on_accelerator=run.platform in ACCELERATORS)
    return run._shardings[rule]
