"""MemTracker: the ledger and the release rule, for objects that the user reports."""

import numbers
import os
from collections import Counter
from typing import TYPE_CHECKING, Union

from . import _core, _served
from . import device as helpers
from ._devices import Device, select
from ._storages import storages_of
from ._text import encodable, format_bytes

if TYPE_CHECKING:
    import torch

Counted = Union["torch.Tensor", "torch.nn.Module"]
_LARGEST = (1 << 64) - 1


class MemTracker:
    """Counts the tensors and modules that it is handed, and releases a device's cache when enough has been freed.

    It works under any allocator, keeps no reference to what it counts, and is thread-safe.
    """

    def __init__(self, auto_gc_bytes: int | str | None = "auto") -> None:
        self._counts = _core.Tracker()
        self.set_auto_gc(auto_gc_bytes)

    def set_auto_gc(self, bytes_threshold: int | str | None) -> None:
        """The freed bytes at which a device is released, as a number or as text such as "1GiB". 0 is never.

        "auto" and None are a third of the smallest visible CUDA device, or never if there is none.
        """
        if bytes_threshold is None or (isinstance(bytes_threshold, str) and bytes_threshold.lower() == "auto"):
            self._threshold = None
        elif isinstance(bytes_threshold, str) and (size := _core.parse_bytes(encodable(bytes_threshold))) is not None:
            self._threshold = size
        elif (
            isinstance(bytes_threshold, numbers.Integral)
            and not isinstance(bytes_threshold, bool)
            and int(bytes_threshold) >= 0
        ):
            self._threshold = int(bytes_threshold)
        else:
            raise ValueError(
                f"auto_gc_bytes must be an int >= 0, a size such as '1GiB', 'auto' or None, not {bytes_threshold!r}"
            )

    @property
    def auto_gc_bytes(self) -> int:
        """The threshold in force. Working out "auto" starts CUDA, so that waits until it is needed."""
        threshold = self._threshold
        if threshold is not None:
            return threshold
        import torch

        devices = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
        return min((int(torch.cuda.get_device_properties(it).total_memory) for it in devices), default=0) // 3

    def allocate(self, ob: Counted | tuple[Counted, ...]) -> None:
        """Counts a tensor, a module's parameters and buffers, or each of a tuple of those."""
        sizes = _sizes_of(ob)
        self._counts.allocate([_core.Amount(it.type, it.index or 0, size, False) for it, size in sizes.items()])
        self._debug("allocate", sizes)

    def free(self, ob: Counted | tuple[Counted, ...]) -> None:
        """Counts the same as freed, and releases each of its devices that has reached the threshold."""
        sizes = _sizes_of(ob)
        releasable = {it for it in sizes if _can_release(it)}
        if releasable:
            self._counts.set_threshold(min(self.auto_gc_bytes, _LARGEST))
        due = self._counts.free([_core.Amount(it.type, it.index or 0, sizes[it], it in releasable) for it in sizes])
        try:
            while due:
                _release(due[0].type, due[0].index)
                del due[0]
        finally:
            for undone in due:
                self._counts.revoke(undone)
        self._debug("free", sizes)

    def allocated(self, device: Device | None = None) -> tuple[int, str]:
        """Bytes and their text: of all devices, of a type such as "cuda", or of one device."""
        size = self._figure("allocated", device)
        return size, format_bytes(size)

    def freed(self, device: Device | None = None) -> tuple[int, str]:
        """The same for what has been freed since each device's last release."""
        size = self._figure("freed_since_release", device)
        return size, format_bytes(size)

    def releases(self, device: Device | None = None) -> int:
        """How many releases this tracker has run."""
        return self._figure("releases", device)

    def reset(self) -> None:
        """Clears the byte and release counts. The threshold stays."""
        self._counts.reset()

    def _figure(self, name: str, device: Device | None) -> int:
        return self._counts.figures(*select(device))[name]

    def _debug(self, action: str, sizes: dict["torch.device", int]) -> None:
        if os.environ.get("DEBUG") == "1":
            amounts = ", ".join(f"{format_bytes(size)} on {device}" for device, size in sizes.items())
            print(f"[{action}] {amounts or 'nothing'}\n{self._counts.summary(not os.environ.get('NO_COLOR'))}", end="")


def _sizes_of(given: object) -> dict["torch.device", int]:
    import torch

    sizes: Counter[torch.device] = Counter()
    for item in given if isinstance(given, tuple) else (given,):
        if not isinstance(item, torch.Tensor | torch.nn.Module):
            raise TypeError(f"MemTracker counts a tensor, a module or a tuple of those, not {type(item).__name__}")
        for storage in storages_of([item] if isinstance(item, torch.Tensor) else [*item.parameters(), *item.buffers()]):
            sizes[storage.device] += storage.size
    return sizes


def _can_release(device: "torch.device") -> bool:
    import torch

    if _served.serves(device.type):
        return True
    # Waiting for the device would break a capture. The count stands, so the next free releases.
    if device.type == "cuda":
        return not torch.cuda.is_current_stream_capturing()
    return device.type in ("xpu", "mps", "npu") and helpers.is_available(device.type)


def _release(kind: str, index: int) -> None:
    # tallyalloc's own release waits for the streams that matter, and keeps out of captures.
    if not _served.serves(kind):
        helpers.synchronize(f"{kind}:{index}")
    helpers.empty_cache(kind if kind == "cpu" else f"{kind}:{index}")
