"""Measure what chains of layers that are bound by memory gain from running in tiles that fit a cache.

    taskset -c 0 python -m benchmarks.cpu.cache_tiles

The tiles are those of `peak_memory`. Each cell is the speed over the untiled program, with hlopass on both sides.
"""

from __future__ import annotations

import functools
from typing import Any

from benchmarks.cpu.networks import programs
from benchmarks.harness.timing import compiled, settle_allocator, shortest_times
from benchmarks.programs.architectures import Network

LIMITS_IN_MIB = 16, 4, 1


def inverted_residuals(net: Any, x: Any) -> Any:
    """Apply three of MobileNetV2's early blocks."""
    for _ in range(3):
        h = net.relu6(net.batch_norm(net.conv(x, 144, 1)))
        h = net.relu6(net.batch_norm(net.conv(h, 144, 3, groups=144)))
        x = x + net.batch_norm(net.conv(h, 24, 1))
    return x


def depthwise_filters(net: Any, x: Any) -> Any:
    """Apply six depthwise layers, whose tensors are no larger than the input."""
    for _ in range(6):
        x = net.relu(net.conv(x, 16, 3, groups=16, bias=True))
    return x


CHAINS = [
    Network(inverted_residuals, (1, 56, 56, 24)),
    Network(inverted_residuals, (4, 56, 56, 24)),
    Network(inverted_residuals, (32, 56, 56, 24)),
    Network(inverted_residuals, (1, 384, 384, 24)),
    Network(depthwise_filters, (1, 1024, 1024, 16)),
]


def main() -> None:
    """Print a row for each chain's inference, with a column for each limit that it does not fit untiled."""
    settle_allocator()
    titles = " | ".join(f"In {limit} MiB" for limit in LIMITS_IN_MIB)
    print(f"| Chain | Input | Untiled MiB | {titles} | Most added to compiling, s |\n|---|---{'|--:' * 5}|")
    for chain in CHAINS:
        _, infer, arguments = programs(chain)
        whole, whole_seconds = compiled(infer, arguments, strict=True)
        mib = whole.memory_analysis().temp_size_in_bytes / 2**20
        tiled = {limit: compiled(infer, arguments, peak_memory=limit << 20) for limit in LIMITS_IN_MIB if limit < mib}
        executables = {"whole": whole} | {limit: executable for limit, (executable, _) in tiled.items()}
        times = shortest_times({key: functools.partial(each, *arguments) for key, each in executables.items()}, 1.0)
        cells = " | ".join(f"{times['whole'] / times[limit]:.2f}" if limit in tiled else "" for limit in LIMITS_IN_MIB)
        added = max(seconds for _, seconds in tiled.values()) - whole_seconds
        shape = "x".join(map(str, chain.shape))
        print(f"| `{chain.architecture.__name__}` | {shape} | {mib:.0f} | {cells} | {added:.1f} |", flush=True)


if __name__ == "__main__":
    main()
