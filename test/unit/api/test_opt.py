"""The flags of `hlopass-opt`, and `hlopass.optimize`, on valid input. test_bad_input.py has the invalid input."""

import os
import shlex
import subprocess
import sys

import pytest
import sine_passes  # noqa: F401
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters.mlir import make_ir_context

import hlopass
from hlopass._check import comparison

SINES = """\
func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
  %a = stablehlo.sine %x : tensor<2xf32>
  %b = stablehlo.sine %x : tensor<2xf32>
  %c = stablehlo.subtract %a, %b : tensor<2xf32>
  return %c : tensor<2xf32>
}
"""


def test_a_file_goes_to_a_file_that_keeps_its_mode_and_links(opt, tmp_path):
    (tmp_path / "in.mlir").write_text(SINES)
    (tmp_path / "in.mlir").chmod(0o640)
    (tmp_path / "link.mlir").symlink_to("in.mlir")
    assert opt("in.mlir", "--cse", "-o", "link.mlir") == (0, b"", "")
    assert (tmp_path / "in.mlir").read_text().count("stablehlo.sine") == 1
    assert (tmp_path / "in.mlir").stat().st_mode & 0o777 == 0o640
    assert sorted(os.listdir(tmp_path)) == ["in.mlir", "link.mlir"]


@pytest.mark.parametrize(
    ("flags", "remarks", "adds"),
    [
        ("--cse --sine-to-multiple", 1, 1),
        ("-sine-to-multiple -cse", 2, 1),
        ("--sine-to-multiple='times-over=3'", 2, 4),
        ("--pass-pipeline='builtin.module(func.func(cse), sine-to-multiple{times-over=4})'", 1, 3),
        ("-pass-pipeline 'builtin.module(canonicalize{max-iterations=2},sine-to-multiple,inline)'", 2, 2),
        ("--stablehlo-canonicalize-dynamism --sine-to-multiple --cse --skip=cse", 2, 2),
    ],
)
def test_our_passes_mix_with_those_of_jaxlib_in_order(flags, remarks, adds, opt):
    result = opt(*shlex.split(flags), "--remarks", stdin=SINES)
    assert (result.status, result.errors.count("remark"), result.text.count("stablehlo.add")) == (0, remarks, adds)


@pytest.mark.parametrize(
    "flags",
    [
        "--platform=cuda --fast-math --memory-limit 2KiB",
        "--hlopass-pipeline='platform=cuda fast-math=true memory-limit=2048'",
        "--pass-pipeline='builtin.module(hlopass-pipeline{platform=cuda fast-math memory-limit=2k})'",
    ],
)
def test_options_reach_the_passes(flags, opt):
    runs = []
    hlopass.register_pass("keep-run")(lambda module, run: runs.append(run))
    assert opt(*shlex.split(flags), "--keep-run", stdin=SINES).status == 0
    assert [(run.platform, run.options.fast_math, run.options.memory_limit) for run in runs] == [("cuda", True, 2048)]


def test_a_remark_has_its_place_its_pass_and_its_gain(opt):
    assert opt("--cse", "--sine-to-negate", stdin=SINES).errors == ""
    errors = opt("--cse", "--sine-to-negate", "--remarks", stdin=SINES).errors
    assert errors == "<stdin>:2:8: remark: sine-to-negate: swapped (expected gain 2.0x)\n"


