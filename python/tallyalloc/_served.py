"""Which kinds of this process's memory tallyalloc serves."""

import sys

from . import _core
from ._errors import InstallError

#: So far: "cpu", "pinned", and the route that serves CUDA.
served: set[str] = set()


def serves(device_type: str | None) -> bool:
    """As torch names it: under ROCm, "cuda" is a HIP device."""
    return bool(served & {"cuda": {"adapter", "pluggable"}, "cpu": {"cpu"}}.get(device_type or "", set()))


def is_in_use() -> bool:
    """By PyTorch, by CuPy, or through the C API."""
    return bool(served or f"{__package__}._cupy_hooks" in sys.modules or _core.figures_by_device())


def require_use() -> None:
    if not is_in_use():
        raise InstallError(
            "tallyalloc is not installed, so it has no memory to pause: call tallyalloc.install() before CUDA starts, "
            "or start the job with `tallyalloc run`"
        )
