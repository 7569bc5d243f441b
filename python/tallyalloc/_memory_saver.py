"""Serves the package torch_memory_saver from our regions.

Its default mode works by replacing cudaMalloc, which no request of ours passes through, so it would free nothing.
Its mode "torch" brings an allocator of its own, and is left as it is.
"""

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

from . import _core, _regions
from ._startup.tallyalloc_import_watcher import after_importing

_PACKAGE = "torch_memory_saver"

#: The name of our region for each of its tags, by whether the contents are kept. It chooses that when it allocates.
_names: dict[tuple[str, bool], str] = {}


def _name_for(tag: str, keep: bool) -> str:
    suffix = " (kept)" if keep else " (dropped)"
    return _names.setdefault((tag, keep), tag + suffix if (tag, not keep) in _names else tag)


def _refuse(what: str) -> NoReturn:
    raise NotImplementedError(
        f"{_PACKAGE} under tallyalloc cannot serve {what}. It serves region, cuda_graph, disable, pause, resume and "
        'get_cpu_backup; for the rest, set hook_mode = "torch", or run without tallyalloc'
    )


class _Saver:
    """Takes the place of the package's own implementation, behind its public class."""

    @contextlib.contextmanager
    def region(self, tag: str, enable_cpu_backup: bool = False, **options: object) -> Iterator[None]:
        for option, value in options.items():
            if value and (option, value) != ("cpu_backup_backend", "pinned"):
                _refuse(f"{option}={value!r}")
        key = (tag, bool(enable_cpu_backup))
        known = key in _names
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(_regions.region(_name_for(*key)))
            except Exception:
                if not known:
                    del _names[key]
                raise
            yield

    @contextlib.contextmanager
    def cuda_graph(
        self, cuda_graph: object, pool: object, stream: object, capture_error_mode: str, **options: Any
    ) -> Iterator[None]:
        graph = sys.modules["torch"].cuda.graph
        # What PyTorch allocates to begin a capture, such as the state of its generators, has to outlast a pause.
        with graph(cuda_graph, pool=pool, stream=stream, capture_error_mode=capture_error_mode), self.region(**options):
            yield

    def disable(self) -> _regions.no_region:
        return _regions.no_region()

    def pause(self, tag: str | None) -> None:
        for (own, keep), name in list(_names.items()):
            if own == (tag or own):
                _regions.pause(name, keep)

    def resume(self, tag: str | None) -> None:
        for (own, _), name in list(_names.items()):
            if own == (tag or own):
                _regions.resume(name)

    def get_cpu_backup(self, tensor: Any, zero_copy: bool = False) -> Any:
        if not (tensor.is_cuda and tensor.is_contiguous()):
            raise ValueError("get_cpu_backup takes a contiguous CUDA tensor")
        address = _core.host_copy_of(tensor.data_ptr()) if tensor.numel() > 0 else 0
        if address == 0:
            return None
        contents = (ctypes.c_byte * tensor.nbytes).from_address(address)
        backup = sys.modules["torch"].frombuffer(contents, dtype=tensor.dtype).view(tensor.shape)
        return backup if zero_copy else backup.clone()

    def __getattr__(self, name: str) -> NoReturn:
        _refuse("memory_margin_bytes (set tallyalloc's limit instead), retain_cpu_backup or disk backups")


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes")


def serve() -> None:
    """From now on, whether the package has been imported yet or not."""
    if _is_on("TMS_INIT_ENABLE"):
        _core.set_default_region(_name_for("default", _is_on("TMS_INIT_ENABLE_CPU_BACKUP")))
    after_importing(_PACKAGE, take_over)


def take_over() -> None:
    # The class is missing while the package itself is importing torch. `tallyalloc run` then calls this again.
    kind = getattr(sys.modules[_PACKAGE], "TorchMemorySaver", None)
    if kind is None or hasattr(kind._ensure_initialized, "__wrapped__"):
        return
    original = kind._ensure_initialized

    @functools.wraps(original)
    def initialise(saver: Any) -> None:
        if saver._impl is None and saver._impl_ctor_kwargs.get("hook_mode", "preload") == "preload":
            saver._impl, saver._impl_ctor_kwargs = _Saver(), None
        original(saver)

    kind._ensure_initialized = initialise
