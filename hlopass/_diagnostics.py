"""Format errors and remarks as a compiler does: `file:line:col: error: cause`.

`hlopass-opt` and `optimize` convert what MLIR and the passes report into `Diagnostic`s. The last two functions describe
the failures of XLA in one line, for `check` and the benchmarks.
"""

from __future__ import annotations

import re
import signal
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from jax.extend.mlir import ir

from hlopass.passes.lib.manager.run import PassError, Remark
from hlopass.passes.lib.manager.runner import PassFailure

# The file name that MLIR gives to text that it parses from memory.
IN_MEMORY = "-"


class SourcePosition(NamedTuple):
    """A place in a file. A fault that has no place of its own is reported at 1:1."""

    file: str
    line: int = 1
    column: int = 1

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


@dataclass(frozen=True)
class Diagnostic:
    """One message about a place in a file."""

    position: SourcePosition
    severity: str
    """`error`, `warning`, `remark` or `note`."""
    message: str

    def __str__(self) -> str:
        return f"{self.position}: {self.severity}: {self.message}"


class InputError(ValueError):
    """A file cannot be read or written, or the module in it is invalid. The message has a line for each diagnostic."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__("\n".join(map(str, diagnostics)))
        self.diagnostics = diagnostics

    @classmethod
    def at(cls, position: SourcePosition, message: str) -> InputError:
        """Build an error with a single diagnostic."""
        return cls(Diagnostic(position, "error", message))


def source_frames(location: ir.Location) -> Iterator[SourcePosition]:
    """Yield the places in files that a location holds, innermost call first."""
    pending = [location]
    while pending:
        location = pending.pop()
        if location.typeid == ir.FileLineColLoc.static_typeid:
            place = ir.FileLineColLoc(location)
            yield SourcePosition(place.filename, place.start_line, place.start_col)
        elif location.typeid == ir.NameLoc.static_typeid:
            pending.append(ir.NameLoc(location).child_loc)
        elif location.typeid == ir.CallSiteLoc.static_typeid:
            call = ir.CallSiteLoc(location)
            pending += [call.caller, call.callee]
        elif location.typeid == ir.FusedLoc.static_typeid:
            pending += reversed(ir.FusedLoc(location).locations)


def position_of(location: ir.Location, file: str) -> SourcePosition:
    """Return where to report `location`, which belongs to a module that was read from `file`."""
    position = next(source_frames(location), SourcePosition(file))
    if position.file == IN_MEMORY:
        position = position._replace(file=file)
    # An implicit module, and everything in bytecode, is at line 0.
    return position if position.line else SourcePosition(position.file)


def from_mlir(reported: ir.Diagnostic | ir.DiagnosticInfo, file: str) -> Iterator[Diagnostic]:
    """Convert a diagnostic of MLIR's and its notes, without the notes that dump the op or list the dialects."""
    yield Diagnostic(position_of(reported.location, file), reported.severity.name.lower(), reported.message.strip())
    for note in reported.notes:
        if not note.message.startswith(("see current operation", "Available dialects")):
            yield from from_mlir(note, file)


def from_error(error: ir.MLIRError | PassError | PassFailure, file: str) -> list[Diagnostic]:
    """Convert an exception from parsing `file`, or from running passes on it, into at least one diagnostic."""
    if isinstance(error, PassError):
        return [Diagnostic(position_of(error.location, file), "error", str(error))]
    if isinstance(error, PassFailure):
        return _from_pass_failure(error, file)
    return _mlir_diagnostics(error, file) or [Diagnostic(SourcePosition(file), "error", str(error))]


def _from_pass_failure(failure: PassFailure, file: str) -> list[Diagnostic]:
    """Report a failed pass at the op that MLIR complains of, if it does, and otherwise at the line of the pass."""
    in_pass = SourcePosition(*failure.source_line) if failure.source_line else None
    diagnostics = _mlir_diagnostics(failure.__cause__, file)
    if not diagnostics:
        return [Diagnostic(in_pass or SourcePosition(file), "error", failure.description)]
    first, *others = diagnostics
    diagnostics = [Diagnostic(first.position, "error", f"{first.message} (in the pass '{failure.pass_name}')"), *others]
    if in_pass:
        diagnostics.append(Diagnostic(in_pass, "note", f"the pass '{failure.pass_name}' is here"))
    return diagnostics


def _mlir_diagnostics(error: BaseException | None, file: str) -> list[Diagnostic]:
    """Return the diagnostics that an `MLIRError` carries. Any other exception has none."""
    reported = error.error_diagnostics if isinstance(error, ir.MLIRError) else ()
    return [diagnostic for each in reported for diagnostic in from_mlir(each, file)]


def from_remark(remark: Remark, file: str) -> Diagnostic:
    """Convert the remark of a pass, for `hlopass-opt --remarks`."""
    message = remark.message if remark.rewritten else f"left alone: {remark.message}"
    gain = "" if remark.gain is None else f" (expected gain {remark.gain:.1f}x)"
    return Diagnostic(position_of(remark.location, file), "remark", f"{remark.pass_name}: {message}{gain}")


def describe_crash(returncode: int, log: str = "") -> str:
    """Describe how a process ended, with the failed check or the LLVM error that its `log` reports, if there is one."""
    how = signal.strsignal(-returncode) if returncode < 0 else f"exit status {returncode}"
    # XLA logs a fatal error as `F0131 12:00:00.000000 1234 file.cc:56] Check failed: ...`.
    fatal = re.search(r"^F\d{4} [^\]]*\] (.*)|^(LLVM ERROR: .*)", log, re.MULTILINE)
    return f"crashed ({how}): {fatal[1] or fatal[2]}" if fatal else f"crashed ({how})"


def summarize_error(error: Exception) -> str:
    """Return the start of an error's message on one line. The errors of XLA go on to print whole modules."""
    return textwrap.shorten(str(error)[:2000], 240, placeholder=" ...") or type(error).__name__
