"""What `hlopass-opt` does with its input: read, run the passes, report, write."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence

from jax.extend.mlir import ir
from jax.interpreters.mlir import make_ir_context

from hlopass import _reader
from hlopass._check.devices import device_named
from hlopass._diagnostics import Diagnostic, InputError, SourcePosition, from_error, from_mlir, from_remark
from hlopass._dump import dump_observers
from hlopass._opt.arguments import compile_context_of, parse_arguments, resolve_arguments
from hlopass._opt.checking import check_functions, prepare_devices
from hlopass._opt.expectations import mismatches
from hlopass._opt.isolation import reading_deadline, run_isolated
from hlopass._opt.printing import ModulePrinter, PassTimer
from hlopass.dialect_utils.ir.modules import copy_module
from hlopass.dialect_utils.sharding.picture import draw_shardings
from hlopass.passes.lib.manager.run import PassError, Run
from hlopass.passes.lib.manager.runner import PassFailure, Pipeline

_SPLIT_MARKER = "// -----"


def run_command(words: Sequence[str], isolate: bool = False) -> int:
    """Runs `hlopass-opt` with the given command line, and returns its exit status."""

    def start() -> int:
        arguments = parse_arguments(words)
        file = "<stdin>" if arguments.input == "-" else arguments.input

        def work() -> int:
            return _reporting(lambda: _Invocation(arguments, file).run())

        return run_isolated(work, file) if isolate else work()

    return _reporting(start)


def _reporting(action: Callable[[], int]) -> int:
    try:
        return action()
    except (ValueError, OSError, MemoryError, ImportError) as error:
        print(error if isinstance(error, InputError) else f"hlopass-opt: error: {error}", file=sys.stderr)
        return 1


class _Invocation:
    def __init__(self, arguments: argparse.Namespace, file: str) -> None:
        self.device = None if arguments.compile_for is None else device_named(arguments.compile_for)
        self.checks = arguments.check or self.device
        if self.checks:
            prepare_devices()
        self.platform, options = resolve_arguments(arguments)
        self.pipeline, self.destiny = Pipeline.from_options(options), compile_context_of(arguments)
        self.arguments = arguments
        self.file = file
        self.printer = ModulePrinter(arguments)
        self.timer = PassTimer()

    def run(self) -> int:
        source = _reader.decode(self._read(), self.file)
        outputs = []
        failed = False
        for piece in _split(source) if self.arguments.split_input_file and isinstance(source, str) else [source]:
            diagnostics: list[Diagnostic] = []
            outputs.append(self._transform(piece, diagnostics))
            if self.arguments.verify_diagnostics:
                diagnostics = mismatches(piece if isinstance(piece, str) else "", self.file, diagnostics)
            for diagnostic in diagnostics:
                print(diagnostic, file=sys.stderr)
            failed |= any(diagnostic.severity == "error" for diagnostic in diagnostics)
        if self.arguments.mlir_timing:
            print(self.timer.report(), file=sys.stderr)

        output = f"{_SPLIT_MARKER}\n".encode().join(outputs)
        if self.arguments.output == "-":
            sys.stdout.flush()
            sys.stdout.buffer.write(output)
            sys.stdout.buffer.flush()
        elif not failed:
            _write_whole(self.arguments.output, output)
        return int(failed)

    def _read(self) -> bytes:
        try:
            if self.arguments.input == "-":
                return sys.stdin.buffer.read(_reader.MAX_BYTES + 1)
            _reader.check_size(os.path.getsize(self.file), self.file)
            with open(self.file, "rb") as stream:
                return stream.read(_reader.MAX_BYTES + 1)
        except OSError as error:
            raise InputError.at(SourcePosition(self.file), f"cannot read the input: {error.strerror}") from None

    def _transform(self, source: str | bytes, diagnostics: list[Diagnostic]) -> bytes:
        """The output for one input, empty if it fails."""
        arguments = self.arguments
        run = Run(self.platform, self.pipeline.options, _context=self.destiny)
        context = make_ir_context()
        context.allow_unregistered_dialects = arguments.allow_unregistered_dialect

        def collect(reported: ir.Diagnostic) -> bool:
            diagnostics.extend(from_mlir(reported, self.file))
            return True

        try:
            with context.attach_diagnostic_handler(collect):
                with self.timer.measure("Parser"), reading_deadline(source):
                    module = _reader.parse(source, self.file, context)
                original = copy_module(module) if self.checks else None
                observers = [*dump_observers(self.pipeline, run), self.printer.observe, self.timer.observe]
                self.pipeline.run(module, run, observers)
                if original is not None:
                    diagnostics += check_functions(original, module, run.platform, self.file, self.device)
                picture = draw_shardings(module) if arguments.print_shardings else ""
                with self.timer.measure("Output"):
                    if arguments.emit_bytecode:  # Bytecode has no comments.
                        print(picture, end="", file=sys.stderr)
                        return self.printer.serialize(module)
                    return picture.encode() + self.printer.serialize(module)
        except InputError as error:
            diagnostics += error.diagnostics
        except (PassError, PassFailure) as error:
            diagnostics += from_error(error, self.file)
        finally:
            if arguments.remarks:
                diagnostics[:0] = [from_remark(remark, self.file) for remark in run.remarks]
        return b""


def _split(text: str) -> Iterator[str]:
    """The pieces between the markers, each after as many newlines as keep its line numbers."""
    lines_before = 0
    for piece in re.split(rf"^[ \t]*{_SPLIT_MARKER}[ \t]*$", text, flags=re.MULTILINE):
        yield "\n" * lines_before + piece
        lines_before += piece.count("\n")


def _write_whole(path: str, data: bytes) -> None:
    """Replaces the file in one step, so that a failure leaves the old one."""
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            with open(path, "wb") as stream:
                stream.write(data)
            return
        target = os.path.realpath(path)
        with tempfile.TemporaryDirectory(dir=os.path.dirname(target), prefix=".hlopass-") as directory:
            draft = os.path.join(directory, "output")
            with open(draft, "wb") as stream:
                stream.write(data)
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            os.replace(draft, target)
    except OSError as error:
        raise InputError.at(SourcePosition(path), f"cannot write the output: {error.strerror}") from None
