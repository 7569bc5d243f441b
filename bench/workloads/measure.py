"""Runs workloads under one allocator, and prints a line of JSON for each.

usage: measure.py ALLOCATOR WORKLOAD...

The peaks are the process's, so only the first workload's are its own.
"""

import ctypes
import json
import os
import random
import sys
import time
from typing import Any

ALLOCATORS = ("torch-native", "torch-expandable", "tallyalloc", "tallyalloc-pluggable")


def choose(allocator: str) -> None:
    if allocator not in ALLOCATORS:
        sys.exit(f"the allocator is one of {', '.join(ALLOCATORS)}, not {allocator!r}")
    if allocator == "torch-expandable":
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    if allocator.startswith("tallyalloc"):
        import tallyalloc

        route: Any = allocator.partition("-")[2] or None
        tallyalloc.install(route=route, mode="pages", cpu=os.environ.get("TINY") == "1")


def peaks(allocator: str) -> tuple[int, int]:
    """Requested and reserved bytes."""
    import torch

    if not allocator.startswith("tallyalloc"):
        stats = torch.cuda.memory_stats()
        return stats.get("requested_bytes.all.peak", 0), stats.get("reserved_bytes.all.peak", 0)
    # By the C ABI, which both routes have: the leading fields of tally_figures, over all devices.
    figures = (ctypes.c_uint64 * 7)()
    ctypes.CDLL("libtallyalloc.so.0").tally_get_figures(-1, -1, figures, ctypes.c_size_t(ctypes.sizeof(figures)))
    return figures[4], figures[6]


def measure(allocator: str, name: str) -> dict[str, Any]:
    import torch
    import workloads

    if name not in workloads.WORKLOADS:
        import sharded  # noqa: F401

    random.seed(name)
    torch.manual_seed(0)
    losses, ends = [], []
    for loss in workloads.WORKLOADS[name]():
        if not workloads.TINY:
            torch.cuda.synchronize()
        ends.append(time.perf_counter())
        losses.append(float(loss))
    requested, reserved = peaks(allocator)
    return {
        "workload": name,
        "allocator": allocator,
        "losses": losses,
        "second_half_seconds": ends[-1] - ends[len(ends) // 2 - 1],
        "peak_requested_bytes": requested,
        "peak_reserved_bytes": reserved,
    }


def main() -> None:
    allocator, *names = sys.argv[1:]
    choose(allocator)
    for name in names:
        print(json.dumps(measure(allocator, name)), flush=True)


if __name__ == "__main__":
    main()
