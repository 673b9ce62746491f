"""Compiling for devices that the machine lacks. A test that does so is skipped if that compiler is not installed."""

import contextlib

import jax
import pytest

import hlopass
from hlopass._check.child import ChildFailure
from hlopass._check.devices import DEVICES
from hlopass._check.execute import CompileJob


def needs(device):
    reason = DEVICES[device].why_missing
    return pytest.mark.skipif(reason is not None, reason=str(reason))


def job(device, fn, *args, **options):
    """With options, hlopass is on."""
    platform = DEVICES[device].platform
    with hlopass.enable(**options) if options else contextlib.nullcontext(), jax.enable_x64(_is_wide(args)):
        traced = (fn if hasattr(fn, "trace") else jax.jit(fn)).trace(*args)
        return CompileJob.from_module(traced.lower(lowering_platforms=(platform,)).compiler_ir(), platform)


def compiled(device, jobs):
    """For a dict of jobs, a dict of what the compiler made of them."""
    results = DEVICES[device].compile(jobs.values())
    return {name: results[job] for name, job in jobs.items()}


def stock_and_ours(device, programs, **options):
    """For a dict of (function, *arguments), a dict of pairs. Ours must compile; stock's is None if it does not."""
    stock = compiled(device, {name: job(device, *program) for name, program in programs.items()})
    ours = compiled(device, {name: job(device, *program, strict=True, **options) for name, program in programs.items()})
    assert not {name: result for name, result in ours.items() if isinstance(result, ChildFailure)}
    return {name: (None if isinstance(stock[name], ChildFailure) else stock[name], ours[name]) for name in programs}


def _is_wide(args):
    return any(str(leaf.dtype) in ("float64", "int64", "complex128") for leaf in jax.tree.leaves(args))
