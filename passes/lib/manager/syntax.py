"""Parse the text of pipelines and options, in MLIR's syntax: `cse,some-pass{depth=3 flag},func.func(canonicalize)`.

This file knows no pass. `pipeline.py` looks up the names that are parsed here. The flags of `hlopass-opt` and the
variable `HLOPASS_OPTIONS` are parsed with the same functions.
"""

from __future__ import annotations

import difflib
import re
import shlex
import types
import typing
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

# The most anchors that a pass may be nested under. A deeper pipeline is refused as malformed.
MAX_PIPELINE_NESTING = 16

_NAME = re.compile(r"\s*([\w.\-]+)\s*")
# A quoted string is one token, so that a brace inside it does not count.
_BRACE_OR_QUOTED = re.compile(r"""[{}]|"[^"]*"|'[^']*'""")
_BOOLEANS = {"true": True, "1": True, "on": True, "yes": True, "false": False, "0": False, "off": False, "no": False}


@dataclass(frozen=True)
class PipelineEntry:
    """One pass as it is written in a pipeline, before its name is looked up."""

    name: str
    options: str = ""
    """The text between the braces, not yet parsed."""
    anchors: tuple[str, ...] = ()
    """The ops that the pass is nested under, outermost first, such as `func.func` in `func.func(cse)`."""

    def __str__(self) -> str:
        """Print the entry in MLIR's syntax."""
        text = f"{self.name}{{{self.options}}}" if self.options else self.name
        for anchor in reversed(self.anchors):
            text = f"{anchor}({text})"
        return text


def split_pipeline(text: str) -> list[PipelineEntry]:
    """Parse a pipeline into a flat list of its passes, in order. Raise `ValueError` if it is malformed.

    `cse,func.func(a,b{x=1})` gives three entries, of which the last two have the anchor `func.func`. An outermost
    `builtin.module(...)` is optional, and is not recorded.
    """
    if not text.strip():
        return []
    scanner = _PipelineScanner(text)
    entries = []
    anchors: list[str] = []
    while True:
        name = scanner.take_name()
        if scanner.take("("):
            if len(anchors) == MAX_PIPELINE_NESTING:
                raise scanner.error(f"at most {MAX_PIPELINE_NESTING} levels of nesting")
            # The name was an anchor. Unless its parentheses are empty, a name follows at once.
            if not scanner.take(")"):
                anchors.append(name)
                continue
        else:
            nesting = anchors[1:] if anchors[:1] == ["builtin.module"] else anchors
            entries.append(PipelineEntry(name, scanner.take_options(), tuple(nesting)))
        while anchors and scanner.take(")"):
            anchors.pop()
        if scanner.take(","):
            continue
        if anchors:
            raise scanner.error("',' or ')'")
        if not scanner.is_at_end:
            raise scanner.error("','")
        return entries


class _PipelineScanner:
    """A position in the text of a pipeline, which advances as tokens are taken."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0

    @property
    def is_at_end(self) -> bool:
        """Whether all the text has been taken."""
        return self._position >= len(self._text)

    def take(self, symbol: str) -> bool:
        """Skip white space, then take `symbol` if it comes next, and return whether it did."""
        while not self.is_at_end and self._text[self._position].isspace():
            self._position += 1
        if not self._text.startswith(symbol, self._position):
            return False
        self._position += len(symbol)
        return True

    def take_name(self) -> str:
        """Take the name of a pass or an anchor, which must come next."""
        match = _NAME.match(self._text, self._position)
        if not match:
            raise self.error("the name of a pass")
        self._position = match.end()
        return match[1]

    def take_options(self) -> str:
        """Take options in braces and return the text between the braces, or return "" if no brace comes next."""
        if not self.take("{"):
            return ""
        start = self._position
        depth = 1
        for token in _BRACE_OR_QUOTED.finditer(self._text, start):
            if token[0] == "{":
                depth += 1
            elif token[0] == "}":
                depth -= 1
            if depth == 0:
                self._position = token.end()
                return self._text[start : token.start()].strip()
        raise self.error("options that end with '}'")

    def error(self, expected: str) -> ValueError:
        """Return the error for a pipeline that lacks `expected` at the current position."""
        return ValueError(f"in the pipeline '{self._text}', expected {expected} at column {self._position + 1}")


def parse_options(text: str, option_types: Mapping[str, Any], owner: str) -> dict[str, Any]:
    """Parse options such as `some-option=3 flag` into `{"some_option": 3, "flag": True}`, or raise `ValueError`.

    `option_types` gives the type of each option that exists, by its Python name. `owner` says in error messages whose
    options these are, such as "the pass 'cse'".
    """
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split = True
    # Only quotes are special: `#` and the backslash stand for themselves.
    lexer.commenters = ""
    lexer.escape = ""
    try:
        words = list(lexer)
    except ValueError:
        raise ValueError(f"a quote is not closed in the options of {owner}: {text}") from None
    values = {}
    for word in words:
        written_name, equals, value = word.partition("=")
        name = written_name.replace("-", "_")
        if name not in option_types:
            known = [option.replace("_", "-") for option in option_types]
            hint = did_you_mean(written_name, known)
            if known and not hint:
                hint = f"; it has {', '.join(known)}"
            raise ValueError(f"{owner} has no option '{written_name}'{hint}")
        try:
            values[name] = parse_value(value if equals else None, option_types[name])
        except ValueError as error:
            raise ValueError(f"the option '{written_name}' of {owner} {error}") from None
    return values


def parse_value(text: str | None, value_type: Any) -> Any:
    """Convert the text of one option to `value_type`. `text` is None for an option that was named with no `=value`.

    The type may be `bool`, a `Literal`, a tuple or frozenset (written with commas), a class that takes a string such as
    `int`, or one of those `| None` (written `none`). The message of a `ValueError` continues a sentence that names the
    option, as in "takes an integer, not 'x'".
    """
    # For `tuple[int, ...]`, these are `tuple` and `(int, ...)`.
    origin = typing.get_origin(value_type) or value_type
    arguments = typing.get_args(value_type)
    if origin in (typing.Union, types.UnionType):
        if type(None) in arguments and text in ("none", "None"):
            return None
        return parse_value(text, next(argument for argument in arguments if argument is not type(None)))
    if value_type is bool:
        if text is None:
            return True
        if text.lower() not in _BOOLEANS:
            raise ValueError(f"takes true or false, not '{text}'")
        return _BOOLEANS[text.lower()]
    if text is None:
        raise ValueError("needs a value")
    if origin in (tuple, frozenset):
        item_type = arguments[0] if arguments else str
        return origin(parse_value(item, item_type) for item in text.split(",") if item)
    if origin is typing.Literal:
        choices = {str(choice): choice for choice in arguments}
        if text not in choices:
            raise ValueError(f"takes one of {', '.join(choices)}, not '{text}'")
        return choices[text]
    try:
        return value_type(text)
    except ValueError:
        noun = {int: "an integer", float: "a number"}.get(value_type, f"a {value_type.__name__}")
        raise ValueError(f"takes {noun}, not '{text}'") from None


def format_value(value: Any) -> str:
    """Return the text that `parse_value` reads as `value`."""
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, tuple):
        return ",".join(map(format_value, value))
    if isinstance(value, frozenset):
        return ",".join(sorted(map(format_value, value)))
    return str(value)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return "; did you mean 'x'?" to end a message about the unknown `name`, or "" if no known name is close to it."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f"; did you mean '{nearest[0]}'?" if nearest else ""
