"""A cost model's weights: a time is a weighted sum of counts."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable
from importlib import resources


class UnpricedWorkError(LookupError):
    """A form does work of a kind that the target's model was never fitted to."""


class Weights:
    """The `weights.json` of a package: nanoseconds for each count, which is named `kind` or `kind: detail`.

    A fit may give a detail no weight. A kind with none at all is an error, since it would be free, and would win.
    """

    def __init__(self, package: str) -> None:
        self.file = resources.files(package) / "weights.json"

    def seconds(self, counts: Iterable[tuple[str, float]]) -> float:
        nanoseconds = 0.0
        for name, count in counts:
            if name in self._values:
                nanoseconds += self._values[name] * count
            elif count and (kind := name.partition(":")[0]) not in self._kinds:
                raise UnpricedWorkError(f"the cost model has no price for '{kind}'")
        return 1e-9 * nanoseconds

    @functools.cached_property
    def _values(self) -> dict[str, float]:
        return json.loads(self.file.read_text("utf-8"))

    @functools.cached_property
    def _kinds(self) -> set[str]:
        return {name.partition(":")[0] for name in self._values}
