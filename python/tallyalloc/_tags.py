"""Tags and regions: names that allocations are attributed to."""

import contextlib
import functools
import inspect
import sys
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any, TypeVar, cast

from . import _core, _handovers
from ._devices import Selection, as_in_ledger
from ._served import require_use, serves
from ._text import encodable

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Opener = Callable[[], contextlib.AbstractContextManager[None]]


def _being_traced() -> bool:
    """Whether torch.compile is reading this code. A call into the library would end its graph."""
    return "torch.compiler" in sys.modules and sys.modules["torch.compiler"].is_dynamo_compiling()


def _drive(steps: Generator[Any, Any, Any], opener: _Opener) -> Generator[Any, Any, Any]:
    """Like `with opener(): yield from steps`, but the consumer is outside the scopes."""
    own, given = _core.Detour(), None
    resume: Callable[[Any], Any] = steps.send
    with contextlib.ExitStack() as ending:
        with own:
            ending.enter_context(opener())
        while True:
            # Held in a list and popped, so that this frame keeps no tensor alive while it is suspended.
            try:
                with own:
                    produced = [resume(given)]
            except StopIteration as end:
                return end.value
            given = None
            try:
                resume, given = steps.send, (yield produced.pop())
            except GeneratorExit:
                with own:
                    steps.close()
                raise
            except BaseException as error:
                resume, given = steps.throw, error


def _decorate(function: _Function, kind: Callable[[str], Any], name: str) -> _Function:
    # torch.compile can enter only an object that it has seen being made.
    def plain(*args: Any, **kwargs: Any) -> Any:
        with kind(name):
            return function(*args, **kwargs)

    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        steps = function(*args, **kwargs)
        return (yield from steps if kind is tag and _being_traced() else _drive(steps, lambda: kind(name)))

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        with kind(name):
            return await function(*args, **kwargs)

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        own, steps = _core.Detour(), function(*args, **kwargs)

        async def inside(step: Any) -> Any:
            with own:
                return await step

        with contextlib.ExitStack() as ending:
            with own:
                ending.enter_context(kind(name))
            step = steps.asend(None)
            while True:
                try:
                    step = steps.asend((yield await inside(step)))
                except StopAsyncIteration:
                    return
                except GeneratorExit:
                    await inside(steps.aclose())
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


def _device_about_to_be_used() -> Selection:
    """None is named while a rank may not have chosen its GPU yet, as looking at another would open that one."""
    if serves("cuda"):
        cuda = sys.modules["torch"].cuda
        if cuda.is_initialized():
            return as_in_ledger(Selection("cuda", cuda.current_device()))
        if cuda.device_count() == 1:
            return as_in_ledger(Selection("cuda", 0))
    return Selection()


class _Name(_core.Name):
    def __init__(self, kind: Callable[[str], Any], name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a {kind.__name__}'s name is a str, not {type(name).__name__}")
        super().__init__(encodable(name), kind is region)
        self._kind, self._name = kind, name

    def _prepare(self) -> None:
        if self._kind is region:
            require_use()
            device = _device_about_to_be_used()
            _core.check_regions(device.type, device.number or 0)
        _handovers.follow()

    def __call__(self, function: _Function) -> _Function:
        return _decorate(function, self._kind, self._name)


class _Skipped:
    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass

    def __call__(self, function: _Function) -> _Function:
        return function


def tag(name: str) -> _Name | _Skipped:
    """Attributes what is allocated in a `with` block, or in a decorated function, to a name. Tags nest.

    Each asyncio task has its own tags. Work that is handed to another thread has those that were open then, until they
    close. A decorated generator keeps its tags from its consumer. Where torch.compile traces, a tag does nothing.
    """
    return _Skipped() if _being_traced() else _Name(tag, name)


def region(name: str) -> _Name:
    """A tag whose blocks share no page with any others, so that `pause(name)` can give back all their memory.

    Regions nest, and a block belongs to the innermost. A name may be entered again, on any thread.

    Raises:
        RuntimeError: On entry, if the device cannot have pages. The message says why.
    """
    return _Name(region, name)
