"""Reports that show as a table, in a terminal and in a notebook."""

from __future__ import annotations

import abc
import html
import itertools
import shutil
import sys
import textwrap
from collections.abc import Sequence
from typing import ClassVar

_COLUMNS, _NARROWEST = 120, 12


class Table(abc.ABC):
    _HEADER: ClassVar[Sequence[str]]

    @abc.abstractmethod
    def _cells(self) -> list[Sequence[str]]: ...

    @abc.abstractmethod
    def _summary(self) -> str: ...

    def __repr__(self) -> str:
        if not (cells := self._cells()):
            return self._summary()
        widths = [max(map(len, column)) for column in zip(self._HEADER, *cells, strict=True)]
        room = (shutil.get_terminal_size().columns if sys.stdout.isatty() else _COLUMNS) - 2 * (len(widths) - 1)
        while sum(widths) > room and max(widths) > _NARROWEST:
            widths[widths.index(max(widths))] -= 1
        lines = []
        for row in [self._HEADER, ["-" * width for width in widths], *cells]:
            wrapped = (
                textwrap.wrap(cell, max(width, 1), break_on_hyphens=False)
                for cell, width in zip(row, widths, strict=True)
            )
            for parts in itertools.zip_longest(*wrapped, fillvalue=""):
                lines.append("  ".join(f"{part:{width}}" for part, width in zip(parts, widths, strict=True)).rstrip())
        summary = (textwrap.fill(line, _COLUMNS, subsequent_indent="  ") for line in self._summary().splitlines())
        return "\n".join([*lines, "", *summary])

    def _repr_html_(self) -> str:
        def row(tag: str, cells: Sequence[str]) -> str:
            columns = "".join(f'<{tag} style="text-align: left">{html.escape(cell)}</{tag}>' for cell in cells)
            return f"<tr>{columns}</tr>"

        body = "".join(row("td", cells) for cells in self._cells())
        table = f"<table><thead>{row('th', self._HEADER)}</thead><tbody>{body}</tbody></table>" if body else ""
        return f"{table}<pre>{html.escape(self._summary())}</pre>"


def show(table: Table) -> None:
    """Prints the table, except at a prompt or in a notebook, where a call's result shows itself."""
    if not hasattr(sys, "ps1"):
        print(table)
