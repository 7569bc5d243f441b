"""Figures as text: for a terminal, and for a notebook."""

import html
import operator
from collections.abc import Iterable, Sequence

from . import _core


def format_bytes(n: int) -> str:
    """Two decimals and a binary unit up to TiB: "0.00 B", "1.50 KiB"."""
    size = operator.index(n)
    return f"-{format_bytes(-size)}" if size < 0 else _core.format_bytes(size)


def encodable(text: str) -> str:
    """A file name can hold surrogates, which no output can."""
    return text.encode(errors="backslashreplace").decode()


class Table(str):
    """The text of a table, which a notebook shows as HTML. The first row is the header."""

    _rows: list[list[str]]
    _note: str

    @classmethod
    def of(cls, rows: Iterable[Sequence[str]], *, labels: int = 1, note: str = "") -> "Table":
        """The first `labels` columns are names, and the rest figures."""
        cells = [[encodable(cell) for cell in row] for row in rows]
        table = cls((_core.format_table(cells, labels) + note).rstrip("\n"))
        table._rows, table._note = cells, note
        return table

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        def line(row: Sequence[str], cell: str) -> str:
            return "<tr>" + "".join(f"<{cell}>{html.escape(text)}</{cell}>" for text in row) + "</tr>"

        header, *body = self._rows
        lines = "".join(line(row, "td") for row in body)
        table = f"<table><thead>{line(header, 'th')}</thead><tbody>{lines}</tbody></table>"
        return table + (f"<p>{html.escape(self._note)}</p>" if self._note else "")
