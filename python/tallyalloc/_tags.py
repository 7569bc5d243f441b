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
        self.tags: list[tag] = []


_open = _OpenTags()


def _push(opened: "tag") -> None:
    opened._push()
    _open.tags.append(opened)


def _pop() -> None:
    _core.pop_tag()
    del _open.tags[-1:]


def _being_traced() -> bool:
    """Whether torch.compile is reading this code. A call into the library would end its graph."""
    return "torch.compiler" in sys.modules and sys.modules["torch.compiler"].is_dynamo_compiling()


class _Suspendable:
    """The tags of a generator or a coroutine, which are open only while it runs."""

    def __init__(self, outermost: "tag") -> None:
        self._tags = [outermost]

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        depth = len(_open.tags)
        try:
            for it in self._tags:
                _push(it)
            yield
        finally:
            self._tags = _open.tags[depth:]
            for _ in self._tags:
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
            raise TypeError(f"a {type(self).__name__}'s name is a str, not {type(name).__name__}")
        self._name = name

    def _push(self) -> None:
        _core.push_tag(encodable(self._name).encode())

    def _is_skipped(self) -> bool:
        return _being_traced()

    def __enter__(self) -> None:
        if not self._is_skipped():
            _push(self)

    def __exit__(self, *_: object) -> None:
        if not self._is_skipped():
            _pop()

    def __call__(self, function: _Function) -> _Function:
        # torch.compile can enter only an object that it has seen being made.
        kind, name = type(self), self._name

        def plain(*args: Any, **kwargs: Any) -> Any:
            with kind(name):
                return function(*args, **kwargs)

        def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            steps = function(*args, **kwargs)
            return (yield from steps if self._is_skipped() else _Suspendable(self).drive(steps))

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            return await _Suspendable(self).drive(function(*args, **kwargs))

        async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
            tags, steps = _Suspendable(self), function(*args, **kwargs)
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
