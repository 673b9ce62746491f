"""Read a module from text, bytecode or a StableHLO portable artifact, for `hlopass-opt` and `optimize`.

Callers use `decode` and then `parse`. Input that would crash MLIR or exhaust memory is refused first, by the limits
below. Every fault is raised as an `InputError` with a line and a column, which are 1:1 if it has no place of its own.
"""

from __future__ import annotations

import contextlib
import math
import re

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo

from hlopass._diagnostics import IN_MEMORY, Diagnostic, InputError, SourcePosition, from_error, from_mlir, position_of
from hlopass.dialect_utils.ir.call_graph import CallGraph

# XLA cannot compile a larger module: its protocol buffers stop there.
MAX_BYTES = 2 << 30
# MLIR's parser recurses for each bracket, and overflows the stack some thousands of brackets deep.
MAX_NESTING = 1000
# Shardy lists the devices of a mesh one by one, so a huge mesh would exhaust memory.
MAX_DEVICES = 1 << 20
# This is far deeper than Python's own limit on recursion lets JAX trace.
MAX_CALL_DEPTH = 10_000

_BYTECODE_MAGIC = b"ML\xefR"
_HLO_TEXT = re.compile(r"^\s*(HloModule\s|ENTRY\s)", re.MULTILINE)
# This finds opening and closing brackets. It first matches, and so skips, what may contain a bracket that does not
# nest: a string, a comment, an arrow and a comparison.
_BRACKETS = re.compile(r'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"?|//.*|->|[<>]=|(?P<open>[(\[{<])|(?P<close>[)\]}>])')


def check_size(size: int, file: str) -> None:
    """Raise if an input of `size` bytes is over the limit."""
    if size > MAX_BYTES:
        raise InputError.at(SourcePosition(file), f"the input is larger than the limit of {MAX_BYTES >> 30} GiB")


def decode(data: str | bytes, file: str) -> str | bytes:
    r"""Return bytecode unchanged, and text as a string with `\n` for line ends and no byte-order mark.

    `file` is the name to use in errors.
    """
    check_size(len(data), file)
    if isinstance(data, bytes):
        if data.startswith(_BYTECODE_MAGIC):
            return data
        try:
            data = data.decode()
        except UnicodeDecodeError as error:
            position = _position_after(error.object[: error.start].decode(), file)
            raise InputError.at(position, "the input is neither UTF-8 text nor MLIR bytecode") from None
    text = data.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise InputError.at(SourcePosition(file), "the input is empty")
    if (nul_index := text.find("\0")) >= 0:
        raise InputError.at(_position_after(text[:nul_index], file), "the input holds a NUL byte: it is not UTF-8 text")
    return text


def parse(source: str | bytes, file: str, context: ir.Context) -> ir.Module:
    """Parse and verify the module in `source`, which came from `decode`, and check it against the limits."""
    try:
        with context, ir.Location.unknown():
            module = _parse_text(source, file) if isinstance(source, str) else _parse_bytecode(source, file)
    except ir.MLIRError as error:
        raise InputError(*from_error(error, file)) from None
    if device_count(module) > MAX_DEVICES:
        meshes = [op for op in module.body.operations if isinstance(op, sdy.MeshOp) and _mesh_size(op) > MAX_DEVICES]
        # If no mesh is too large, the module's own `mhlo.num_partitions` is.
        at_fault = meshes[0] if meshes else module.operation
        position = position_of(at_fault.location, file)
        raise InputError.at(position, f"the module is for more devices than the limit of {MAX_DEVICES}")
    _check_call_depth(module, file)
    return module


def _check_call_depth(module: ir.Module, file: str) -> None:
    """Raise if some chain of calls is longer than the limit."""
    graph = CallGraph(module)
    if len(graph.functions) <= MAX_CALL_DEPTH:
        return
    depths: dict[ir.OpView, int] = {}
    for function in graph.callers_first:
        depths[function] = max((depths.get(caller, 0) + 1 for caller in graph.calling_functions(function)), default=0)
        if depths[function] > MAX_CALL_DEPTH:
            message = f"calls are nested deeper than the limit of {MAX_CALL_DEPTH}"
            raise InputError.at(position_of(function.location, file), message)


