"""Takes the open tags and regions along with work that is handed to another thread."""

import atexit
import concurrent.futures
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from . import _core
from ._startup.tallyalloc_import_watcher import after_importing


def _in_these_surroundings(function: Callable[..., Any]) -> Callable[..., Any]:
    surroundings = _core.Surroundings()

    def run(*args: Any, **kwargs: Any) -> Any:
        with surroundings.visit():
            return function(*args, **kwargs)

    return run


def _follow_threads() -> None:
    original = threading.Thread.start

    @functools.wraps(original)
    def start(thread: threading.Thread) -> None:
        if _core.Surroundings() and thread.ident is None:
            carried = _in_these_surroundings(thread.run)

            def run() -> None:
                del vars(thread)["run"]  # It would keep the thread in a cycle.
                carried()

            vars(thread)["run"] = run
        original(thread)

    threading.Thread.start = start  # type: ignore[method-assign,assignment]


def _follow_executors() -> None:
    """A pool's thread has the scope of each task in turn, whichever one it was started in."""
    original: Callable[..., Any] = concurrent.futures.ThreadPoolExecutor.submit
    pickles_its_tasks = getattr(concurrent.futures, "InterpreterPoolExecutor", ())

    @functools.wraps(original)
    def submit(pool: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        task = function if isinstance(pool, pickles_its_tasks) else _in_these_surroundings(function)
        return original(pool, task, *args, **kwargs)

    concurrent.futures.ThreadPoolExecutor.submit = submit  # type: ignore[method-assign]


def _follow_thread_pools() -> None:
    def following(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def hand_over(pool: object, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return original(pool, _in_these_surroundings(func), *args, **kwargs)

        return hand_over

    pool = sys.modules["multiprocessing.pool"].ThreadPool
    for name in ("apply_async", "map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered"):
        setattr(pool, name, following(getattr(pool, name)))


def _follow_backward_passes() -> None:
    """Autograd's threads get the scope that the calling thread has entered last, which may be another task's."""
    autograd = sys.modules["torch"].autograd
    original = autograd._engine_run_backward

    @functools.wraps(original)
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        _core.relay_scope()
        return original(*args, **kwargs)

    autograd._engine_run_backward = run_backward


@functools.cache
def follow() -> None:
    """Comes before the first scope, so a program that has none is left as it is."""
    _core.follow_scopes(True)
    atexit.register(_core.follow_scopes, False)
    _follow_threads()
    _follow_executors()
    after_importing("multiprocessing.pool", _follow_thread_pools)
    after_importing("torch", _follow_backward_passes)
