"""What CuPy calls to allocate. Importing this imports CuPy.

The library is called without the GIL, as an allocation or a free may wait for the device.
"""

import ctypes
import gc
import threading
from collections.abc import Callable
from ctypes import POINTER, c_int, c_size_t, c_void_p
from typing import Any

import cupy
from cupy.cuda import runtime
from cupy_backends.cuda.stream import get_default_stream_ptr

from . import _core

# From tallyalloc.h and instance.h.
_GPU, _GPU_NAME = (1, "hip") if runtime.is_hip else (0, "cuda")
_CPU, _PINNED = 2, 1
_OUT_OF_MEMORY, _CAPTURING = 1, 5
_OWN_STREAM = c_void_p(-1)
#: kNoStream in the library: the block's own stream may have been destroyed.
_NO_STREAM = c_void_p(-2)
#: What CuPy means by null: the per-thread stream under CUPY_CUDA_PER_THREAD_DEFAULT_STREAM.
_NULL_STREAM = runtime.streamPerThread if get_default_stream_ptr() == runtime.streamPerThread else 0
_ERROR_MEMORY_ALLOCATION = 2  # The same in CUDA and HIP.

_library = ctypes.CDLL(_core.library_path())


def _function(name: str, *arguments: Any, result: Any = c_int) -> Any:
    function = getattr(_library, f"tally_{name}")
    function.argtypes, function.restype = arguments, result
    return function


_allocate = _function("allocator_allocate", c_void_p, POINTER(c_void_p), c_size_t, c_size_t, c_int, c_int, c_void_p)
_deallocate = _function("allocator_deallocate", c_void_p, c_void_p, c_int, c_int, c_void_p)
_release = _function("allocator_release", c_void_p, c_int, c_int)
_enable_peer = _function("allocator_enable_peer", c_void_p, c_int, c_int, c_int)
_create_pool = _function("pool_create", POINTER(c_void_p), c_void_p, c_int, c_int)
_begin_capture = _function("pool_begin_capture", c_void_p, c_void_p)
_end_capture = _function("pool_end_capture", c_void_p)
_process_allocator = _function("process_allocator", POINTER(c_void_p))
_mode = _function("mode", c_int, c_int, result=ctypes.c_char_p)
_settings = _function("settings", result=ctypes.c_char_p)
_last_error = _function("last_error", result=ctypes.c_char_p)

_allocator = c_void_p()
#: Guards the two below. A collection may run any code inside it.
_lock = threading.RLock()
_devices_in_use: set[int] = set()
#: CuPy does not say when a graph has gone, so these are never destroyed.
_graph_pools: dict[int, c_void_p] = {}

#: CuPy destroys a stream with its last reference, and a free records an event on the block's stream. Were that
#: reference the block's own, a collection of both could destroy the stream first.
_stream_of_block: dict[int, object] = {}
#: Under streams=durable, which route="pluggable" implies, a fence may name any stream that was ever seen.
_streams_kept_for_ever: dict[tuple[int, type], object] | None = None


def _message() -> str:
    return str(_last_error().decode(errors="backslashreplace"))


def _check(status: int) -> None:
    if status != 0:
        raise RuntimeError(f"tallyalloc: {_message()}")


class _Block:
    """Owns one block. CuPy reads `ptr` and `size` of pinned memory."""

    __slots__ = ("address", "freed_on", "index", "size", "type")

    def __init__(self, size: int, type: int, index: int) -> None:
        self.address, self.size, self.type, self.index = c_void_p(), size, type, index
        self.freed_on = _OWN_STREAM

    @property
    def ptr(self) -> int:
        return self.address.value or 0

    def __int__(self) -> int:
        return self.ptr

    def allocate(self, stream: int) -> int:
        return int(_allocate(_allocator, self.address, self.size, 0, self.type, self.index, stream))

    # The module's globals may be gone by the time of the last blocks.
    def __del__(self, bound: Any = (_deallocate, _allocator, _stream_of_block, _check)) -> None:
        deallocate, allocator, streams, check = bound
        status = deallocate(allocator, self.address, self.type, self.index, self.freed_on) if self.address else 0
        streams.pop(id(self), None)
        check(status)


def _allocate_in_capture(block: _Block, stream: int) -> int:
    if block.type == _CPU:
        return block.allocate(0)
    with _lock:
        pool = _graph_pools.setdefault(block.index, c_void_p())
        if not pool:
            _check(_create_pool(pool, _allocator, _GPU, block.index))
        _check(_begin_capture(pool, stream))
        try:
            return block.allocate(stream)
        finally:
            _check(_end_capture(pool))


