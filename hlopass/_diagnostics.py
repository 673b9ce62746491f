"""Errors and remarks with their place in the source: `file:line:col: error: cause`."""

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
    file: str
    line: int = 1
    column: int = 1

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


@dataclass(frozen=True)
class Diagnostic:
    position: SourcePosition
    severity: str
    message: str

    def __str__(self) -> str:
        return f"{self.position}: {self.severity}: {self.message}"


class InputError(ValueError):
    """A module cannot be read, or is invalid."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__("\n".join(map(str, diagnostics)))
        self.diagnostics = diagnostics

    @classmethod
    def at(cls, position: SourcePosition, message: str) -> InputError:
        return cls(Diagnostic(position, "error", message))


def source_frames(location: ir.Location) -> Iterator[SourcePosition]:
    """The places in files that a location holds, innermost call first."""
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
    """Where to report `location`, of a module that was read from `file`."""
    position = next(source_frames(location), SourcePosition(file))
    if position.file == IN_MEMORY:
        position = position._replace(file=file)
    # An implicit module, and all that is in bytecode, is at line 0.
    return position if position.line else SourcePosition(position.file)


def from_mlir(reported: ir.Diagnostic | ir.DiagnosticInfo, file: str) -> Iterator[Diagnostic]:
    yield Diagnostic(position_of(reported.location, file), reported.severity.name.lower(), reported.message.strip())
    for note in reported.notes:
        if not note.message.startswith(("see current operation", "Available dialects")):
            yield from from_mlir(note, file)


def from_error(error: ir.MLIRError | PassError | PassFailure, file: str) -> list[Diagnostic]:
    if isinstance(error, PassError):
        return [Diagnostic(position_of(error.location, file), "error", str(error))]
    cause = error.__cause__ if isinstance(error, PassFailure) else error
    reported = cause.error_diagnostics if isinstance(cause, ir.MLIRError) else ()
    diagnostics = [diagnostic for one in reported for diagnostic in from_mlir(one, file)]
    if not diagnostics:
        return [Diagnostic(SourcePosition(file), "error", str(error))]
    if isinstance(error, PassFailure):
        first = diagnostics[0]
        diagnostics[0] = Diagnostic(first.position, "error", f"{first.message} (in the pass '{error.pass_name}')")
    return diagnostics


def from_remark(remark: Remark, file: str) -> Diagnostic:
    message = remark.message if remark.rewritten else f"left alone: {remark.message}"
    gain = "" if remark.gain is None else f" (expected gain {remark.gain:.1f}x)"
    return Diagnostic(position_of(remark.location, file), "remark", f"{remark.pass_name}: {message}{gain}")


def describe_crash(returncode: int, log: str = "") -> str:
    """How a process ended, with the failed check that its `log` reports, if any."""
    how = signal.strsignal(-returncode) if returncode < 0 else f"exit status {returncode}"
    check = re.search(r"^F\d{4} [^\]]*\] (.*)|^(LLVM ERROR: .*)", log, re.MULTILINE)
    return f"crashed ({how})" + (f": {check[1] or check[2]}" if check else "")


def summarize_error(error: Exception) -> str:
    """XLA's errors go on with whole modules."""
    return textwrap.shorten(str(error)[:2000], 240, placeholder=" ...") or type(error).__name__
