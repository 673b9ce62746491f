"""Two real processes, joined by `jax.distributed` over loopback, run one partitioned program."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

NAMES = ["c_gradient", "per_example_gradient", "grouped_batch_gradient", "halo_4d_gradient"]

HOST = """
import functools, hashlib, json, sys
import jax
import numpy as np

address, index, report, *names = sys.argv[1:]
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
# Left to itself, Gloo listens on whatever address the host's name resolves to.
from jaxlib import _jax
_jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
jax.distributed.initialize(
    address, 2, int(index), coordinator_bind_address=address, cluster_detection_method="deactivate"
)
assert (jax.process_count(), jax.device_count()) == (2, 8)

import hlopass
from benchmarks.programs.sharded_convolutions import WORKLOADS

digests = {}
for name in names:
    workload = WORKLOADS[name]
    whole = workload.arguments()
    pairs = zip(whole, workload.shardings()[0])
    arguments = [jax.make_array_from_callback(x.shape, sharding, x.__getitem__) for x, sharding in pairs]
    with hlopass.enable(strict=True):
        lowered = workload.sharded().lower(*arguments)
    assert "sdy.manual_computation" in lowered.as_text()
    results = jax.tree.leaves(lowered.compile()(*arguments))
    for result, expected in zip(results, jax.tree.leaves(workload.unsharded()(*whole)), strict=True):
        assert len(result.addressable_shards) == 4
        for shard in result.addressable_shards:
            np.testing.assert_array_equal(shard.data, np.asarray(expected)[shard.index])
    digests[name] = hashlib.sha256(lowered.as_text().encode()).hexdigest()

from benchmarks.sharding.space.programs import PROGRAMS, mesh_of

program = PROGRAMS["lattice_4d"]
rng = np.random.default_rng(0)
whole = jax.tree.map(lambda like: rng.standard_normal(like.shape, "f") / 8, shapes := program.shapes(mesh_of()))
place = lambda x, like: jax.make_array_from_callback(x.shape, like.sharding, x.__getitem__)
arguments = jax.tree.map(place, whole, shapes)
with hlopass.enable(strict=True):
    lowered = program.plain().lower(*arguments)
    expected = jax.tree.leaves(program.plain()(*whole))
for result, wanted in zip(jax.tree.leaves(lowered.compile()(*arguments)), expected, strict=True):
    np.testing.assert_allclose(result.addressable_data(0), wanted, atol=1e-5 * np.abs(wanted).max())
digests["lattice_4d"] = hashlib.sha256(lowered.as_text().encode()).hexdigest()

# Stock's thumbnail is replicated, so each process can fetch it. One that stayed sharded would raise here.
tiles = jax.NamedSharding(mesh_of(), jax.P("x", "y"))
ones = jax.make_array_from_callback((64, 64), tiles, np.ones((64, 64), "f").__getitem__)
with hlopass.enable(strict=True):
    thumbnail = jax.jit(lambda u: jax.image.resize(u, (16, 16), "linear"))
    assert "sdy.manual_computation" in thumbnail.lower(ones).as_text()
    np.testing.assert_allclose(np.asarray(thumbnail(ones)), 1, rtol=1e-6)
# Gloo writes to the standard output at times of its own, so the answer goes to a file.
with open(report, "w") as file:
    json.dump(digests, file)
"""


@pytest.mark.slow
def test_two_processes_build_the_same_module_and_get_the_unsharded_result(monkeypatch, free_address, tmp_path):
    hosts = []
    try:
        for index in "01":
            monkeypatch.setenv("PYTHONHASHSEED", index)
            words = [sys.executable, "-c", HOST, free_address, index, tmp_path / index, *NAMES]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            hosts.append(subprocess.Popen(words, cwd=Path(__file__).parents[3], text=True, **pipes))
        outputs = [host.communicate(timeout=240) for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0], "\n".join(errors for _, errors in outputs)
    first, second = (json.loads((tmp_path / index).read_text()) for index in "01")
    assert list(first) == [*NAMES, "lattice_4d"]
    assert first == second
