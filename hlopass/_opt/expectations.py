"""`--verify-diagnostics`: matching diagnostics with the `// expected-error @+1 {{text}}` comments of a file."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from hlopass._diagnostics import Diagnostic, InputError, SourcePosition

_EXPECTATION = re.compile(
    r"expected-(?P<severity>error|warning|remark|note)(?P<regex>-re)? *"
    r"(?:@(?P<where>[+-]\d{1,9}|above|below|unknown))? *\{\{(?P<text>.*)\}\}"
)


@dataclass(frozen=True)
class _Expectation:
    written_at: SourcePosition
    line: int | None
    severity: str
    text: str
    pattern: re.Pattern[str]

    def matches(self, diagnostic: Diagnostic) -> bool:
        file, line, _ = diagnostic.position
        here = self.line is None or (file, line) == (self.written_at.file, self.line)
        return here and diagnostic.severity == self.severity and bool(self.pattern.search(diagnostic.message))


def mismatches(text: str, file: str, diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    """One error for each diagnostic that `text` does not expect, and for each that it expects in vain."""
    try:
        expectations = list(_expectations(text, file))
    except InputError as error:
        return list(error.diagnostics)
    met = set()
    errors = []
    for diagnostic in diagnostics:
        matching = {expectation for expectation in expectations if expectation.matches(diagnostic)}
        met |= matching
        if not matching:
            message = f"unexpected {diagnostic.severity}: {diagnostic.message}"
            errors.append(Diagnostic(diagnostic.position, "error", message))
    for expectation in expectations:
        if expectation not in met:
            message = f'expected {expectation.severity} "{expectation.text}" was not produced'
            errors.append(Diagnostic(expectation.written_at, "error", message))
    return errors


def _expectations(text: str, file: str) -> Iterator[_Expectation]:
    lines = enumerate(text.split("\n"), start=1)
    comments = {number: comment for number, line in lines if (comment := _EXPECTATION.search(line))}
    for number, comment in comments.items():
        written_at = SourcePosition(file, number, comment.start() + 1)
        line: int | None
        if comment["where"] == "unknown":
            line = None
        elif comment["where"] in ("above", "below"):
            line = number
            while line in comments:
                line += 1 if comment["where"] == "below" else -1
        else:
            line = number + int(comment["where"] or 0)
        # In the `-re` form, the odd pieces are the regular expressions between inner double braces.
        pieces = re.split(r"\{\{(.*?)\}\}", comment["text"]) if comment["regex"] else [comment["text"]]
        source = "".join(f"(?:{piece})" if index % 2 else re.escape(piece) for index, piece in enumerate(pieces))
        try:
            pattern = re.compile(source)
        except re.error as error:
            raise InputError.at(written_at, f"invalid regular expression: {error.msg}") from None
        yield _Expectation(written_at, line, comment["severity"], comment["text"], pattern)
