"""Time a stencil's loop between two processes, with one wide halo every few trips.

python -m benchmarks.sharding.deep_halos
"""

from __future__ import annotations

import functools
import multiprocessing
import socket
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

import hlopass

SIDES = (64, 256, 1024, 2048)
DEPTHS = (1, 2, 4, 8)
TRIPS = 64
ROUNDS = 5


def diffused(u: jax.Array) -> jax.Array:
    """Apply a periodic five-point stencil many times."""

    def step(_: jax.Array, u: jax.Array) -> jax.Array:
        return 0.2 * (u + sum(jnp.roll(u, by, axis) for by in (1, -1) for axis in (0, 1)))

    return lax.fori_loop(0, TRIPS, step, u)


def host(address: str, index: int) -> None:
    """Run as one of the two processes. The first prints a row for each size of grid."""
    from jaxlib import _jax

    # Left to itself, Gloo listens on whatever address the host's name resolves to.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jax.distributed.initialize(
        address, 2, index, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("x",)), P("x"))
    for side in SIDES:
        u = jax.make_array_from_callback((side, side), rows, np.ones((side, side), "f").__getitem__)
        runs = []
        for depth in DEPTHS:
            with hlopass.enable(passes=f"default{{space-partition.halo-trips={depth}}}", strict=True):
                runs.append(jax.jit(diffused).lower(u).compile())
        times = np.full(len(runs), np.inf)
        for number, run in list(enumerate(runs)) * ROUNDS:
            start = time.perf_counter()
            run(u).block_until_ready()
            times[number] = min(times[number], time.perf_counter() - start)
        if not index:
            print(
                f"| {side} | {1e3 * times[0]:.1f} |", *(f"{times[0] / taken:.2f} |" for taken in times[1:]), flush=True
            )


def main() -> None:
    """Start the two processes on a free loopback port, and wait for them."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    print("| Side | Every trip, ms |", *(f"Gain with {depth} |" for depth in DEPTHS[1:]))
    print("|--:" * (len(DEPTHS) + 1) + "|", flush=True)
    hosts = [multiprocessing.get_context("spawn").Process(target=host, args=(address, index)) for index in range(2)]
    for action in ("start", "join"):
        for process in hosts:
            getattr(process, action)()


if __name__ == "__main__":
    main()
