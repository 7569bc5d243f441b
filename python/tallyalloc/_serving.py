"""Puts tallyalloc under this process's PyTorch."""

import ctypes
import functools
import os
import threading
from collections.abc import Mapping
from typing import Any, Literal

from . import _adapter, _core, _lines, _reports, _settings, _torch_hooks
from ._errors import InstallError
from ._served import served, serves
from ._toolchain import Torch

Route = Literal["adapter", "pluggable"]

lock = threading.RLock()


def start(route: Route | None, cpu: bool | None, pinned: bool, settings: Mapping[str, _settings.Value]) -> str:
    """Does what `install()` describes, for this process alone. Gives the settings that it applied."""
    if route not in (None, "adapter", "pluggable"):
        raise ValueError(f"route is 'adapter' or 'pluggable', not {route!r}")
    text = _settings.as_text(settings)
    import torch

    build = Torch.of(torch)
    with lock:
        wanted = _wanted(build, route, cpu, pinned) - served
        if wanted & {"adapter", "pluggable"} and torch.cuda.is_initialized():
            raise InstallError(
                "tallyalloc.install() came too late: CUDA has started, and its tensors stay with PyTorch's allocator. "
                "Move the call to just after `import torch`, ahead of any CUDA tensor, torch.cuda.set_device() or "
                "torch.cuda.current_device(), and of any import that makes one; or start the job with `tallyalloc run`"
            )
        _settings.apply(text)
        _serve(torch, build, wanted)
        _lines.follow_setting()
        _reports.explain_at_exit()
        if serves("cuda"):
            _core.review_torch_settings(None, "pinned" in served)
    return text


def _wanted(build: Torch, route: Route | None, cpu: bool | None, pinned: bool) -> set[str]:
    present = next(iter(served & {"adapter", "pluggable"}), None)
    chosen = route or present or "adapter"
    if present not in (None, chosen):
        raise InstallError(f"tallyalloc is installed by route={present!r}, which cannot be changed to {chosen!r}")
    if chosen == "pluggable" and pinned:
        raise ValueError("pinned=True needs route='adapter'")
    if chosen == "pluggable" and not build.has_gpu:
        raise InstallError(f"route='pluggable' is for CUDA or ROCm, and torch {build.version} has neither")
    if cpu is None:
        cpu = chosen == "adapter" and not (build.has_gpu and _has_driver(build))
    wanted = {"cpu"} if cpu else set()
    if build.has_gpu:
        wanted |= {chosen, "pinned"} if pinned else {chosen}
    return wanted


def _has_driver(build: Torch) -> bool:
    """Loads the library and calls nothing in it, so that the process can still fork."""
    if build.hip is not None:
        # torch brings HIP's library with it, so only the kernel's side tells. The second is WSL's.
        return any(map(os.path.exists, ("/dev/kfd", "/dev/dxg")))
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _serve(torch: Any, build: Torch, wanted: set[str]) -> None:
    # Everything is built before anything is swapped.
    steps = {
        what: _adapter.entry_point(build, part, name)
        for what, part, name in (("adapter", "cuda", "cuda"), ("pinned", "cuda", "pinned"), ("cpu", "cpu", "cpu"))
        if what in wanted
    }
    if "pluggable" in wanted:
        steps["pluggable"] = functools.partial(_plug_in, torch)
    for what, step in steps.items():
        step()
        served.add(what)
    if wanted & {"adapter", "pluggable"}:
        _torch_hooks.follow_settings(torch, lambda: "pinned" in served)
        _torch_hooks.follow_green_contexts(torch)
        _torch_hooks.follow_external_streams(torch)
        _torch_hooks.follow_transports()
    if "adapter" in wanted:
        _torch_hooks.add_to_snapshots(torch)
    if "adapter" in wanted and build.release < (2, 11):
        _torch_hooks.keep_pool_plugins_alive(torch)


def _plug_in(torch: Any) -> None:
    _torch_hooks.parse_settings_now(torch)
    pluggable = torch.cuda.memory.CUDAPluggableAllocator(_core.library_path(), "tally_malloc", "tally_private_free")
    for setter, address in _core.pluggable_hooks():
        getattr(pluggable.allocator(), setter)(address)
    torch.cuda.memory.change_current_allocator(pluggable)
