"""`hlopass-opt` reports input that it cannot use with a file and a line, and its parsers survive fuzzed text."""

import os
import random
import re

import pytest
import sine_passes  # noqa: F401
from jax.interpreters.mlir import make_ir_context
from test_opt import SINES, portable_artifact

from hlopass import _reader
from hlopass._diagnostics import InputError
from hlopass._opt.expectations import mismatches
from hlopass.passes.lib.manager.options import parse_size
from hlopass.passes.lib.manager.syntax import parse_options, split_pipeline

HLO = "HloModule jit_f\n\nENTRY main {\n  ROOT x = f32[] parameter(0)\n}\n"
# For each case: the content of the file, and how the error starts after the file's name.
CASES = {
    "empty": (b"", "1:1: error: the input is empty"),
    "truncated": (SINES[:75], "2:"),
    "unknown dialect": (SINES.replace("stablehlo.subtract", "torch.sub"), "4:8: error: Dialect `torch' not found"),
    "invalid": (SINES.replace("-> tensor<2xf32>", "-> tensor<3xf32>"), "5:3: error: type of return operand"),
    "HLO": (HLO, "1:1: error: this is HLO text"),
    "UTF-16": (SINES.encode("utf-16"), "1:1: error: the input is neither UTF-8 text nor MLIR bytecode"),
    "Latin-1": (b"\n// caf\xe9", "2:7: error: the input is neither UTF-8"),
    "NUL": (SINES + "\0garbage", "7:1: error: the input holds a NUL byte"),
    "truncated bytecode": (portable_artifact()[:90], "1:1: error: "),
    "bytecode with a name that is not UTF-8": (
        portable_artifact().replace(b"sine_v", b"sin\xff_v"),
        "1:1: error: ",
    ),
    "deep": ("module attributes {a.b = " + "[" * 100_000, "1:1025: error: brackets are nested deeper than the limit"),
    "devices": ('\nsdy.mesh @m = <["a"=65536, "b"=65536]>', "2:1: error: the module is for more devices"),
    "sharding": (
        'sdy.mesh @m = <["a"=2]>\nfunc.func private @f(tensor<2xf32> {sdy.sharding = #sdy.sharding<@m, [{"z"}]>})',
        "2:1: error: ",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_bad_input_gets_a_located_error_and_stays_as_it_was(case, opt, tmp_path):
    content, message = CASES[case]
    data = content if isinstance(content, bytes) else content.encode()
    (tmp_path / "in.mlir").write_bytes(data)
    status, output, errors = opt("in.mlir", "--hlopass-pipeline", "-o", "in.mlir")
    assert (status, output) == (1, b"")
    assert errors.startswith(f"in.mlir:{message}")
    assert (tmp_path / "in.mlir").read_bytes() == data


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.mlir"], "missing.mlir:1:1: error: cannot read the input: No such file or directory"),
        (["."], ".:1:1: error: cannot read the input: Is a directory"),
        (["-o", "no/out.mlir"], "no/out.mlir:1:1: error: cannot write the output: No such file or directory"),
        (["--refuse-sines"], "<stdin>:2:8: error: sines are not welcome"),
        (["--fail-half-way"], ":1: error: the pass 'fail-half-way' failed: KeyError: 'no luck'"),
        (["--break-types"], "(in the pass 'break-types')"),
        (["--load-pass-plugin", "missing.py"], "missing.py:1:1: error: cannot load the pass plugin"),
    ],
)
def test_a_missing_file_or_a_failing_pass_gets_a_located_error(words, message, opt):
    status, output, errors = opt(*words, stdin=SINES)
    assert (status, output) == (1, b"")
    assert message in errors


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("helper(module)", "mine.py:3:1: error: the pass 'mine' failed: AttributeError"),
        ("sine_passes.break_types(module, run)", "mine.py:4:1: note: the pass 'mine' is here"),
    ],
    ids=["raises", "leaves the module invalid"],
)
def test_a_fault_in_a_users_pass_names_its_file_and_line(body, message, opt, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import hlopass, sine_passes\n"
        "def helper(module):\n"
        "    return module.functions\n"
        "@hlopass.register_pass('mine')\n"
        f"def mine(module, run): {body}\n"
    )
    status, output, errors = opt("--load-pass-plugin=mine.py", "--mine", stdin=SINES)
    assert (status, output) == (1, b"")
    assert message in errors


def test_a_huge_file_is_refused_unread(opt, tmp_path):
    (tmp_path / "huge.mlir").touch()
    os.truncate(tmp_path / "huge.mlir", _reader.MAX_BYTES + 1)
    assert "larger than the limit of 2 GiB" in opt("huge.mlir").errors