@pytest.mark.parametrize(
    ("above", "below", "complaints"),
    [
        ("expected-remark @+1 {{swapped}}", "", []),
        ("expected-remark@below {{swapped}}", "", []),
        ("", "expected-remark @above {{swapped}}", []),
        ("", "expected-remark-re @-1 {{gain {{[0-9]+}}.0x}}", []),
        ("", "", ["3:8: error: unexpected remark"]),
        ("expected-error @+1 {{swapped}}", "", ["unexpected remark", '2:6: error: expected error "swapped" was not']),
        ("expected-remark {{swapped}}", "", ["unexpected remark", "was not produced"]),
        ("expected-remark-re @+1 {{a{{(}}b}}", "", ["invalid regular expression"]),
    ],
)
def test_verify_diagnostics(above, below, complaints, opt):
    lines = SINES.splitlines()
    text = "\n".join([lines[0], f"  // {above}", lines[1], f"  // {below}", *lines[2:]])
    result = opt("--cse", "--sine-to-negate", "--remarks", "--verify-diagnostics", stdin=text)
    assert result.status == bool(complaints)
    for complaint, line in zip(complaints, result.errors.splitlines(), strict=True):
        assert complaint in line


def test_split_pieces_keep_their_line_numbers_and_go_on_after_an_error(opt):
    result = opt("--split-input-file", stdin=f"{SINES}// -----\noops\n// -----\n{SINES}")
    assert result.status == 1
    assert result.errors.startswith("<stdin>:8:1: error: ")
    assert ["@main" in piece for piece in result.text.split("// -----")] == [True, False, True]


def test_printing_around_passes(opt):
    errors = opt("--sine-to-negate", "--cse", "--mlir-print-ir-before-all", "--mlir-print-ir-after-all", stdin=SINES)[2]
    dumps = [(dump.partition(" //")[0], dump.count("stablehlo.negate")) for dump in errors.split("IR Dump ")[1:]]
    assert dumps == [("Before sine-to-negate", 0), ("After sine-to-negate", 2), ("Before cse", 2), ("After cse", 1)]
    changes = opt("--cse", "--cse", "--mlir-print-ir-after=cse", "--mlir-print-ir-after-change", stdin=SINES).errors
    assert changes.count("IR Dump") == 1


def test_printing_flags(opt, tmp_path):
    (tmp_path / "in.mlir").write_text(SINES)
    assert '"stablehlo.sine"(%arg0)' in opt("in.mlir", "--mlir-print-op-generic").text
    assert 'loc("in.mlir":2:8)' in opt("in.mlir", "--sine-to-negate", "--mlir-print-debuginfo").text
    assert "loc(" not in opt("in.mlir", "--mlir-print-debuginfo=false").text
    report = opt("in.mlir", "--cse", "--sine-to-negate", "--mlir-timing").errors
    names = [line.split()[-1] for line in report.splitlines()[-5:]]
    assert names == ["Parser", "cse", "sine-to-negate", "Output", "Total"]


def portable_artifact():
    """Return `SINES` as a StableHLO portable artifact."""
    with make_ir_context():
        return stablehlo.serialize_portable_artifact(ir.Module.parse(SINES), stablehlo.get_minimum_version())


def test_bytecode_and_portable_artifacts_read_like_text(opt):
    expected = opt("--sine-to-negate", stdin=SINES)
    bytecode = opt("--emit-bytecode", stdin=SINES).output
    assert bytecode.startswith(b"ML\xefR")
    assert opt("--sine-to-negate", stdin=bytecode) == expected
    assert opt("--sine-to-negate", stdin=portable_artifact()) == expected


def test_optimize_takes_every_form_and_leaves_its_argument(opt):
    module = ir.Module.parse(SINES, make_ir_context())
    for source in [SINES, SINES.encode(), opt("--emit-bytecode", stdin=SINES).output, portable_artifact(), module]:
        result = hlopass.optimize(source, platform="cuda", passes="sine-by-platform")
        assert str(result).count("stablehlo.multiply") == 2
    assert str(module).count("stablehlo.sine") == 2
    with pytest.raises(ValueError, match="<module>:2:8: error: sines are not welcome"):
        hlopass.optimize(SINES, platform="cpu", passes="refuse-sines")


