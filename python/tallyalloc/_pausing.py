"""Pausing and resuming memory, and bringing back blocks that have overflowed. See docs/pausing.md."""

import contextlib
import itertools
import sys
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from . import _core, _objects, _replaceable
from ._served import require_use
from ._text import encodable, format_bytes

_pauses = itertools.count(1)


class _Target(NamedTuple):
    everything: bool
    regions: list[str]
    objects: list[_objects.Named]

    @classmethod
    def of(cls, *names: object) -> "_Target":
        given = [it for it in names if it is not None]
        regions = dict.fromkeys(encodable(it) for it in given if isinstance(it, str))
        return cls(not given, list(regions), [_objects.Named.of(it) for it in given if not isinstance(it, str)])

    def for_core(self) -> _core.PauseTarget:
        objects = [(encodable(it.name), _objects.addresses_of(it.tensors)) for it in self.objects]
        return _core.PauseTarget(self.everything, self.regions, objects)


@contextlib.contextmanager
def _moving() -> Iterator[None]:
    require_use()
    try:
        yield
    except MemoryError as error:
        raise getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)(*error.args) from None


def _training_state_left_behind(regions: list[str], moved: int) -> str:
    # It looks at every object in the process, so a job that pauses all the time pays only now and then.
    if (number := next(_pauses)) > 16 and number % 64 != 0:
        return ""
    left = _objects.training_state_on_device(regions)
    if left < moved:
        return ""
    return (
        f"{format_bytes(left)} of gradients and optimizer state stays on the device, as it was made outside the region "
        "of its parameters. pause(model, optimizer) takes all of it"
    )


def pause(name: object = None, *more: object, keep: bool = True) -> int:
    """Waits for the device, and gives back the memory of what is named. That must not be used until `resume()`.

    Args:
        name: A module, with its gradients; an optimizer, for its state; a tensor; a container of these; or the name of
            a region. None takes all device memory that is on pages.
        more: More of the same. A bool at the end is `keep`.
        keep: Whether the contents wait in host memory. If not, those that the program can put back are undefined after
            the resume: parameters, and other large tensors that are not hidden state of a module.

    Returns:
        The bytes of the live blocks that this call has paused. If that is less than expected, a warning says why.

    Raises:
        torch.OutOfMemoryError: The host has no room for the contents.
        RuntimeError: A graph is being captured.
        ValueError: There is no such region, or another process has some of the memory open.
    """
    if more and isinstance(more[-1], bool):
        keep, more = more[-1], more[:-1]
    with _moving():
        target, has_torch = _Target.of(name, *more), "torch" in sys.modules
        kept, droppable = [], None
        if not keep and has_torch:
            kept = _replaceable.hidden_state() + _replaceable.partly_named(target.objects)
            droppable = _replaceable.within_reach() if target.everything else None
        moved, warning = _core.pause(target.for_core(), bool(keep), kept, droppable)
    if not warning and has_torch and target.regions and moved:
        warning = _training_state_left_behind(target.regions, moved)
    if warning:
        warnings.warn(f"tallyalloc: {warning}", RuntimeWarning, stacklevel=2)
    return moved


def resume(name: object = None, *more: object) -> int:
    """Gives what is named, or all that is paused, memory again at the same addresses. Returns the bytes moved.

    Raises:
        torch.OutOfMemoryError: It does not fit. It stays paused with its contents, and the call may be repeated.
    """
    with _moving():
        return _core.resume(_Target.of(name, *more).for_core())


def bring_back() -> int:
    """Moves the blocks that have overflowed to the device, as far as there is room. Returns the bytes moved.

    Call it between steps: no thread may queue work on those blocks meanwhile. If there are none, it does not wait.
    """
    with _moving():
        return _core.bring_back()