def _fill(block: _Block) -> int:
    """Allocates on the current stream, and gives the status."""
    stream = cupy.cuda.get_current_stream()
    handle = stream.ptr or _NULL_STREAM
    _stream_of_block[id(block)] = stream
    # Holding an ExternalStream does not keep the stream behind it alive.
    if isinstance(stream, cupy.cuda.ExternalStream):
        block.freed_on = _NO_STREAM
    status = block.allocate(handle)
    if status == _CAPTURING:
        status = _allocate_in_capture(block, handle)
    if not _devices_in_use or _streams_kept_for_ever is not None:
        _keep_if_durable(stream)
    return status


def _keep_if_durable(stream: Any) -> None:
    global _streams_kept_for_ever
    with _lock:
        if _streams_kept_for_ever is None and b",streams=durable," in _settings():
            _streams_kept_for_ever = {}
    if _streams_kept_for_ever is not None:
        # By type too, so that a mere wrapper of a stream does not take the place of its owner.
        _streams_kept_for_ever.setdefault((stream.ptr, type(stream)), stream)


def _fill_or_collect(block: _Block) -> bool:
    """False if there is no room, even without unreachable arrays and what CuPy's own pools have cached."""
    status = _fill(block)
    if status == _OUT_OF_MEMORY:
        gc.collect()
        if block.type == _CPU:
            cupy.get_default_pinned_memory_pool().free_all_blocks()
        elif cupy.get_default_memory_pool().free_bytes() > 0:
            cupy.get_default_memory_pool().free_all_blocks()
        status = _fill(block)
    if status != _OUT_OF_MEMORY:
        _check(status)
    return status == 0


def _meet(device: int) -> None:
    """CuPy enables peer access without a word to its allocator, so pages are opened among the devices that it uses."""
    with _lock:
        for other in _devices_in_use - {device}:
            for visitor, owner in ((device, other), (other, device)):
                if (_mode(_GPU, owner) or b"").startswith(b"pages") and runtime.deviceCanAccessPeer(visitor, owner):
                    _check(_enable_peer(_allocator, _GPU, visitor, owner))
        _devices_in_use.add(device)


def _device_memory(size: int) -> Any:
    device = runtime.getDevice()
    block = _Block(size, _GPU, device)
    if size > 0:
        if not _fill_or_collect(block):
            cause = MemoryError(_message())
            raise cupy.cuda.memory.OutOfMemoryError(size, _core.figures(_GPU_NAME, device)["reserved"]) from cause
        if device not in _devices_in_use:
            _meet(device)
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(block.ptr, size, block, device), 0)


def _pinned_memory(size: int) -> Any:
    block = _Block(size, _CPU, _PINNED)
    if size > 0 and not _fill_or_collect(block):
        # On this error CuPy copies from ordinary memory instead.
        raise runtime.CUDARuntimeError(_ERROR_MEMORY_ALLOCATION) from MemoryError(_message())
    return cupy.cuda.PinnedMemoryPointer(block, 0)


def _connect_pool(name: str, kind: type, release: Callable[[], int]) -> None:
    """Has free_all_blocks() of one of CuPy's default pools give back our idle memory too."""
    original = getattr(cupy, name)
    is_connected = type(original) is not kind
    if is_connected:
        return

    def free_all_blocks(*args: Any, **kwargs: Any) -> None:
        original.free_all_blocks(*args, **kwargs)
        _check(release())

    def look_up(_: object, attribute: str) -> Any:
        return free_all_blocks if attribute in ("free_all_blocks", "free_all_free") else getattr(original, attribute)

    # The pool's class is compiled, and takes no new attribute.
    setattr(cupy, name, type(kind.__name__, (kind,), {"__getattribute__": look_up})())


def serve(pinned: bool) -> None:
    _check(_process_allocator(found := c_void_p()))
    _allocator.value = found.value
    cupy.cuda.set_allocator(_device_memory)
    _connect_pool("_default_memory_pool", cupy.cuda.MemoryPool, lambda: _release(_allocator, _GPU, runtime.getDevice()))
    if pinned:
        cupy.cuda.set_pinned_memory_allocator(_pinned_memory)
        _connect_pool(
            "_default_pinned_memory_pool", cupy.cuda.PinnedMemoryPool, lambda: _release(_allocator, _CPU, _PINNED)
        )
