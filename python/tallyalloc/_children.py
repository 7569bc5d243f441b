"""Carries an installation into the processes that `multiprocessing` starts.

A forked child has it already. A spawned one begins afresh, and could not open the tensors sent to it.
"""

import multiprocessing
import multiprocessing.util
import sys
from collections.abc import Callable
from typing import Any

from . import _core, _served, _serving, _settings
from ._errors import InstallError
from ._startup.tallyalloc_import_watcher import after_importing

_KEY = "tallyalloc"


class _Inheritance:
    """Travels in a process's configuration, which is unpickled in a child before its arguments are."""

    def __init__(self, served: frozenset[str], settings: str) -> None:
        self.served = served
        self.settings = settings

    def __reduce__(self) -> tuple[Callable[..., "_Inheritance"], tuple[frozenset[str], str]]:
        return _inherit, (self.served, self.settings)


def _configuration() -> dict[str, Any]:
    configuration: dict[str, Any] = vars(multiprocessing.current_process())["_config"]
    return configuration


def pass_on(served: frozenset[str], settings: str) -> None:
    earlier = _configuration().get(_KEY)
    entries = f"{earlier.settings if earlier else ''},{settings}".split(",")
    latest = {entry.partition("=")[0]: entry for entry in entries if entry}
    # A trace has one writer, whether it was named here or in the environment.
    trace = _settings.apply("")["trace"]
    if trace != "off" and "%p" not in trace:
        latest["trace"] = "trace=off"
    _configuration()[_KEY] = _Inheritance(served, ",".join(latest.values()))


def _inherit(served: frozenset[str], settings: str) -> _Inheritance:
    def install() -> None:
        # The main module, which a child imports first, may have made its own call or started CUDA.
        if _served.served:
            return
        try:
            _settings.apply(settings)
            route: _serving.Route = "pluggable" if "pluggable" in served else "adapter"
            _serving.start(route, "cpu" in served, "pinned" in served, {})
        except InstallError as error:
            print(f"tallyalloc: a child process keeps PyTorch's allocator: {error}", file=sys.stderr)

    after_importing("torch", install)
    return _Inheritance(served, settings)


def finish_when_workers_end() -> None:
    """A worker that was forked ends without running exit handlers."""

    def register(_: object) -> None:
        multiprocessing.util.Finalize(None, _core.finish, exitpriority=-sys.maxsize)

    multiprocessing.util.register_after_fork(_core, register)
    if multiprocessing.parent_process() is not None:
        register(None)
