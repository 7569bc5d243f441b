"""`%load_ext tallyalloc`: installs it in IPython, and shows what each cell has changed."""

from collections.abc import Callable
from typing import Any

from . import _core
from ._install import install
from ._text import format_bytes

_Figures = dict[str, dict[str, int]]


class _CellWatch:
    def __init__(self) -> None:
        self._before: _Figures = _core.figures_by_device()

    def before_cell(self, *_: object) -> None:
        self._before = _core.figures_by_device()

    def after_cell(self, *_: object) -> None:
        for device, now in _core.figures_by_device().items():
            changes = {key: now[key] - self._before.get(device, {}).get(key, 0) for key in ("allocated", "reserved")}
            if any(changes.values()):
                parts = (
                    f"{format_bytes(now[key])} {key} ({'+' * (it >= 0)}{format_bytes(it)})"
                    for key, it in changes.items()
                )
                print(f"tallyalloc: {device}: {', '.join(parts)}")


_registered: dict[str, Callable[..., None]] = {}


def load_ipython_extension(shell: Any) -> None:
    install(lines=True)
    watch = _CellWatch()
    _registered.update(pre_run_cell=watch.before_cell, post_run_cell=watch.after_cell)
    for event, callback in _registered.items():
        shell.events.register(event, callback)


def unload_ipython_extension(shell: Any) -> None:
    """The cells' changes are no longer shown. tallyalloc stays installed."""
    while _registered:
        shell.events.unregister(*_registered.popitem())
