"""Runs one workload on tallyalloc through PyTorch's pluggable allocator, and prints its figures as JSON.

usage: pluggable.py LIBRARY MODULE WORKLOAD
"""

import ctypes
import importlib
import json
import random
import sys
import time

import torch

TALLY_CUDA, TALLY_ALL = 0, -1
# The leading fields of tally_figures.
FIGURES = ("requested", "allocated", "pending", "reserved", "peak_requested", "peak_allocated", "peak_reserved")


def install(path: str) -> ctypes.CDLL:
    library = ctypes.CDLL(path)
    library.tally_last_error.restype = ctypes.c_char_p
    if library.tally_configure(b"streams=durable") != 0:
        raise RuntimeError(library.tally_last_error().decode())
    pluggable = torch.cuda.memory.CUDAPluggableAllocator(path, "tally_malloc", "tally_free")
    pluggable.allocator().set_record_stream_fn(ctypes.cast(library.tally_record_stream, ctypes.c_void_p).value)
    pluggable.allocator().set_reset_fn(ctypes.cast(library.tally_release, ctypes.c_void_p).value)
    torch.cuda.memory.change_current_allocator(pluggable)
    return library


def figures(library: ctypes.CDLL) -> dict[str, int]:
    values = (ctypes.c_uint64 * len(FIGURES))()
    library.tally_get_figures(TALLY_CUDA, TALLY_ALL, values, ctypes.c_size_t(ctypes.sizeof(values)))
    return dict(zip(FIGURES, values, strict=True))


def main() -> None:
    path, module, name = sys.argv[1:]
    library = install(path)
    jobs = importlib.import_module(module)
    random.seed(name)
    torch.manual_seed(0)
    ends = []
    for _ in jobs.WORKLOADS[name]():
        torch.cuda.synchronize()
        ends.append(time.perf_counter())
    counts = figures(library)
    efficiency = counts["peak_requested"] / counts["peak_reserved"]
    seconds = round(ends[-1] - ends[0], 3)
    print(json.dumps({"workload": name, **counts, "efficiency": efficiency, "seconds_after_first_step": seconds}))


if __name__ == "__main__":
    main()
