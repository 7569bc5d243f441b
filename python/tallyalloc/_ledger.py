"""The allocator's own ledger and its releases.

A `device` is None for all of them, a type such as "cuda" for its sum, or one such as "cuda:0" or "cpu:pinned".
"""

import atexit
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import NamedTuple

from . import _core
from ._devices import Device, as_in_ledger, select
from ._served import is_in_use
from ._text import Table


def warn_unless_in_use() -> None:
    """Zeros from an allocator that serves nothing would pass for the job's figures."""
    if is_in_use():
        return
    level, frame = 1, sys._getframe()
    while frame.f_back is not None and frame.f_globals.get("__name__", "").partition(".")[0] == __package__:
        level, frame = level + 1, frame.f_back
    warnings.warn(
        "tallyalloc is not installed, so its ledger is empty: call tallyalloc.install() before CUDA starts, "
        "or start the job with `tallyalloc run`",
        RuntimeWarning,
        stacklevel=level,
    )


def stats(device: Device | None = None) -> dict[str, int]:
    """Every count of the ledger, at one instant. The keys are the fields of the C API's `tally_figures`."""
    warn_unless_in_use()
    return _core.figures(*as_in_ledger(select(device)))


def allocated(device: Device | None = None) -> int:
    """The bytes in live blocks."""
    return stats(device)["allocated"]


def freed(device: Device | None = None) -> int:
    """The bytes freed since each device's last release: what the threshold is compared with."""
    return stats(device)["freed_since_release"]


def reserved(device: Device | None = None) -> int:
    """The bytes held from the device."""
    return stats(device)["reserved"]


def summary() -> str:
    """A table of the devices and their types. A notebook shows it as HTML."""
    warn_unless_in_use()
    return Table.of(_core.summary_rows())


def release(device: Device | None = None) -> int:
    """Waits for the streams, returns all idle memory, and says how much. In a graph capture it runs afterwards."""
    warn_unless_in_use()
    return _core.release(*as_in_ledger(select(device)))


class Release(NamedTuple):
    device: str
    #: So far. Memory whose work is unfinished follows at later calls.
    returned: int
    #: What is still held.
    reserved: int


class Subscription:
    """Ends at `remove()`, or at the end of a `with` block."""

    def remove(self) -> None:
        _callbacks.pop(self, None)

    def __enter__(self) -> "Subscription":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


_callbacks: dict[Subscription, Callable[[Release], object]] = {}


def on_release(callback: Callable[[Release], object]) -> Subscription:
    """Calls `callback` after each release, on the thread that ran it and often in the middle of a tensor's free.

    An exception from it is printed and goes no further. A release that it causes itself is not reported.
    """
    if not callable(callback):
        raise TypeError(f"on_release takes a callable, not {type(callback).__name__}")
    subscription = Subscription()
    _callbacks[subscription] = callback
    _core.listen_for_releases(_tell_of_release)
    return subscription


def _tell_of_release(device: str, returned: int, held: int) -> None:
    for callback in list(_callbacks.values()):
        try:
            callback(Release(device, returned, held))
        except Exception:
            traceback.print_exc()


@atexit.register
def _stop_listening() -> None:
    """The frees that follow come while the interpreter is being taken apart."""
    _core.listen_for_releases(None)
