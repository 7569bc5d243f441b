"""Real torch on the stand-in driver, or under TALLY_REAL_GPU=1 on a real one, and helpers for its tests.

The stand-in runs copies and no kernels, so data goes in and out by copies.
"""

import ctypes
import subprocess
from pathlib import Path

import pytest
from support import REAL_GPU, STAND_IN

# Loaded first, they are what tallyalloc and torch get when they ask for these functions and libraries.
skip_seconds = ctypes.CDLL(str(STAND_IN / "libstand_in_clock.so"), ctypes.RTLD_GLOBAL).stand_in_skip_seconds
if not REAL_GPU:
    _library = ctypes.CDLL(str(STAND_IN / "libcuda.so.1"), ctypes.RTLD_GLOBAL)
    ctypes.CDLL(str(STAND_IN / "libcudart.so.13"), ctypes.RTLD_GLOBAL)

import torch  # noqa: E402

#: CUDA's runtime, as an extension of torch would call it.
runtime = ctypes.CDLL(f"libcudart.so.{torch.version.cuda.split('.')[0]}")
RELEASE = tuple(int(part) for part in torch.__version__.split(".")[:2])

everywhere = pytest.mark.parametrize("allocator", ["native", "pages", "segments"], indirect=True)
ours = pytest.mark.parametrize("allocator", ["pages", "segments"], indirect=True)
pages = pytest.mark.parametrize("allocator", ["pages"], indirect=True)
stand_in_only = pytest.mark.skipif(REAL_GPU, reason="looks inside the stand-in driver")
needs_kernels = pytest.mark.skipif(not REAL_GPU, reason="needs a GPU")


def since(*release):
    return pytest.mark.skipif(release > RELEASE, reason=f"needs torch {release}")


class _Driver:
    """tests/stand_in/c_control.h, without the prefix."""

    def __getattr__(self, name):
        function = getattr(_library, f"stand_in_{name}")
        function.restype = ctypes.c_char_p if name == "take_violations" else ctypes.c_int32
        if name.endswith(("bytes", "calls")):
            function.restype = ctypes.c_int64
        return lambda *given: function(*(it if isinstance(it, bytes) else ctypes.c_uint64(it) for it in given))


driver = _Driver()


def load_adapter():
    """So that the processes which are forked from this one need not."""
    from tallyalloc import _adapter, _toolchain

    build = _toolchain.Torch.of(torch)
    _adapter.build_ahead(build, None)
    _adapter._load(build, "cuda")


def block(size, device="cuda"):
    return torch.empty(size, dtype=torch.uint8, device=device)


def pattern(size, seed=0):
    # Drawing each byte by itself would take much of the tests' time.
    words = torch.empty((size + 7) // 8, dtype=torch.int64)
    words.random_(-(2**63), None, generator=torch.Generator().manual_seed(seed))
    return words.view(torch.uint8)[:size]


def keep_busy(stream, tensor):
    """Queues work on `tensor` that is still unfinished when the test looks."""
    if REAL_GPU:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(1_000_000_000)
    else:
        driver.launch_touch(stream.cuda_stream, tensor.data_ptr(), tensor.nbytes)


def two_devices():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")


def allow(size):
    """Caps the allocator at about `size` bytes, on a device of any size."""
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.get_device_properties(0).total_memory)


def overlap(tensor, address, size):
    return tensor.data_ptr() < address + size and address < tensor.data_ptr() + tensor.nbytes


def segment_of(tensor, segments=None):
    segments = torch.cuda.memory_snapshot() if segments is None else segments
    return next(it for it in segments if overlap(tensor, it["address"], it["total_size"]))


def block_of(tensor):
    return next(it for it in segment_of(tensor)["blocks"] if it["address"] == tensor.data_ptr())


def trace():
    return torch.cuda.memory._snapshot()["device_traces"][0]


class Figures(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_uint64)
        for name in ("requested", "allocated", "pending", "reserved", "peak_requested", "peak_allocated")
        + ("peak_reserved", "freed_since_release", "allocated_ever", "freed_ever", "returned_ever", "allocations")
        + ("frees", "releases", "releases_deferred", "releases_skipped", "pages_moved", "out_of_memory_errors")
        + ("paused", "overflowed", "peak_overflowed")
    ]


CUDA0, HOST, PINNED = (0, 0), (2, 0), (2, 1)


def ledger(device=CUDA0):
    """Through the C ABI, which shares nothing with the adapter but the ledger itself."""
    figures = Figures()
    library = ctypes.CDLL("libtallyalloc.so.0")
    assert library.tally_get_figures(*device, ctypes.byref(figures), ctypes.c_size_t(ctypes.sizeof(figures))) == 0
    return figures


def mode():
    function = ctypes.CDLL("libtallyalloc.so.0").tally_mode
    function.restype = ctypes.c_char_p
    return function(*CUDA0).decode()


class Plugin:
    """A user's allocator for a MemPool."""

    def __init__(self):
        path = str(STAND_IN / "libstand_in_plugin.so")
        self.allocator = torch.cuda.memory.CUDAPluggableAllocator(path, "plugin_malloc", "plugin_free").allocator()
        self.live_bytes = ctypes.CDLL(path).plugin_live_bytes
        self.live_bytes.restype = ctypes.c_uint64


def build_probe(folder):
    from tallyalloc import _toolchain

    build = _toolchain.Torch.of(torch)
    source, output = Path(__file__).with_name("probe.cpp"), folder / "probe.so"
    libraries = [f"-L{build.folder / 'lib'}", "-lc10", "-lc10_cuda"]
    subprocess.run(
        ["c++", *_toolchain.flags(build, "cuda"), "-fPIC", "-shared", source, "-o", output, *libraries], check=True
    )
    probe = ctypes.CDLL(str(output))
    probe.probe_tracked.restype = probe.probe_base.restype = ctypes.c_char_p
    probe.probe_largest.restype = probe.probe_expandable_bytes.restype = ctypes.c_size_t
    return probe
