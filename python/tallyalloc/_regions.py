"""Regions, which can be paused and resumed, and blocks that have overflowed. See docs/pausing.md."""

import contextlib
import sys
import warnings
from collections.abc import Iterator

from . import _core
from ._devices import Selection, as_in_ledger
from ._errors import InstallError
from ._served import is_in_use, serves
from ._tags import tag
from ._text import encodable


def _require_use() -> None:
    if not is_in_use():
        raise InstallError(
            "tallyalloc is not installed, so it has no memory to pause: call tallyalloc.install() before CUDA starts, "
            "or start the job with `tallyalloc run`"
        )


def _device_about_to_be_used() -> Selection:
    """None is named while a rank may not have chosen its GPU yet, as looking at another would open that one."""
    if serves("cuda"):
        cuda = sys.modules["torch"].cuda
        if cuda.is_initialized():
            return as_in_ledger(Selection("cuda", cuda.current_device()))
        if cuda.device_count() == 1:
            return as_in_ledger(Selection("cuda", 0))
    return Selection()


class region(tag):
    """A tag whose blocks share no page with any others, so that `pause(name)` can give back all their memory.

    Regions nest, and a block belongs to the innermost. A name may be entered again, on any thread.

    Raises:
        RuntimeError: On entry, if the device cannot have pages. The message says why.
    """

    def _push(self) -> None:
        _require_use()
        device = _device_about_to_be_used()
        _core.check_regions(device.type, device.number or 0)
        _core.push_region(encodable(self._name))

    def _is_skipped(self) -> bool:
        return False


def _checked(name: str | None) -> str | None:
    if not isinstance(name, str | None):
        raise TypeError(f"a region's name is a str, not {type(name).__name__}")
    return name if name is None else encodable(name)


@contextlib.contextmanager
def _moving() -> Iterator[None]:
    _require_use()
    try:
        yield
    except MemoryError as error:
        raise getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)(*error.args) from None


def pause(name: str | None = None, keep: bool = True) -> int:
    """Waits for the device, and gives back a region's memory. Its tensors must not be used until `resume()`.

    Args:
        name: None takes all device memory that is on pages, in a region or not. A warning says what had to stay.
        keep: Whether the contents wait in host memory. If not, they are undefined after the resume.

    Returns:
        The bytes of the live blocks that this call has paused.

    Raises:
        torch.OutOfMemoryError: The host has no room for the contents. Nothing has been paused.
        RuntimeError: A graph is being captured.
        ValueError: There is no such region, or another process has some of the memory open.
    """
    with _moving():
        moved, stayed = _core.pause(_checked(name), bool(keep))
    if stayed:
        warnings.warn(f"tallyalloc: {stayed}", RuntimeWarning, stacklevel=2)
    return moved


def resume(name: str | None = None) -> int:
    """Gives a paused region, or all that is paused, memory again at the same addresses. Returns the bytes moved.

    Raises:
        torch.OutOfMemoryError: It does not fit. It stays paused with its contents, and the call may be repeated.
    """
    with _moving():
        return _core.resume(_checked(name))


def bring_back() -> int:
    """Moves the blocks that have overflowed to the device, as far as there is room. Returns the bytes moved.

    Call it between steps: no thread may queue work on those blocks meanwhile. If there are none, it does not wait.
    """
    with _moving():
        return _core.bring_back()
