"""Tells the library of things that PyTorch does without calling its allocator."""

import functools
import os
import re
from collections.abc import Callable
from typing import Any

from . import _core
from ._startup.tallyalloc_import_watcher import after_importing

#: The names that the function for changing the allocator's settings has had.
_SETTERS = ("_accelerator_setAllocatorSettings", "_cuda_cudaCachingAllocator_set_allocator_settings")
#: The modules that load or start UCX or Mooncake as they are imported.
_TRANSPORTS = ("mpi4py.MPI", "nixl", "ucp", "ucxx", "mooncake.engine", "mooncake.store")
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


def follow_external_streams(torch: Any) -> None:
    """Such a stream may use any tensor without ever allocating one."""
    wrap = torch.cuda.ExternalStream.__new__

    @functools.wraps(wrap)
    def external_stream(*args: object, **kwargs: object) -> Any:
        stream = wrap(*args, **kwargs)
        _core.meet_stream(stream.device_index, stream.cuda_stream)
        return stream

    torch.cuda.ExternalStream.__new__ = staticmethod(external_stream)
    original = torch._C._cuda_getStreamFromExternal

    @functools.wraps(original)
    def from_external(handle: int, device: int) -> tuple[int, int, int]:
        parts: tuple[int, int, int] = original(handle, device)
        _core.meet_stream(parts[1], handle)
        return parts

    torch._C._cuda_getStreamFromExternal = from_external


def follow_transports() -> None:
    """Has a network library count from its import on, even if the requests after that are served from the cache."""
    for name in _TRANSPORTS:
        after_importing(name, _core.review_transports, before=_core.expect_transport)


def keep_pool_plugins_alive(torch: Any) -> None:
    """Before 2.11 a MemPool hands over a bare pointer, and its last segment can outlive it."""
    kept = set()
    original = torch.cuda.MemPool.__init__

    @functools.wraps(original)
    def initialise(self: object, allocator: object = None, *args: object, **kwargs: object) -> None:
        kept.add(allocator)
        original(self, allocator, *args, **kwargs)

    torch.cuda.MemPool.__init__ = initialise
