"""Tells the library of things that PyTorch does without calling its allocator."""

import contextlib
import functools
import os
import re
from collections.abc import Callable
from typing import Any

from . import _core

#: The names that the function for changing the allocator's settings has had.
_SETTERS = ("_accelerator_setAllocatorSettings", "_cuda_cudaCachingAllocator_set_allocator_settings")
_BACKEND = re.compile(r"(^|,)\s*backend\s*:\s*(native|cudaMallocAsync|hipMallocAsync|tallyalloc)\s*(?=,|$)")


def parse_settings_now(torch: Any) -> None:
    """PyTorch parses its settings late, and then asserts that their `backend` names the allocator in place."""
    text = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", os.environ.get("PYTORCH_ALLOC_CONF", ""))
    if _BACKEND.search(text):
        next(getattr(torch._C, name) for name in _SETTERS if hasattr(torch._C, name))(text)


def follow_settings(torch: Any, serves_pinned: Callable[[], bool]) -> None:
    """Has a change of settings take effect from the next request on, even if that is served from the cache."""

    def following(original: Callable[[str], None]) -> Callable[[str], None]:
        @functools.wraps(original)
        def change_settings(text: str) -> None:
            original(_BACKEND.sub("", text).removeprefix(",") if isinstance(text, str) else text)
            _core.review_torch_settings(text, serves_pinned())

        return change_settings

    for name in _SETTERS:
        if hasattr(torch._C, name):
            setattr(torch._C, name, following(getattr(torch._C, name)))


def follow_green_contexts(torch: Any) -> None:
    """A green context has a default stream of its own, which a request served from the cache would not reveal."""
    # The class was written in C++ at first, and later in Python.
    in_python = getattr(getattr(torch.cuda, "green_contexts", None), "GreenContext", None)
    green = getattr(torch._C, "_CUDAGreenContext", in_python)
    if green is None or not hasattr(green, "set_context") or torch.version.cuda is None:
        return
    original = green.set_context

    @functools.wraps(original)
    def set_context(self: object) -> None:
        original(self)
        _core.notice_green_context(torch.cuda.current_device())

    green.set_context = set_context


def add_to_snapshots(torch: Any) -> None:
    """PyTorch's segments are what is reserved on a device, so paused and overflowed memory gets a key of its own."""
    original = torch._C._cuda_memorySnapshot

    @functools.wraps(original)
    def take_snapshot(*args: object) -> dict[str, Any]:
        snapshot: dict[str, Any] = original(*args)
        snapshot["allocator"] = "tallyalloc"
        for device, place, address, size, blocks in _core.runs_off_device():
            if device.startswith("cpu"):
                continue
            run = {"device": int(device.partition(":")[2]), "address": address, "total_size": size}
            listed = [dict(zip(("address", "size", "requested_size"), it, strict=True)) for it in blocks]
            snapshot.setdefault(f"{place}_segments", []).append(run | {"blocks": listed})
        return snapshot

    torch._C._cuda_memorySnapshot = take_snapshot


def name_nccl(torch: Any) -> None:
    """For an NCCL that is linked into torch, and so is no library that could be asked."""
    with contextlib.suppress(AttributeError):
        major, minor, patch = torch.cuda.nccl.version()[:3]
        _core.assume_nccl_version(major * 10000 + minor * 100 + patch)


def keep_pool_plugins_alive(torch: Any) -> None:
    """Before 2.11 a MemPool hands over a bare pointer, and its last segment can outlive it."""
    kept = set()
    original = torch.cuda.MemPool.__init__

    @functools.wraps(original)
    def initialise(self: object, allocator: object = None, *args: object, **kwargs: object) -> None:
        kept.add(allocator)
        original(self, allocator, *args, **kwargs)

    torch.cuda.MemPool.__init__ = initialise
