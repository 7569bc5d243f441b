"""The same few calls for any kind of device: cuda, hip, cpu, xpu, mps and npu.

Each takes a type, one device, or None for torch's accelerator and failing that the CPU. A GPU type alone means its
current device. Where tallyalloc serves the device the answer is tallyalloc's, and elsewhere torch's. On a device
that is absent, or has no such thing, an action does nothing and a figure is 0.
"""

import contextlib
from typing import Any

from . import _core, _served
from ._devices import Device, Selection, as_in_ledger, select

__all__ = [
    "device_count",
    "empty_cache",
    "is_available",
    "max_memory_allocated",
    "reset_max_memory_allocated",
    "reset_peak_memory_stats",
    "synchronize",
]

_TYPES = ("cuda", "hip", "cpu", "xpu", "mps", "npu")


def _resolve(device: Device | None) -> tuple[Selection, Any]:
    """The device, and torch's module for it, or None if there is no such device here."""
    import torch

    if device is None:
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    chosen = select(device)
    if chosen.type not in _TYPES:
        raise ValueError(f"the device types are {', '.join(_TYPES)}, not {chosen.type!r}")
    # PyTorch for ROCm calls its devices cuda.
    if chosen.type == "hip" and torch.version.hip:
        chosen = chosen._replace(type="cuda")
    module = getattr(torch, str(chosen.type), None)
    if module is None or not module.is_available():
        return chosen, None
    return chosen, module if chosen.type == "cpu" or (chosen.number or 0) < module.device_count() else None


def _in_the_ledger(chosen: Selection, module: Any) -> Selection | None:
    """None unless tallyalloc serves the device. Does not start CUDA."""
    if module is None or not _served.serves(chosen.type):
        return None
    if chosen.type != "cpu" and chosen.number is None:
        chosen = chosen._replace(number=module.current_device() if module.is_initialized() else 0)
    return as_in_ledger(chosen)


def _call(chosen: Selection, module: Any, name: str) -> Any:
    """Runs one of torch's functions on the device, and leaves the current device as it was."""
    started = module is not None and getattr(module, "is_initialized", lambda: True)()
    if not started or not hasattr(module, name):
        return None
    several = chosen.number is not None and hasattr(module, "device")
    with module.device(chosen.number) if several else contextlib.nullcontext():
        return getattr(module, name)()


def is_available(device: Device | None = None) -> bool:
    return _resolve(device)[1] is not None


def device_count(device: Device | None = None) -> int:
    """How many devices there are of this one's type."""
    module = _resolve(select(device).type)[1]
    return 0 if module is None else int(module.device_count())


def synchronize(device: Device | None = None) -> None:
    """Waits for all the device's work."""
    _call(*_resolve(device), "synchronize")


def empty_cache(device: Device | None = None) -> None:
    """Returns idle memory. A type alone means all its devices."""
    chosen, module = _resolve(device)
    if _in_the_ledger(chosen, module):
        _core.release(*as_in_ledger(chosen))
    else:
        _call(chosen, module, "empty_cache")


def max_memory_allocated(device: Device | None = None) -> int:
    chosen, module = _resolve(device)
    if ours := _in_the_ledger(chosen, module):
        return _core.figures(*ours)["peak_allocated"]
    return int(_call(chosen, module, "max_memory_allocated") or 0)


def reset_peak_memory_stats(device: Device | None = None) -> None:
    chosen, module = _resolve(device)
    if ours := _in_the_ledger(chosen, module):
        _core.reset_peaks(*ours)
    else:
        _call(chosen, module, "reset_peak_memory_stats")


def reset_max_memory_allocated(device: Device | None = None) -> None:
    """Resets all the peaks, as torch's function of this name does."""
    reset_peak_memory_stats(device)
