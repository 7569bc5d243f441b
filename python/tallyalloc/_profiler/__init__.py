"""A memory profiler in the manner of torch.profiler."""

import operator
import os
import warnings
from typing import TextIO

from .. import _core, _lines
from .._ledger import warn_unless_in_use
from . import exports
from .averages import Averages, average
from .events import Event, History, read

Path = str | os.PathLike[str]


class profile:
    """Records what the allocator does, in all threads, during a `with` block or from `start()` to `stop()`.

    Args:
        with_stack: Take the Python stack at each allocation, which slows those down.
        max_events: The most that are kept. Beyond that the oldest are dropped, and the results say so.
    """

    def __init__(self, *, with_stack: bool = False, max_events: int = 1_000_000) -> None:
        self._with_stack, self._max_events = bool(with_stack), operator.index(max_events)
        if not 0 < self._max_events < 1 << 63:
            raise ValueError(f"max_events is a count of at least 1, not {max_events}")
        self._recording: _core.Recording | None = None
        self._ended = False
        self._read: History | None = None
        self._with_lines = False

    def start(self) -> None:
        if self._recording is not None:
            raise RuntimeError("this profile has been started already; make another")
        warn_unless_in_use()
        self._with_lines = _lines.are_on()
        self._recording = _core.Recording(self._max_events, self._with_stack)

    def stop(self) -> None:
        if self._recording is None or self._ended:
            raise RuntimeError("this profile is not running")
        self._recording.stop()
        self._ended = True

    def __enter__(self) -> "profile":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def dropped_events(self) -> int:
        return self._history().dropped

    def events(self, start_us: float | None = None, end_us: float | None = None) -> list[Event]:
        """In order, from `start_us` up to but not including `end_us`. Times count from the profile's start."""
        self._warn_if_incomplete()
        return [
            event
            for event in self._history().events
            if (start_us is None or event.time_us >= start_us) and (end_us is None or event.time_us < end_us)
        ]

    def key_averages(self, group_by_stack_n: int = 0) -> Averages:
        """Sums by device and tag, and by that many of the innermost frames."""
        if operator.index(group_by_stack_n) < 0:
            raise ValueError(f"group_by_stack_n is a count of frames, not {group_by_stack_n}")
        if group_by_stack_n and not (self._with_stack or self._with_lines):
            raise ValueError("group_by_stack_n needs a profile made with with_stack=True, or the setting lines=on")
        return average(self._history(), group_by_stack_n)

    def export_chrome_trace(self, path: Path) -> None:
        """Counters and events, for Perfetto."""
        history = self._history()
        with self._open(path) as file:
            exports.chrome_trace(history, file)

    def export_stacks(self, path: Path, metric: str = "bytes") -> None:
        """Folded stacks for a flame graph: device, tags, frames.

        The metric is the "bytes" allocated, their "count", or the "live_bytes" that are left of them at the end.
        """
        if metric not in ("bytes", "count", "live_bytes"):
            raise ValueError(f"metric is 'bytes' or 'count' or 'live_bytes', not {metric!r}")
        history = self._history()
        with self._open(path) as file:
            exports.folded_stacks(history, metric, file)

    def export_trace(self, path: Path) -> None:
        """A trace for `tallyalloc replay`. It starts with the blocks that were live at its first event."""
        if self._recording is None or not self._ended:
            raise RuntimeError("export_trace needs a profile that has ended")
        with self._open(path) as file:
            file.write(self._recording.trace().decode("ascii"))

    def _history(self) -> History:
        if self._recording is None:
            raise RuntimeError("this profile has not been started")
        history = self._read or read(self._recording)
        if self._ended:
            self._read = history
        return history

    def _warn_if_incomplete(self, depth: int = 3) -> None:
        if note := self._history().note():
            warnings.warn(note, stacklevel=depth)

    def _open(self, path: Path) -> TextIO:
        self._warn_if_incomplete(depth=4)
        return exports.open_for_writing(path)
