"""Fitting a cost model's weights: times as sums of counts, with the least relative error."""

from __future__ import annotations

import collections
import json
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from scipy.optimize import nnls

from hlopass.passes.conv.targets.weights import Weights

Counts = Mapping[str, float]


def total(counts: Iterable[tuple[str, float]]) -> Counts:
    summed: dict[str, float] = collections.defaultdict(float)
    for name, count in counts:
        summed[name] += count
    return summed


def expected_seconds(counts: Counts, weights: Counts) -> float:
    return 1e-9 * sum(weights.get(name, 0) * count for name, count in counts.items())


def fit(counts: Sequence[Counts], seconds: Sequence[float], floors: Counts | None = None) -> dict[str, float]:
    """Nanoseconds for each count. None is under its floor, or zero, so the model stays sane far from what it saw."""
    names = sorted({name for row in counts for name, count in row.items() if count})
    matrix, times = np.array([[row.get(name, 0.0) for name in names] for row in counts]), 1e9 * np.array(seconds)
    least, scale = np.array([(floors or {}).get(name, 0.0) for name in names]), times
    for _ in range(12):
        weighted = matrix / scale[:, None]
        norms = np.linalg.norm(weighted, axis=0)
        weights = least + nnls(weighted / norms, (times - matrix @ least) / scale, maxiter=50_000)[0] / norms
        expected = np.maximum(matrix @ weights, 1)
        # This scale treats twice and half alike, and gives less say to a time that is far off.
        scale = np.sqrt(times * expected * np.maximum(1, abs(np.log(expected / times)) / 0.3))
    return {name: float(f"{weight:.4g}") for name, weight in zip(names, weights, strict=True) if weight}


def report(counts: Sequence[Counts], seconds: Sequence[float], weights: Counts, kinds: Sequence[str]) -> None:
    expected = [expected_seconds(row, weights) for row in counts]
    ratios = np.array(expected) / seconds
    print("| Kind | Measurements | Expected over measured: 5% | 25% | Median | 75% | 95% |\n" + "|---" * 7 + "|")
    for kind in sorted(set(kinds)):
        own = ratios[np.array(kinds) == kind]
        print(f"| {kind} | {len(own)} |", *(f"{ratio:.2f} |" for ratio in np.percentile(own, [5, 25, 50, 75, 95])))


def write_weights(model: Weights, weights: Counts) -> None:
    model.file.write_text(json.dumps(dict(sorted(weights.items())), indent=1) + "\n", "utf-8")
