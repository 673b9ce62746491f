"""Reading a module from text, bytecode or a StableHLO portable artifact."""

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
# MLIR's parser recurses for each bracket, and overflows the stack some thousands deep.
MAX_NESTING = 1000
# Shardy lists the devices of a mesh one by one.
MAX_DEVICES = 1 << 20
# Far beyond what Python's own limit on recursion lets JAX trace.
MAX_CALL_DEPTH = 10_000

_BYTECODE_MAGIC = b"ML\xefR"
_HLO_TEXT = re.compile(r"^\s*(HloModule\s|ENTRY\s)", re.MULTILINE)
_BRACKETS = re.compile(r'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"?|//.*|->|[<>]=|(?P<open>[(\[{<])|(?P<close>[)\]}>])')


def check_size(size: int, file: str) -> None:
    if size > MAX_BYTES:
        raise InputError.at(SourcePosition(file), f"the input is larger than the limit of {MAX_BYTES >> 30} GiB")


def decode(data: str | bytes, file: str) -> str | bytes:
    """Bytecode as it is, and text as a string with plain newlines."""
    check_size(len(data), file)
    if isinstance(data, bytes):
        if data.startswith(_BYTECODE_MAGIC):
            return data
        try:
            data = data.decode()
        except UnicodeDecodeError as error:
            position = _position(error.object[: error.start].decode(), file)
            raise InputError.at(position, "the input is neither UTF-8 text nor MLIR bytecode") from None
    text = data.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise InputError.at(SourcePosition(file), "the input is empty")
    if (at := text.find("\0")) >= 0:
        raise InputError.at(_position(text[:at], file), "the input holds a NUL byte: it is not UTF-8 text")
    return text


def parse(source: str | bytes, file: str, context: ir.Context) -> ir.Module:
    """The verified module in `source`, which came from `decode`."""
    try:
        with context, ir.Location.unknown():
            module = _parse_text(source, file) if isinstance(source, str) else _parse_bytecode(source, file)
    except ir.MLIRError as error:
        raise InputError(*from_error(error, file)) from None
    if device_count(module) > MAX_DEVICES:
        meshes = [op for op in module.body.operations if isinstance(op, sdy.MeshOp) and _mesh_size(op) > MAX_DEVICES]
        position = position_of((meshes or [module.operation])[0].location, file)
        raise InputError.at(position, f"the module is for more devices than the limit of {MAX_DEVICES}")
    _check_calls(module, file)
    return module


def _check_calls(module: ir.Module, file: str) -> None:
    graph, depths = CallGraph(module), dict[ir.OpView, int]()
    for function in graph.callers_first if len(graph.functions) > MAX_CALL_DEPTH else ():
        depths[function] = max((depths.get(holder, 0) + 1 for holder in graph.holders(function)), default=0)
        if depths[function] > MAX_CALL_DEPTH:
            message = f"calls are nested deeper than the limit of {MAX_CALL_DEPTH}"
            raise InputError.at(position_of(function.location, file), message)


def device_count(module: ir.Module) -> int:
    """The number of partitions that the module, or its largest mesh, states."""
    attributes = module.operation.attributes
    stated = attributes["mhlo.num_partitions"] if "mhlo.num_partitions" in attributes else None  # noqa: SIM401
    sizes = [_mesh_size(op) for op in module.body.operations if isinstance(op, sdy.MeshOp)]
    return max([1, *sizes, stated.value if isinstance(stated, ir.IntegerAttr) else 1])


def _mesh_size(mesh: ir.OpView) -> int:
    return math.prod(sdy.MeshAxisAttr(axis).size for axis in sdy.MeshAttr(mesh.mesh).axes)


def _parse_text(text: str, file: str) -> ir.Module:
    _check_nesting(text, file)
    try:
        module = ir.Module.parse(text)
    except ir.MLIRError:
        if hlo := _HLO_TEXT.search(text):
            raise InputError.at(
                _position(text[: hlo.start(1)], file),
                "this is HLO text, not StableHLO: in JAX, use lowered.as_text(), not compiled.as_text()",
            ) from None
        raise
    _name_locations(module, file)
    return module


def _parse_bytecode(data: bytes, file: str) -> ir.Module:
    """StableHLO's reader takes plain bytecode too. That of the bindings aborts on an error that is not UTF-8."""
    diagnostics: list[Diagnostic] = []

    def collect(reported: ir.Diagnostic) -> bool:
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
    depth = 0
    for token in _BRACKETS.finditer(text):
        if token.lastgroup == "close":
            depth = max(depth - 1, 0)
        elif token.lastgroup == "open" and (depth := depth + 1) > MAX_NESTING:
            position = _position(text[: token.start()], file)
            raise InputError.at(position, f"brackets are nested deeper than the limit of {MAX_NESTING}")


def _name_locations(module: ir.Module, file: str) -> None:
    """Puts the file's name into the locations, as the bindings cannot name text that is parsed from memory."""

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


def _position(before: str, file: str) -> SourcePosition:
    """The position of the character that follows the text `before`."""
    return SourcePosition(file, before.count("\n") + 1, len(before) - before.rfind("\n"))
