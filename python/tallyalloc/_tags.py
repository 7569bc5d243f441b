"""Tags: names that a thread's allocations are attributed to."""

import contextlib
import functools
import inspect
import sys
import threading
import types
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from typing import Any, TypeVar, cast

from . import _core
from ._text import encodable

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _OpenTags(threading.local):
    def __init__(self) -> None:
        #: Those that Python code has opened on this thread, the outermost first.
        self.names: list[str] = []


_open = _OpenTags()


def _push(name: str) -> None:
    _core.push_tag(encodable(name).encode())
    _open.names.append(name)


def _pop() -> None:
    _core.pop_tag()
    del _open.names[-1:]


def _being_traced() -> bool:
    """Whether torch.compile is reading this code. A call into the library would end its graph."""
    return "torch.compiler" in sys.modules and sys.modules["torch.compiler"].is_dynamo_compiling()


class _Suspendable:
    """The tags of a generator or a coroutine, which are open only while it runs."""

    def __init__(self, name: str) -> None:
        self._names = [name]

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        depth = len(_open.names)
        try:
            for name in self._names:
                _push(name)
            yield
        finally:
            self._names = _open.names[depth:]
            for _ in self._names:
                _pop()

    @types.coroutine
    def drive(self, steps: Any) -> Generator[Any, Any, Any]:
        """Like `yield from steps`."""
        resume, given = steps.send, None
        while True:
            # Held in a list and popped, so that this frame keeps no tensor alive while it is suspended.
            try:
                with self._running():
                    produced = [resume(given)]
            except StopIteration as end:
                return end.value
            given = None
            try:
                resume, given = steps.send, (yield produced.pop())
            except GeneratorExit:
                with self._running():
                    steps.close()
                raise
            except BaseException as error:
                resume, given = steps.throw, error


class tag(contextlib.ContextDecorator):
    """Attributes what this thread allocates, in a `with` block or a decorated function, to a name. Tags nest.

    On a generator or a coroutine, the tag is open whenever that runs, and closed while it is suspended.
    Inside code that torch.compile traces, a tag does nothing.
    """

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a tag's name is a str, not {type(name).__name__}")
        self._name = name

    def __enter__(self) -> None:
        if not _being_traced():
            _push(self._name)

    def __exit__(self, *_: object) -> None:
        if not _being_traced():
            _pop()

    def __call__(self, function: _Function) -> _Function:
        name = self._name

        def plain(*args: Any, **kwargs: Any) -> Any:
            with tag(name):
                return function(*args, **kwargs)

        def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            steps = function(*args, **kwargs)
            return (yield from steps if _being_traced() else _Suspendable(name).drive(steps))

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            return await _Suspendable(name).drive(function(*args, **kwargs))

        async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
            tags, steps = _Suspendable(name), function(*args, **kwargs)
            step = steps.asend(None)
            while True:
                try:
                    step = steps.asend((yield await tags.drive(step)))
                except StopAsyncIteration:
                    return
                except GeneratorExit:
                    await tags.drive(steps.aclose())
                    raise
                except BaseException as error:
                    if steps.ag_frame is None:
                        raise
                    step = steps.athrow(error)

        kinds = (
            (inspect.isgeneratorfunction, generator),
            (inspect.iscoroutinefunction, coroutine),
            (inspect.isasyncgenfunction, async_generator),
        )
        wrapper = next((it for is_kind, it in kinds if is_kind(function)), plain)
        return cast(_Function, functools.wraps(function)(wrapper))
