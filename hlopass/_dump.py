"""The `dump_to` option: the module around each pass, and a reproducer."""

from __future__ import annotations

import contextlib
import itertools
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from jax.extend.mlir import ir

from hlopass._diagnostics import InputError, SourcePosition
from hlopass.passes.lib.cpu.machine import Machine
from hlopass.passes.lib.cpu.runtime import loading
from hlopass.passes.lib.manager.pipeline import Step
from hlopass.passes.lib.manager.run import USUAL_RUNS, Run
from hlopass.passes.lib.manager.runner import Observer, Pipeline
from hlopass.passes.lib.targets import target_for, target_of


def dump_observers(pipeline: Pipeline, run: Run) -> list[Observer]:
    root = pipeline.options.dump_to
    return [] if root is None else [_Dump(Path(root), pipeline, run).observe]


class _Dump:
    """Writes one run of a pipeline into a folder of its own, made when the first pass starts."""

    def __init__(self, root: Path, pipeline: Pipeline, run: Run) -> None:
        self.root = root
        self.pipeline = pipeline
        self.run = run
        self.folder: Path | None = None
        self.numbers = itertools.count(1)

    @contextlib.contextmanager
    def observe(self, step: Step, module: ir.Module) -> Iterator[None]:
        number = next(self.numbers)
        if number == 1:
            self._write("reproducer.mlir", module, header=f"// RUN: hlopass-opt %s {shlex.join(self._flags())}\n\n")
        self._write(f"{number:02}-{step.name}.0-before.mlir", module)
        yield
        self._write(f"{number:02}-{step.name}.1-after.mlir", module)

    def _write(self, name: str, module: ir.Module, header: str = "") -> None:
        try:
            self.folder = self.folder or self._new_folder(module)
            (self.folder / name).write_text(header + module.operation.get_asm(enable_debug_info=True), encoding="utf-8")
        except OSError as error:
            raise InputError.at(SourcePosition(str(self.root)), f"cannot write the dump: {error.strerror}") from None

    def _new_folder(self, module: ir.Module) -> Path:
        attributes = module.operation.attributes
        name = ir.StringAttr(attributes["sym_name"]).value if "sym_name" in attributes else "module"
        stem = re.sub(r"\W", "_", name)[:100]
        self.root.mkdir(parents=True, exist_ok=True)
        number = len(list(self.root.iterdir()))
        while True:
            folder = self.root / f"{number:04}-{stem}-{self.run.platform}"
            # Other threads and processes may dump here too.
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                return folder
            number += 1

    def _flags(self) -> list[str]:
        options, steps = self.pipeline.options, self.pipeline.steps
        plugins = [step.registered.function for step in steps if step.registered and step.registered.is_plugin]
        files = dict.fromkeys(function.__code__.co_filename for function in plugins if hasattr(function, "__code__"))
        return [
            *(f"--load-pass-plugin={file}" for file in files),
            f"--platform={self.run.platform}",
            *self._destiny_flags(),
            *(["--fast-math"] if options.fast_math else []),
            *(["--tune"] if options.tune else []),
            *([] if options.memory_limit is None else [f"--memory-limit={options.memory_limit}"]),
            f"--pass-pipeline={','.join(str(step.entry) for step in steps)}",
        ]

    def _destiny_flags(self) -> Iterator[str]:
        destiny, target = self.run._context, target_of(self.run)
        if target.is_native and loading.start():
            yield from ("--kernels", f"--vector-bits={Machine.of(destiny.vector_bits).bits}")
            yield from ["--no-huge-pages"] * (not self.run.options.huge_pages)
        elif not target.is_native and target != target_for(self.run.platform):
            yield "--kernels"
        if destiny.runs != USUAL_RUNS:
            yield f"--runs={destiny.runs}"
