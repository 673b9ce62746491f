"""Fitting a cost model's weights: times as sums of counts, with the least relative error."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from importlib import resources

import numpy as np
from scipy.optimize import nnls

Counts = Mapping[str, float]


def fit(counts: Sequence[Counts], seconds: Sequence[float]) -> dict[str, float]:
    """Nanoseconds for each count. None is negative, so that the model stays sane on shapes far from those measured."""
    names = sorted({name for row in counts for name, count in row.items() if count})
    matrix, times = np.array([[row.get(name, 0.0) for name in names] for row in counts]), 1e9 * np.array(seconds)
    scale = times
    # Weighting by the geometric mean of the measured and the expected time treats twice and half alike.
    for _ in range(12):
        weighted = matrix / scale[:, None]
        norms = np.linalg.norm(weighted, axis=0)
        weights = nnls(weighted / norms, times / scale, maxiter=50_000)[0] / norms
        expected = np.maximum(matrix @ weights, 1)
        scale = np.sqrt(times * expected * np.maximum(1, abs(np.log(expected / times)) / 0.3))
    return {name: float(f"{weight:.4g}") for name, weight in zip(names, weights, strict=True) if weight}


def report(counts: Sequence[Counts], seconds: Sequence[float], weights: Counts, kinds: Sequence[str]) -> None:
    expected = [1e-9 * sum(weights.get(name, 0) * count for name, count in row.items()) for row in counts]
    ratios = np.array(expected) / seconds
    print("| Kind | Measurements | Expected over measured: 5% | 25% | Median | 75% | 95% |\n" + "|---" * 7 + "|")
    for kind in sorted(set(kinds)):
        own = ratios[np.array(kinds) == kind]
        print(f"| {kind} | {len(own)} |", *(f"{ratio:.2f} |" for ratio in np.percentile(own, [5, 25, 50, 75, 95])))


def write_weights(model: str, weights: Counts) -> None:
    path = resources.files("hlopass.passes.forms") / f"weights_{model}.json"
    path.write_text(json.dumps(dict(sorted(weights.items())), indent=1) + "\n", "utf-8")
