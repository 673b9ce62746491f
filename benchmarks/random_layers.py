"""Training steps of layers drawn at random, which the cost model was not fitted to: stock, default and tuned.

taskset -c 0 python -m benchmarks.random_layers --tune
"""

from __future__ import annotations

import argparse
import functools
import os
import statistics
import tempfile

import numpy as np

from benchmarks.draws import draw_layer
from benchmarks.timing import compiled, is_rewritten, settle_allocator, shortest_times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1000, help="the model is fitted with seeds below 100")
    parser.add_argument("--tune", action="store_true", help="also time tune=True, which takes several seconds a layer")
    args = parser.parse_args()
    settle_allocator()
    rng, rows = np.random.default_rng(args.seed), []
    print("| Layer | Stock, ms | Gain | Gain, tuned | Compile, s: stock / default |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HLOPASS_TUNING_FILE"] = os.path.join(folder, "tuning.json")
        for _ in range(args.count):
            layer = draw_layer(rng)
            arguments = layer.arguments()
            variants = {"stock": {}, "default": {"strict": True}, "tuned": {"strict": True, "tune": True}}
            # A module that is left as it was is stock's, and is not timed twice.
            built = {
                name: compiled(layer.step, arguments, **options)
                for name, options in list(variants.items())[: 2 + args.tune]
                if not options or name == "default" or is_rewritten(layer.step, arguments, **options)
            }
            compiling = built["stock"][1], built["default"][1]
            if not is_rewritten(layer.step, arguments, strict=True):
                del built["default"]
            times = shortest_times({name: functools.partial(own, *arguments) for name, (own, _) in built.items()}, 0.15)
            gain, tuned = (times["stock"] / times.get(name, times["stock"]) for name in ("default", "tuned"))
            rows.append((gain, tuned, "default" in built, compiling[1] <= 2 * compiling[0] + 1))
            cells = f"{times['stock'] * 1e3:.2f} | {gain:.2f} | {f'{tuned:.2f}' if args.tune else '-'}"
            print(f"| {layer} | {cells} | {compiling[0]:.2f} / {compiling[1]:.2f} |", flush=True)

    gains, tuned, rewritten, compiled_in_time = zip(*rows, strict=True)
    print(f"\n- {sum(rewritten)} of {len(rows)} layers are rewritten.")
    print(
        f"- Gain over stock: {statistics.geometric_mean(gains):.2f} in the geometric mean, {min(gains):.2f} at least."
    )
    print(f"- More than 10% slower than stock: {sum(gain < 1 / 1.1 for gain in gains)}.")
    print(f"- Compiled within twice stock's time plus a second: {sum(compiled_in_time)}.")
    if args.tune:
        ratio = statistics.geometric_mean(tuned) / statistics.geometric_mean(gains)
        print(f"- The default takes {ratio:.2f} times as long as tune=True, in the geometric mean.")


if __name__ == "__main__":
    main()
