"""Finds leaks: the holders of memory that have ever more, or more than at an earlier moment."""

import gc
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from . import _core, _keepers, _lines
from ._breakdown import Breakdown, breakdown
from ._ledger import warn_unless_in_use
from ._text import Table, format_bytes

_HOLDER = ("device", "tag", "line", "module", "path", "library")
_Holder = tuple[str, str, str, str, str, str]
_OUTSIDE = "(outside tallyalloc)"
_MOST_KEEPERS = 20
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
    #: The module's place in its model, with a star for each layer's number.
    path: str = ""
    library: str = ""
    #: Bytes a second, if its own history shows it climbing. That needs no steps.
    per_second: int = 0
    #: Such as "`results` in `main`". It is "" if none was found.
    kept_by: str = ""

    @classmethod
    def _of(cls, holder: _Holder, size: int, more: int, in_cycles: int = 0, per_second: int = 0) -> "Growing":
        return cls(*holder[:4], size, more, in_cycles, *holder[4:], per_second)

    def _holder(self) -> _Holder:
        return self.device, self.tag, self.line, self.module, self.path, self.library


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
            names = [row.device, row.tag or "(untagged)", *row._holder()[2:], row.kept_by, format_bytes(row.bytes)]
            return [*names, *(format_bytes(it) if it else "" for it in (row.growth, row.per_second, row.in_cycles))]

        header, body = (
            [*_HOLDER, "kept by", "bytes", self.measure, "a second", "in cycles"],
            list(map(cells, self.rows)),
        )
        shown = [at for at in range(len(header)) if any(row[at] for row in body)]
        labels = shown.index(header.index("bytes"))
        return Table.of([[row[at] for at in shown] for row in (header, *body)], labels=labels, note=self.note)

    def __repr__(self) -> str:
        return str(self._table()) if self.rows else self.note

    def _repr_html_(self) -> str | None:
        return self._table()._repr_html_() if self.rows else None


def growth(since: Breakdown | None = None) -> Growth:
    """Says which lines hold ever more, how fast, and what keeps their blocks. It may run the garbage collector.

    Args:
        since: An earlier result of `breakdown()`. If given, the rows are what holds more now than it did then.
    """
    if not isinstance(since, Breakdown | None):
        raise TypeError(f"since is a result of breakdown(), not {type(since).__name__}")
    warn_unless_in_use()
    rows, note = _from_history() if since is None else _changes_since(since)
    if rows and not _lines.are_on():
        note = "Install with lines=True, or use `tallyalloc run`, to see the lines."
    return Growth(tuple(rows), "each step" if since is None else "more", note)


def _holder_of(device: str, tags: tuple[str, ...] | None, site: _lines.Site) -> _Holder:
    return (device, _OUTSIDE if tags is None else "/".join(tags), *_lines.names_of(site, summed=True))


def _holders() -> dict[_Holder, tuple[int, list[int]]]:
    """Each one's bytes, and a few of its blocks."""
    return {_holder_of(device, tags, site): (size, blocks) for device, tags, site, size, blocks in _core.holders()}


def _with_keepers(rows: list[Growing], holders: dict[_Holder, tuple[int, list[int]]]) -> list[tuple[Growing, bool]]:
    """The fastest first, each with whether it is a model's own state."""
    rows = sorted(rows, key=lambda it: (-it.growth, -it.per_second))
    samples = [holders.get(it._holder(), (0, []))[1] if at < _MOST_KEEPERS else [] for at, it in enumerate(rows)]
    keepers = _keepers.find(samples) if any(samples) else [_keepers.Keeper("", False)] * len(rows)
    return [(replace(row, kept_by=it.text), it.is_model_state) for row, it in zip(rows, keepers, strict=True)]


def _changes_since(earlier: Breakdown) -> tuple[list[Growing], str]:
    def sums(moment: Breakdown) -> Counter[Any]:
        sizes: Counter[Any] = Counter()
        for it in moment.rows:
            sizes[(it.device, it.tag, *it._shown)] += it.bytes
        return sizes

    now = sums(breakdown())
    rows = [Growing._of(holder, now[holder], more) for holder, more in (now - sums(earlier)).items()]
    return [row for row, _ in _with_keepers(rows, _holders())], "" if rows else "Nothing holds more than it did."


def _from_history() -> tuple[list[Growing], str]:
    steps, candidates = _core.steps(), _core.growth()
    before = _holders() if candidates else {}
    if candidates:
        gc.collect()
    after = _holders() if candidates else {}
    rows, repeating = [], set()
    for device, tags, site, size, per_step, per_second, repeats in candidates:
        holder = _holder_of(device, tags, site)
        in_cycles = max(before.get(holder, (0,))[0] - after.get(holder, (0,))[0], 0)
        if per_step or per_second or in_cycles:
            rows.append(Growing._of(holder, size, per_step, in_cycles, per_second))
        if repeats:
            repeating.add(holder)
    # A model that has just been loaded has climbed too.
    rows = [
        row
        for row, is_model_state in _with_keepers(rows, after)
        if row.growth or row.in_cycles or (not is_model_state and (row.kept_by or row._holder() in repeating))
    ]
    if rows:
        return rows, ""
    if steps < _LEAST_STEPS:
        return (
            [],
            f"Nothing has been growing steadily. It takes ten iterations to show; {steps} steps are too few to tell.",
        )
    return [], f"Nothing has been growing, after {steps} steps."
