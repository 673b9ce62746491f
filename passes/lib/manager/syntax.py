"""The text of pipelines and options, as MLIR spells it: `cse,some-pass{depth=3 flag},func.func(canonicalize)`."""

from __future__ import annotations

import difflib
import re
import shlex
import types
import typing
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

MAX_PIPELINE_NESTING = 16

_NAME = re.compile(r"\s*([\w.\-]+)\s*")
_OPTIONS_TOKEN = re.compile(r"""[{}]|"[^"]*"|'[^']*'""")
_BOOLEANS = {"true": True, "1": True, "on": True, "yes": True, "false": False, "0": False, "off": False, "no": False}


@dataclass(frozen=True)
class Entry:
    """One pass of a pipeline's text. `anchors` are the ops that it is nested under, outermost first."""

    name: str
    options: str = ""
    anchors: tuple[str, ...] = ()

    def __str__(self) -> str:
        text = f"{self.name}{{{self.options}}}" if self.options else self.name
        for anchor in reversed(self.anchors):
            text = f"{anchor}({text})"
        return text


def split_pipeline(text: str) -> list[Entry]:
    """The passes of a pipeline, in order. An outermost `builtin.module(...)` may be there or not."""
    entries = []
    anchors: list[str] = []
    at = 0

    def malformed(expected: str) -> ValueError:
        return ValueError(f"in the pipeline '{text}', expected {expected} at column {at + 1}")

    def take(symbol: str) -> bool:
        nonlocal at
        while text[at : at + 1].isspace():
            at += 1
        found = text.startswith(symbol, at)
        at += found
        return found

    if not text.strip():
        return []
    while True:
        if not (name := _NAME.match(text, at)):
            raise malformed("the name of a pass")
        at = name.end()
        if take("("):
            if len(anchors) == MAX_PIPELINE_NESTING:
                raise malformed(f"at most {MAX_PIPELINE_NESTING} levels of nesting")
            if not take(")"):
                anchors.append(name[1])
                continue
        else:
            options = ""
            if take("{"):
                if (end := _closing_brace(text, at)) is None:
                    raise malformed("options that end with '}'")
                options, at = text[at:end].strip(), end + 1
            nesting = anchors[1:] if anchors[:1] == ["builtin.module"] else anchors
            entries.append(Entry(name[1], options, tuple(nesting)))
        while anchors and take(")"):
            anchors.pop()
        if take(","):
            continue
        if anchors or at < len(text):
            raise malformed("',' or ')'" if anchors else "','")
        return entries


def parse_options(text: str, option_types: Mapping[str, Any], owner: str) -> dict[str, Any]:
    """The values that `text`, such as `some-option=3 flag`, gives to the options of `owner`, by their Python names."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = lexer.escape = ""
    try:
        words = list(lexer)
    except ValueError:
        raise ValueError(f"a quote is not closed in the options of {owner}: {text}") from None
    values = {}
    for word in words:
        spelling, equals, value = word.partition("=")
        name = spelling.replace("-", "_")
        if name not in option_types:
            known = [option.replace("_", "-") for option in option_types]
            hint = suggestion(spelling, known) or (f"; it has {', '.join(known)}" if known else "")
            raise ValueError(f"{owner} has no option '{spelling}'{hint}")
        try:
            values[name] = parse_value(value if equals else None, option_types[name])
        except ValueError as error:
            raise ValueError(f"the option '{spelling}' of {owner} {error}") from None
    return values


def parse_value(text: str | None, kind: Any) -> Any:
    """The value of type `kind` that `text` spells. None is an option that was named with no value."""
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        if type(None) in arguments and text in ("none", "None"):
            return None
        return parse_value(text, next(argument for argument in arguments if argument is not type(None)))
    if kind is bool:
        if text is not None and text.lower() not in _BOOLEANS:
            raise ValueError(f"takes true or false, not '{text}'")
        return text is None or _BOOLEANS[text.lower()]
    if text is None:
        raise ValueError("needs a value")
    if origin in (tuple, frozenset):
        return origin(parse_value(item, arguments[0] if arguments else str) for item in text.split(",") if item)
    if origin is typing.Literal:
        choices = {str(choice): choice for choice in arguments}
        if text not in choices:
            raise ValueError(f"takes one of {', '.join(choices)}, not '{text}'")
        return choices[text]
    try:
        return kind(text)
    except ValueError:
        noun = {int: "an integer", float: "a number"}.get(kind, f"a {kind.__name__}")
        raise ValueError(f"takes {noun}, not '{text}'") from None


def format_value(value: Any) -> str:
    """The text that `parse_value` reads as `value`."""
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, tuple):
        return ",".join(map(format_value, value))
    if isinstance(value, frozenset):
        return ",".join(sorted(map(format_value, value)))
    return str(value)


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a message about the unknown `name`: the nearest known name, if one is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f"; did you mean '{nearest[0]}'?" if nearest else ""


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for token in _OPTIONS_TOKEN.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return token.start()
    return None
