"""Time the training steps of random layers, to which no cost model was fitted.

taskset -c 0 python -m benchmarks.cpu.random_layers
"""

from __future__ import annotations

import argparse
import functools
import os
import statistics
import tempfile

import numpy as np

from benchmarks.harness.timing import compiled, settle_allocator, shortest_times
from benchmarks.programs.draws import draw_layer

VARIANTS = {
    "stock": {},
    "kernels=False": {"strict": True, "kernels": False},
    "default": {"strict": True},
    "tune=True": {"strict": True, "tune": True},
}


def main() -> None:
    """Print a row for each layer, and then the default's speed over each other variant."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1000, help="the models are fitted with seeds below 100")
    parser.add_argument("--tune", action="store_true", help="also time tune=True, which takes several seconds a layer")
    args = parser.parse_args()
    settle_allocator()
    rng = np.random.default_rng(args.seed)
    rows = []
    delays = []
    names = list(VARIANTS)[: 3 + args.tune]
    print(f"| Layer | Step, ms: {' / '.join(names)} | Compile, s |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HLOPASS_TUNING_FILE"] = os.path.join(folder, "tuning.json")
        for _ in range(args.count):
            layer = draw_layer(rng)
            arguments = layer.arguments()
            built = {name: compiled(layer.step, arguments, **VARIANTS[name]) for name in names}
            steps = {name: functools.partial(executable, *arguments) for name, (executable, _) in built.items()}
            rows.append(shortest_times(steps, 0.06, slow_seconds=0.1))
            delays.append(built["default"][1] - built["stock"][1])
            times = " / ".join(f"{rows[-1][name] * 1e3:.2f}" for name in names)
            print(
                f"| {layer} | {times} | {' / '.join(f'{compiling:.2f}' for _, compiling in built.values())} |",
                flush=True,
            )
    print()
    for name in (name for name in names if name != "default"):
        gains = [row[name] / row["default"] for row in rows]
        print(
            f"- The default is {statistics.geometric_mean(gains):.2f} times as fast as {name} in the geometric mean, "
            f"and {min(gains):.2f} at least. It is over 10% slower on {sum(gain < 1 / 1.1 for gain in gains)}."
        )
    print(
        f"- It compiles in {statistics.median(delays):.2f} s more than stock in the median, {max(delays):.2f} at most."
    )


if __name__ == "__main__":
    main()
