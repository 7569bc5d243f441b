"""A profile's allocations, summed by who made them."""

import dataclasses
import operator
from dataclasses import dataclass

from .._text import Table, format_bytes
from .events import Frame, History


@dataclass
class Average:
    """The `self` figures leave out the tags inside this one. The others take them in."""

    device: str
    tags: tuple[str, ...]
    stack: tuple[Frame, ...]
    self_bytes: int = 0
    total_bytes: int = 0
    self_count: int = 0
    total_count: int = 0
    #: The most of those bytes that were live at once.
    peak_bytes: int = 0
    #: Those still live at the end.
    live_bytes: int = 0

    @property
    def tag(self) -> str:
        return "/".join(self.tags)


_FIGURES = tuple(field.name for field in dataclasses.fields(Average)[3:])


class Averages(list[Average]):
    _note = ""

    def table(self, sort_by: str | None = "total_bytes", row_limit: int = 100) -> str:
        """The largest first by one of the figures, or for None by name. A `row_limit` of -1 is none."""
        if sort_by is not None and sort_by not in _FIGURES:
            raise ValueError(f"sort_by is one of {', '.join(_FIGURES)}, not {sort_by!r}")
        if operator.index(row_limit) < -1:
            raise ValueError(f"row_limit is a count of rows, or -1 for all, not {row_limit}")
        ordered = sorted(self, key=operator.attrgetter("device", "tags", "stack"))
        if sort_by is not None:
            ordered.sort(key=operator.attrgetter(sort_by), reverse=True)
        shown = ordered if row_limit < 0 else ordered[:row_limit]
        with_stacks = any(it.stack for it in self)

        labels = ["tag", "device", "stack"] if with_stacks else ["tag", "device"]
        rows = [[*labels, *(name.replace("_", " ") for name in _FIGURES)]]
        for it in shown:
            frames = [str(frame) for frame in it.stack] or [""] * with_stacks
            figures = [(format_bytes if name.endswith("bytes") else str)(getattr(it, name)) for name in _FIGURES]
            rows.append([it.tag or "(untagged)", it.device, *frames[:1], *figures])
            rows += (["", "", frame] for frame in frames[1:])
        rest = len(self) - len(shown)
        hidden = f"{rest} more {'row is' if rest == 1 else 'rows are'} not shown." if rest else ""
        return Table.of(rows, labels=len(labels), note=" ".join(filter(None, [hidden, self._note])))

    def __str__(self) -> str:
        return self.table()


def average(history: History, frames: int) -> Averages:
    rows: dict[tuple[str, tuple[str, ...], tuple[Frame, ...]], Average] = {}
    owners: dict[tuple[str, int], list[Average]] = {}
    for event in history.events:
        if event.kind == "free":
            for row in owners.pop((event.device, event.address), ()):
                row.live_bytes -= event.size
        if event.kind != "allocate":
            continue
        nest = [event.tags[:depth] for depth in range(1, len(event.tags) + 1)] or [()]
        keys = [(event.device, tags, event.stack[:frames]) for tags in nest]
        owners[event.device, event.address] = own = [
            rows.get(key) or rows.setdefault(key, Average(*key)) for key in keys
        ]
        own[-1].self_bytes += event.size
        own[-1].self_count += 1
        for row in own:
            row.total_bytes += event.size
            row.total_count += 1
            row.live_bytes += event.size
            row.peak_bytes = max(row.peak_bytes, row.live_bytes)
    averages = Averages(rows.values())
    averages._note = history.note()
    return averages
