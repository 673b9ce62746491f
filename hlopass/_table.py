"""Reports that show as a table, in a terminal and in a notebook."""

from __future__ import annotations

import abc
import html
import shutil
import sys
import textwrap
from collections.abc import Sequence
from typing import ClassVar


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
        indent = sum(widths[:-1]) + 2 * (len(widths) - 1)
        # The last column holds prose. A terminal would wrap it under the first one.
        if sys.stdout.isatty():
            widths[-1] = min(widths[-1], max(shutil.get_terminal_size().columns - indent, 30))
        lines = []
        for *fixed, prose in [self._HEADER, ["-" * width for width in widths], *cells]:
            start = "".join(f"{cell:{width}}  " for cell, width in zip(fixed, widths, strict=False))
            lines.append((start + f"\n{' ' * indent}".join(textwrap.wrap(prose, widths[-1]))).rstrip())
        return "\n".join([*lines, "", self._summary()])

    def _repr_html_(self) -> str:
        def row(tag: str, cells: Sequence[str]) -> str:
            columns = "".join(f'<{tag} style="text-align: left">{html.escape(cell)}</{tag}>' for cell in cells)
            return f"<tr>{columns}</tr>"

        body = "".join(row("td", cells) for cells in self._cells())
        table = f"<table><thead>{row('th', self._HEADER)}</thead><tbody>{body}</tbody></table>" if body else ""
        return f"{table}<p>{html.escape(self._summary())}</p>"


def show(table: Table) -> None:
    """Prints the table, except at a prompt or in a notebook, where a call's result shows itself."""
    if not hasattr(sys, "ps1"):
        print(table)
