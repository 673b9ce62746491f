"""The fitted weights of a linear cost model, in which a time is a weighted sum of counts.

A target's `cost.py` produces the counts, and the commands in `benchmarks/fit/` fit the weights to measured times.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable
from importlib import resources


class UnknownWorkError(LookupError):
    """A form does work of a kind that the target's model was never fitted to."""


class Weights:
    """A JSON file of a package: nanoseconds for each count, whose name is `kind` or `kind: detail`.

    A fit may give a detail no weight. A kind with no weight at all is an error, since its work would seem free and its
    form would always win.
    """

    def __init__(self, package: str, name: str = "weights.json") -> None:
        self.file = resources.files(package) / name

    def seconds(self, counts: Iterable[tuple[str, float]]) -> float:
        """Return the weighted sum of the counts, in seconds."""
        nanoseconds = 0.0
        for name, count in counts:
            if name in self._values:
                nanoseconds += self._values[name] * count
            elif count and (kind := name.partition(":")[0]) not in self._kinds:
                raise UnknownWorkError(f"the cost model has no weight for '{kind}'")
        return 1e-9 * nanoseconds

    @functools.cached_property
    def _values(self) -> dict[str, float]:
        """The weight of each count. The file is read on first use."""
        return json.loads(self.file.read_text("utf-8"))

    @functools.cached_property
    def _kinds(self) -> set[str]:
        """The kinds that have at least one weight."""
        return {name.partition(":")[0] for name in self._values}