def test_check_runs_each_public_function(opt, monkeypatch):
    monkeypatch.setattr(comparison, "find_crashes", lambda *jobs: {})
    other = SINES.replace("@main", "@other").replace("subtract", "add")
    result = opt("--sine-to-negate", "--check", stdin=SINES + other)
    assert result.status == 1
    assert [line for line in result.errors.splitlines() if "error:" in line] == [
        "<stdin>:7:1: error: @other fails the check: WRONG: result 0 differs from the reference"
    ]
    assert opt("--cse", "--check", stdin=SINES + other).status == 0
    dynamic = opt("--check", stdin=SINES.replace("2xf32", "?xf32"))
    assert dynamic.errors == "<stdin>:1:1: error: cannot check @main: no input can be drawn for tensor<?xf32>\n"


def test_help_lists_the_passes_with_their_options(opt):
    result = opt("-help")
    assert result.status == 0
    assert '--sine-to-multiple="times-over=2"\n        Replace sin(x) by a multiple of x.' in result.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sine-to-negat", "did you mean 'sine-to-negate'?"),
        ("--canonicalise", "did you mean 'canonicalize'?"),
        ("--split-input-files", "did you mean 'split-input-file'?"),
        ("--sine-to-multiple=time-over=3", "has no option 'time-over'; did you mean 'times-over'?"),
        ("--sine-to-multiple=times-over=many", "takes an integer, not 'many'"),
        ("--hlopass-pipeline=platfrom=cpu", "did you mean 'platform'?"),
        ("--cse=depth=1", "no such option depth"),
        ("--platform=gpu", "choose one of cpu, cuda, rocm, oneapi, tpu"),
        ("--memory-limit=-1", "must be a size in bytes"),
        ("--pass-pipeline='builtin.module(cse'", "expected ',' or ')' at column 19"),
        ("--remarks=maybe", "takes true or false"),
        ("-o", "-o needs a value"),
        ("a.mlir b.mlir", "unrecognized arguments: b.mlir"),
    ],
)
def test_a_wrong_command_line_gets_one_line(flags, message, opt):
    status, output, errors = opt(*shlex.split(flags), stdin=SINES)
    assert (status, output, errors.count("\n")) == (1, b"", 1)
    assert errors.startswith("hlopass-opt: error: ")
    assert message in errors


def test_an_unsupported_jax_gets_one_line(command, tmp_path):
    (tmp_path / "jax.py").write_text('__version__ = "0.4.30"')
    for words in [["hlopass-opt"], ["python", "-m", "hlopass", "jax.py"]]:
        status, _, errors = command(*words, PYTHONPATH=str(tmp_path))
        assert (status, errors.count("\n")) == (1, 1)
        assert "error: hlopass needs JAX 0.10.2 or later, and found 0.4.30" in errors


def test_check_takes_shardys_collectives(opt):
    text = """sdy.mesh @mesh = <["a"=2]>
    func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
      %y = sdy.all_slice [{"a"}] %x out_sharding=<@mesh, [{"a"}]> : tensor<8xf32>
      return %y : tensor<8xf32>
    }"""
    result = opt("--hlopass-pipeline", "--check", stdin=text)
    assert "Reference: stock on cpu, unsharded" in result.errors
    assert result.status == 0 or ":2:5: error: @main fails the check" in result.errors


@pytest.mark.skipif(sys.platform != "linux", reason="only there does the work run in a child")
def test_the_worker_dies_with_a_killed_command(tmp_path):
    (tmp_path / "plugin.py").write_text("import sys; print('started', flush=True); sys.stdin.read(1)")
    (tmp_path / "in.mlir").write_text(SINES)
    words = ["hlopass-opt", "in.mlir", "--load-pass-plugin", "plugin.py", "-o", "out.mlir"]
    with subprocess.Popen(words, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as command:
        assert command.stdout.readline() == b"started\n"
        command.kill()
        command.wait()
        command.stdin.close()
        # This ends when the worker has gone too.
        command.stdout.read()
    assert not (tmp_path / "out.mlir").exists()
