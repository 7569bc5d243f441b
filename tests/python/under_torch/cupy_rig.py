"""Real CuPy on the stand-in runtime, or under TALLY_REAL_GPU=1 on a real one.

CuPy's wheel has NVIDIA's runtime linked into it, which runs only on NVIDIA's driver. So before CuPy is imported, each
function of that copy is made to jump to the stand-in's, in this process's memory. CuPy's own code is as it was shipped.
"""

import ctypes
import importlib.util
import mmap
import platform
import re
import struct
import subprocess
from pathlib import Path

import pytest
from support import REAL_GPU, STAND_IN


def _address(function):
    return ctypes.cast(function, ctypes.c_void_p).value


def _divert_runtime(backends):
    ctypes.CDLL(str(STAND_IN / "libcuda.so.1"), ctypes.RTLD_GLOBAL)
    stand_in = ctypes.CDLL(str(STAND_IN / "libcudart.so.13"), ctypes.RTLD_GLOBAL)
    (module,) = backends.glob("cuda/api/runtime.*.so")
    listing = subprocess.run(["nm", module], capture_output=True, text=True, check=True).stdout
    offsets = {name: int(offset, 16) for offset, name in re.findall(r"^(\w+) [tT] (\w+)$", listing, re.MULTILINE)}
    base = _address(ctypes.CDLL(str(module)).PyInit_runtime) - offsets["PyInit_runtime"]
    functions = {name: base + offset for name, offset in offsets.items() if re.match("cuda[A-Z]", name)}
    assert "cudaMalloc" in functions, f"{module} does not name its runtime's functions"

    def protect(rights):
        start = min(functions.values()) & -mmap.PAGESIZE
        size = max(functions.values()) + 16 - start
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(start), ctypes.c_size_t(size), rights) == 0

    protect(mmap.PROT_READ | mmap.PROT_WRITE)
    for name, address in functions.items():
        # What the stand-in lacks goes to one of its functions that return cudaErrorNotSupported.
        target = _address(getattr(stand_in, name, stand_in.cudaProfilerStart))
        ctypes.memmove(address, struct.pack("<2sQ2s", b"\x48\xb8", target, b"\xff\xe0"), 12)  # mov rax; jmp rax
    protect(mmap.PROT_READ | mmap.PROT_EXEC)


_backends = importlib.util.find_spec("cupy_backends")
if _backends is None:
    pytest.skip("needs CuPy", allow_module_level=True)
if not REAL_GPU:
    if platform.machine() != "x86_64":
        pytest.skip("CuPy runs on the stand-in only on x86-64", allow_module_level=True)
    _divert_runtime(Path(_backends.origin).parent)

import cupy  # noqa: E402

__all__ = ["cupy"]
