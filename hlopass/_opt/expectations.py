"""`--verify-diagnostics`: match diagnostics with the `// expected-error @+1 {{text}}` comments of a file.

The syntax is that of `mlir-opt`. The lit tests use it to check the remarks of the passes.
"""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass

from hlopass._diagnostics import Diagnostic, InputError, SourcePosition

_EXPECTATION = re.compile(
    r"expected-(?P<severity>error|warning|remark|note)(?P<regex>-re)? *"
    r"(?:@(?P<where>[+-]\d{1,9}|above|below|unknown))? *\{\{(?P<text>.*)\}\}"
)


@dataclass(frozen=True)
class _Expectation:
    """One `expected-*` comment."""

    written_at: SourcePosition
    line: int | None
    """The line at which the diagnostic is expected, or None if it may be anywhere."""
    severity: str
    text: str
    """The text between the double braces, as it was written."""
    pattern: re.Pattern[str]
    """What the diagnostic's message must contain."""

    def matches(self, diagnostic: Diagnostic) -> bool:
        """Return whether the diagnostic is the one that this comment expects."""
        file, line, _ = diagnostic.position
        is_here = self.line is None or (file, line) == (self.written_at.file, self.line)
        return is_here and diagnostic.severity == self.severity and bool(self.pattern.search(diagnostic.message))


def mismatches(text: str, file: str, diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    """Return an error for each diagnostic that `text` does not expect, and for each expectation that is not met."""
    try:
        expectations = list(_parse_expectations(text, file))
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


def _parse_expectations(text: str, file: str) -> Iterator[_Expectation]:
    """Yield the expectations in the text of a file. Raise `InputError` for an invalid regular expression."""
    lines = enumerate(text.split("\n"), start=1)
    comments = {number: comment for number, line in lines if (comment := _EXPECTATION.search(line))}
    for number, comment in comments.items():
        written_at = SourcePosition(file, number, comment.start() + 1)
        line = _expected_line(comment["where"], number, comments)
        try:
            pattern = _message_pattern(comment["text"], is_regex=bool(comment["regex"]))
        except re.error as error:
            raise InputError.at(written_at, f"invalid regular expression: {error.msg}") from None
        yield _Expectation(written_at, line, comment["severity"], comment["text"], pattern)


def _expected_line(where: str | None, comment_line: int, comment_lines: Container[int]) -> int | None:
    """Return the line that a comment refers to, or None for `@unknown`. `where` is the text after its `@`.

    `@above` and `@below` mean the nearest line that holds no expectation itself.
    """
    if where == "unknown":
        return None
    if where not in ("above", "below"):
        return comment_line + int(where or 0)
    line = comment_line
    while line in comment_lines:
        line += 1 if where == "below" else -1
    return line


def _message_pattern(text: str, *, is_regex: bool) -> re.Pattern[str]:
    """Compile the text of an expectation. It is literal, except in the `-re` form between inner double braces."""
    # Splitting at a group puts what the group matched at the odd indices.
    pieces = re.split(r"\{\{(.*?)\}\}", text) if is_regex else [text]
    return re.compile("".join(f"(?:{piece})" if index % 2 else re.escape(piece) for index, piece in enumerate(pieces)))