def test_nesting_just_under_the_limit_is_read(opt):
    depth = _reader.MAX_NESTING - 1
    assert opt(stdin=f'module attributes {{a.b = {"[" * depth}"[{{"{"]" * depth}}} {{}} // (((').status == 0


def test_a_crash_in_mlir_becomes_an_error(command, tmp_path):
    (tmp_path / "in.mlir").write_text(SINES)
    (tmp_path / "crash.py").write_text('import os, hlopass\nhlopass.register_pass("crash")(lambda m, r: os.abort())')
    status, _, errors = command("hlopass-opt", "in.mlir", "--load-pass-plugin=crash.py", "--crash", "-o", "in.mlir")
    assert status == 1
    assert errors.startswith("in.mlir:1:1: error: MLIR crashed (Aborted)")
    assert (tmp_path / "in.mlir").read_text() == SINES


@pytest.mark.slow
def test_a_reader_that_hangs_becomes_an_error(command, tmp_path):
    (tmp_path / "in.bc").write_bytes(portable_artifact())
    (tmp_path / "hang.py").write_text(
        "import itertools, hlopass._reader as r\nr._parse_bytecode = lambda *_: all(itertools.repeat(1))"
    )
    result = command("hlopass-opt", "in.bc", "--load-pass-plugin=hang.py")
    assert result == (1, b"", "in.bc:1:1: error: the bytecode is damaged: reading it does not end\n")


@pytest.mark.parametrize(
    "save",
    [lambda t: t.replace("\n", "\r\n"), lambda t: t.replace("\n", "\r"), lambda t: "\ufeff" + t, str.rstrip],
    ids=["CRLF", "CR", "byte-order mark", "no last newline"],
)
def test_files_as_people_save_them(save, opt):
    text = f"// Two pieces.\n{SINES}// -----\n{SINES}"
    flags = ["--split-input-file", "--sine-to-negate", "--remarks", "--mlir-print-debuginfo"]
    clean = opt(*flags, stdin=text)
    assert clean.errors.count("remark") == 4
    assert opt(*flags, stdin=save(text)) == clean


def mutations(sample, count):
    """Yield `count` copies of the text `sample`, each with a few random insertions and deletions."""
    generator = random.Random(0)
    pieces = [*"{}()<>[]\"'=,@-+. \n\\\0\ufeffé9", "{{", "}}", "9" * 5000, "->", "//"]
    for _ in range(count):
        text = sample
        for _ in range(generator.randint(1, 4)):
            start = generator.randrange(len(text) + 1)
            insert = generator.choice(["", generator.choice(pieces), text[generator.randrange(len(text) + 1) :][:9]])
            text = text[:start] + insert + text[start + generator.choice([0, 1, 5]) :]
        yield text


def test_fuzzed_pipelines_are_refused_or_read_back_alike():
    accepted = 0
    for text in mutations("builtin.module(a{x=1 y='}'}, func.func(b,c{z={1,2}}),d)", 3000):
        try:
            entries = split_pipeline(text)
        except ValueError as error:
            assert re.search(r"expected .* at column \d+$", str(error))
        else:
            accepted += 1
            assert split_pipeline(f"builtin.module({','.join(map(str, entries))})") == entries
    assert 100 < accepted < 2900


def test_fuzzed_options_are_refused_by_name_or_well_typed():
    types = {"n": int, "on": bool, "names": tuple[str, ...], "size": int | None}
    for text in mutations("n=3 on names='a,b' size=none", 2000):
        try:
            values = parse_options(text, types, "the owner")
        except ValueError as error:
            assert "the owner" in str(error)
        else:
            assert all(isinstance(value, tuple if name == "names" else types[name]) for name, value in values.items())
    for text in mutations("1.5e3 MiB", 2000):
        try:
            assert parse_size(text) >= 0
        except ValueError as error:
            assert "must be a size" in str(error)


@pytest.mark.filterwarnings("ignore:Possible:FutureWarning")
def test_fuzzed_expectations_give_located_errors():
    for text in mutations("// expected-error-re @+1 {{a {{[0-9]{2}x}} b}}\n// expected-note @below {{c}}\n", 2000):
        assert all(error.position.file == "f" for error in mismatches(text, "f", []))


def test_fuzzed_text_is_read_or_gets_a_located_error():
    context = make_ir_context()
    for text in mutations(SINES, 1000):
        try:
            assert _reader.parse(_reader.decode(text.encode(), "f"), "f", context).operation.verify()
        except InputError as error:
            assert re.match(r"f:\d+:\d+: error: ", str(error))
