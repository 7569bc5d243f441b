"""Finds leaks: the holders of memory that have more at each step, or more than at an earlier moment."""

import gc
from dataclasses import dataclass

from . import _core, _lines
from ._breakdown import Breakdown, breakdown
from ._ledger import warn_unless_in_use
from ._text import Table, format_bytes

_HOLDER = ("device", "tag", "line", "module")
_LEAST_STEPS = 6


@dataclass(frozen=True)
class Growing:
    device: str
    tag: str
    #: Such as "train.py:88", where the blocks were allocated. It is "" unless the setting `lines` is on.
    line: str
    module: str
    #: What it holds.
    bytes: int
    #: In bytes for each step, or since the earlier moment.
    growth: int
    #: Of its bytes, those that only reference cycles were keeping alive.
    in_cycles: int = 0


@dataclass(frozen=True, repr=False)
class Growth:
    """The fastest first. It prints as a table, and is false if nothing grows."""

    rows: tuple[Growing, ...]
    #: The title of the column `growth`.
    measure: str
    note: str = ""

    def __bool__(self) -> bool:
        return bool(self.rows)

    def _table(self) -> Table:
        def cells(row: Growing) -> list[str]:
            names = [row.device, row.tag or "(untagged)", row.line, row.module]
            return [*names, *map(format_bytes, (row.bytes, row.growth, row.in_cycles))]

        rows = [[*_HOLDER, "bytes", self.measure, "in cycles"], *map(cells, self.rows)]
        shown = len(rows[0]) - (not any(it.in_cycles for it in self.rows))
        return Table.of([row[:shown] for row in rows], labels=len(_HOLDER), note=self.note)

    def __repr__(self) -> str:
        return str(self._table()) if self.rows else self.note

    def _repr_html_(self) -> str | None:
        return self._table()._repr_html_() if self.rows else None


def growth(since: Breakdown | None = None) -> Growth:
    """Says which lines hold more at each step, and how fast they grow. It may run the garbage collector.

    Args:
        since: An earlier result of `breakdown()`. If given, the rows are what holds more now than it did then.
    """
    if not isinstance(since, Breakdown | None):
        raise TypeError(f"since is a result of breakdown(), not {type(since).__name__}")
    warn_unless_in_use()
    rows, note = _at_each_step() if since is None else _changes_since(since)
    if rows and not _lines.are_on():
        note = "Install with lines=True, or use `tallyalloc run`, to see the lines."
    return Growth(tuple(sorted(rows, key=lambda it: -it.growth)), "each step" if since is None else "more", note)


def _changes_since(earlier: Breakdown) -> tuple[list[Growing], str]:
    before, now = earlier.by(*_HOLDER), breakdown().by(*_HOLDER)
    rows = [
        Growing(device, tag, line, module, size, more)
        for (device, tag, line, module), size in now.items()
        if (more := size - before.get((device, tag, line, module), 0)) > 0
    ]
    return rows, "" if rows else "Nothing holds more than it did."


def _at_each_step() -> tuple[list[Growing], str]:
    steps, candidates = _core.steps(), _core.growth()
    if steps < _LEAST_STEPS:
        return [], f"{steps} steps are too few to tell. Call tallyalloc.step() at the end of each iteration."
    rows = []
    if candidates:
        before = breakdown().by(*_HOLDER)
        gc.collect()
        after = breakdown().by(*_HOLDER)
    for device, tags, site, size, _, per_step in candidates:
        holder = (device, "/".join(tags), *_lines.line_and_module(site))
        in_cycles = max(before.get(holder, 0) - after.get(holder, 0), 0)
        if per_step or in_cycles:
            rows.append(Growing(*holder, bytes=before.get(holder, size), growth=per_step, in_cycles=in_cycles))
    return rows, "" if rows else f"Nothing has been growing, after {steps} steps."
