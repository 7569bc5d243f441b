"""The figures that the callbacks put into a training run's logs."""

from . import _core
from ._ledger import warn_unless_in_use

_IN_BYTES = ("allocated", "reserved", "peak_allocated", "peak_reserved", "paused", "overflowed")


def figures() -> dict[str, float]:
    """Of this process's fullest GPU, or of host memory if it uses none."""
    warn_unless_in_use()
    devices = _core.figures_by_device()
    if not devices:
        return {}
    fullest = devices[max(devices, key=lambda it: (not it.startswith("cpu"), devices[it]["reserved"]))]
    logged = {f"memory/{name}_mib": round(fullest[name] / 2**20, 2) for name in _IN_BYTES}
    return logged | {f"memory/{name}": float(fullest[name]) for name in ("releases", "out_of_memory_errors")}
