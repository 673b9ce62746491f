"""Fits the GPU cost model to the recorded measurements, and shows how it ranks the forms.

python -m benchmarks.fit_gpu    # writes passes/conv/targets/gpu/weights.json
"""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Sequence

from benchmarks.fitting import Counts, expected_seconds, fit, total, write_weights
from benchmarks.gpu_measurements import Measurement, measurements, ranking
from hlopass.passes.conv.targets.gpu import cost

# Nanoseconds that no fit may go under: the measured 359 TFLOP/s of a large matrix product, and an H200's 4.8 TB/s.
FLOORS = {"dot": 2 / 359e3, "convolution": 2 / 359e3, "read elements": 4 / 4.8e3, "moved elements": 4 / 4.8e3}
FLOORS["kernels"] = 3000


def counts_of(measurement: Measurement) -> Counts:
    parts = (cost.form_counts(task, form) if form else cost.stock_counts(task) for task, form in measurement.ops)
    return total([*itertools.chain(*parts), ("call", 1)])


def summary(found: Sequence[Measurement], expected: Sequence[float]) -> str:
    right, pairs, losses = ranking(found, expected)
    return (
        f"{right} of {pairs} pairs in the measured order; the fastest form chosen in "
        f"{sum(loss == 1 for loss in losses.values())} of {len(losses)} contests; the choice takes "
        f"{statistics.geometric_mean(losses.values()):.2f} times the best (geometric mean), "
        f"{max(losses.values()):.2f} at worst"
    )


def main() -> None:
    found = list(measurements())
    counts, times = [counts_of(m) for m in found], [m.seconds for m in found]
    weights = fit(counts, times, FLOORS)
    expected = [expected_seconds(row, weights) for row in counts]
    print("| Contest | Form | Measured, ms | Model, ms |\n|---|---|---|---|")
    for m, guess in sorted(zip(found, expected, strict=True), key=lambda pair: (pair[0].contest, pair[0].seconds)):
        print(f"| {m.contest} | {m.name} | {m.seconds * 1e3:.2f} | {guess * 1e3:.2f} |")
    print(f"\nFitted to all: {summary(found, expected)}.")

    held_out = []
    for m, row in zip(found, counts, strict=True):
        others = [index for index, other in enumerate(found) if other.contest != m.contest]
        held_out.append(expected_seconds(row, fit([counts[i] for i in others], [times[i] for i in others], FLOORS)))
    print(f"Each contest left out of the fit in turn: {summary(found, held_out)}.")
    weights.pop("call", None)
    write_weights(cost.WEIGHTS, weights)


if __name__ == "__main__":
    main()