def device_count(module: ir.Module) -> int:
    """Return how many devices the module is for: its stated number of partitions or its largest mesh, and at
    least 1.
    """
    attributes = module.operation.attributes
    stated = attributes["mhlo.num_partitions"] if "mhlo.num_partitions" in attributes else None  # noqa: SIM401
    sizes = [_mesh_size(op) for op in module.body.operations if isinstance(op, sdy.MeshOp)]
    return max([1, *sizes, stated.value if isinstance(stated, ir.IntegerAttr) else 1])


def _mesh_size(mesh: ir.OpView) -> int:
    """Return the number of devices of an `sdy.mesh` op."""
    return math.prod(sdy.MeshAxisAttr(axis).size for axis in sdy.MeshAttr(mesh.mesh).axes)


def _parse_text(text: str, file: str) -> ir.Module:
    """Parse MLIR text. HLO text is a common mistake, so it gets a message of its own."""
    _check_nesting(text, file)
    try:
        module = ir.Module.parse(text)
    except ir.MLIRError:
        if hlo := _HLO_TEXT.search(text):
            raise InputError.at(
                _position_after(text[: hlo.start(1)], file),
                "this is HLO text, not StableHLO: in JAX, use lowered.as_text(), not compiled.as_text()",
            ) from None
        raise
    _name_locations(module, file)
    return module


def _parse_bytecode(data: bytes, file: str) -> ir.Module:
    """Parse bytecode or a portable artifact.

    StableHLO's reader takes both. The reader of MLIR's bindings is not used, because it aborts the process if an error
    message is not valid UTF-8.
    """
    diagnostics: list[Diagnostic] = []

    def collect(reported: ir.Diagnostic) -> bool:
        """Keep a diagnostic, unless it is unreadable or is the generic summary. True tells MLIR that it is handled."""
        with contextlib.suppress(RuntimeError, UnicodeDecodeError):
            if not reported.message.startswith("failed to deserialize portable artifact"):
                diagnostics.extend(from_mlir(reported, file))
        return True

    with ir.Context.current.attach_diagnostic_handler(collect):
        try:
            return stablehlo.deserialize_portable_artifact(ir.Context.current, data)
        except (ValueError, MemoryError):
            damaged = Diagnostic(SourcePosition(file), "error", "the bytecode is damaged")
            raise InputError(*diagnostics or [damaged]) from None


def _check_nesting(text: str, file: str) -> None:
    """Raise if brackets are nested so deeply that MLIR's parser could overflow the stack."""
    depth = 0
    for token in _BRACKETS.finditer(text):
        if token.lastgroup == "close":
            depth = max(depth - 1, 0)
        elif token.lastgroup == "open":
            depth += 1
        if depth > MAX_NESTING:
            position = _position_after(text[: token.start()], file)
            raise InputError.at(position, f"brackets are nested deeper than the limit of {MAX_NESTING}")


def _name_locations(module: ir.Module, file: str) -> None:
    """Put the file's name into the locations, since the bindings cannot name text that they parse from memory."""

    def named(location: ir.Location) -> ir.Location:
        if isinstance(location, ir.FileLineColLoc) and location.filename == IN_MEMORY:
            return ir.Location.file(file, location.start_line, location.start_col)
        return location

    def visit(op: ir.Operation) -> ir.WalkResult:
        op.location = named(op.location)
        for region in op.regions:
            for block in region.blocks:
                for argument in block.arguments:
                    argument.set_location(named(argument.location))
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)


def _position_after(before: str, file: str) -> SourcePosition:
    r"""Return the position of the character that follows the text `before`: line 2, column 3 for `"abc\nde"`."""
    return SourcePosition(file, before.count("\n") + 1, len(before) - before.rfind("\n"))
