"""Fitting a cost model's weights, and judging the fit.

A model predicts a time as a weighted sum of counts of work. The fit is a non-negative least squares of the relative
errors. A *contest* is one op with the measured times of several ways to compute it, which are its *entries*.
"""

from __future__ import annotations

import collections
import itertools
import json
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls

from benchmarks.fit.records import Contest, Entry
from hlopass.passes.lib.conv.weights import Weights

Counts = Mapping[str, float]


def total(counts: Iterable[tuple[str, float]]) -> Counts:
    """Add up the counts that have the same name."""
    summed: dict[str, float] = collections.defaultdict(float)
    for name, count in counts:
        summed[name] += count
    return summed


def expected_seconds(counts: Counts, weights: Counts) -> float:
    """Return the time that weights, in nanoseconds, predict for some counts."""
    return 1e-9 * sum(weights.get(name, 0) * count for name, count in counts.items())


def fit(counts: Sequence[Counts], seconds: Sequence[float], floors: Counts | None = None) -> dict[str, float]:
    """Return the nanoseconds for each count that best predict the measured `seconds`.

    No weight is negative or under its floor, so the model stays sane far from what it was fitted to. The fit is
    repeated with each row rescaled by the previous prediction.
    """
    names = sorted({name for row in counts for name, count in row.items() if count})
    matrix = np.array([[row.get(name, 0.0) for name in names] for row in counts])
    times = 1e9 * np.array(seconds)
    least = np.array([(floors or {}).get(name, 0.0) for name in names])
    scale = times
    for _ in range(12):
        weighted = matrix / scale[:, None]
        norms = np.linalg.norm(weighted, axis=0)
        weights = least + nnls(weighted / norms, (times - matrix @ least) / scale, maxiter=50_000)[0] / norms
        expected = np.maximum(matrix @ weights, 1)
        # This scale treats twice and half alike, and gives less say to a time that is far off.
        scale = np.sqrt(times * expected * np.maximum(1, abs(np.log(expected / times)) / 0.3))
    return {name: float(f"{weight:.4g}") for name, weight in zip(names, weights, strict=True) if weight}


def report(ratios: Sequence[tuple[str, float]]) -> None:
    """Print, for each kind of entry, the percentiles of the predicted time over the measured one."""
    print("| Kind | Entries | Expected over true: 5% | 25% | Median | 75% | 95% |\n|---" + "|--:" * 6 + "|")
    for kind in sorted({kind for kind, _ in ratios}):
        of_kind = [ratio for other, ratio in ratios if other == kind]
        print(
            f"| {kind} | {len(of_kind)} |", *(f"{ratio:.2f} |" for ratio in np.percentile(of_kind, [5, 25, 50, 75, 95]))
        )


def write_weights(model: Weights, weights: Counts) -> None:
    """Replace a model's `weights.json`."""
    model.file.write_text(json.dumps(dict(sorted(weights.items())), indent=1) + "\n", "utf-8")


@dataclass(frozen=True)
class Ranking:
    """How well a model orders the entries of some contests."""

    right: int
    """The number of pairs that the model puts in their measured order."""
    pairs: int
    """The number of pairs of entries whose measured times are 25% apart or more."""
    losses: dict[str, float]
    """For each contest, the measured time of the model's choice over that of the fastest entry."""

    @staticmethod
    def of(contests: Iterable[Contest], expected: Callable[[Contest, Entry], float]) -> Ranking:
        """Compare the order of each contest's measured times with that of the `expected` ones."""
        right = 0
        pairs = 0
        losses = {}
        for contest in contests:
            times = [(expected(contest, entry), entry.seconds) for entry in contest.entries]
            for (guess, seconds), (other_guess, other_seconds) in itertools.permutations(times, 2):
                if seconds * 1.25 <= other_seconds:
                    pairs = pairs + 1
                    right = right + (guess < other_guess)
            if len(times) > 1:
                losses[f"{contest.name}, {contest.source}"] = min(times)[1] / min(seconds for _, seconds in times)
        return Ranking(right, pairs, losses)

    @property
    def mean_loss(self) -> float:
        """The geometric mean of the losses."""
        return statistics.geometric_mean(self.losses.values())

    def __str__(self) -> str:
        return (
            f"{self.right} of {self.pairs} pairs in the measured order; the fastest chosen in "
            f"{sum(loss == 1 for loss in self.losses.values())} of {len(self.losses)} contests; the choice takes "
            f"{self.mean_loss:.2f} times the best in the geometric mean, and {max(self.losses.values()):.2f} at worst"
        )
