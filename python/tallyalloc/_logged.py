"""The figures that the callbacks put into a training run's logs."""

import contextlib
import json
import sys
import time
from typing import Any

from . import _core
from ._ledger import warn_unless_in_use

_IN_BYTES = ("allocated", "reserved", "peak_allocated", "peak_reserved", "paused", "overflowed")
_PATIENCE = 2
#: The ranks that were not in time for the last entry. Rank 0 does not wait for them again.
_late: set[int] = set()


def figures(step: int) -> dict[str, float]:
    """Of this process's fullest GPU, or of host memory if it uses none. Rank 0 gives those of the fullest rank."""
    warn_unless_in_use()
    devices = _core.figures_by_device()
    if not devices:
        return {}
    fullest = devices[max(devices, key=lambda it: (not it.startswith("cpu"), devices[it]["reserved"]))]
    own = {f"memory/{name}_mib": round(fullest[name] / 2**20, 2) for name in _IN_BYTES}
    own |= {f"memory/{name}": float(fullest[name]) for name in ("releases", "out_of_memory_errors")}
    dist: Any = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_available() or not dist.is_initialized():
        return own
    own["memory/rank"] = float(dist.get_rank())
    # A fake process group has no real store.
    with contextlib.suppress(RuntimeError):
        store = dist.PrefixStore("tallyalloc", dist.distributed_c10d._get_default_store())
        store.set(str(dist.get_rank()), json.dumps([step, own]))
        if dist.get_rank() == 0:
            ranks = _collect(store, dist.get_world_size(), step)
            return max([own, *ranks], key=lambda it: (it["memory/reserved_mib"], it["memory/allocated_mib"]))
    return own


def _collect(store: Any, ranks: int, step: int) -> list[dict[str, float]]:
    """Through the job's store. A collective would hang a job in which only some ranks log."""
    latest: dict[int, dict[str, float]] = {}
    waiting, deadline = set(range(1, ranks)), time.monotonic() + _PATIENCE
    while True:
        present = [it for it in waiting if store.check([str(it)])]
        for rank, text in zip(present, store.multi_get(list(map(str, present))) if present else [], strict=True):
            its_step, latest[rank] = json.loads(text)
            if its_step >= step:
                waiting.remove(rank)
        if waiting <= _late or time.monotonic() >= deadline:
            break
        time.sleep(0.005)
    _late.clear()
    _late.update(waiting)
    return list(latest.values())
