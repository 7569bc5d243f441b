"""The cache of compiled adapters.

A build is one file: a shared library, followed by a line that says what it was built for and gives its checksum.
It appears whole or not at all, holds no path, and is never loaded unless that line fits this process.
"""

import contextlib
import ctypes
import fcntl
import functools
import hashlib
import json
import os
import platform
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from . import _core, _toolchain
from ._errors import InstallError
from ._toolchain import Torch

_MARK = b"\ntallyalloc adapter "
Target = dict[str, str]
#: A released wheel has builds here, for the releases of torch that there were.
SHIPPED = Path(__file__).with_name("adapters")


def entry_point(torch: Torch, part: str, name: str) -> Callable[[], None]:
    """Finds or builds one part of the adapter, and gives the step that installs one of its allocators."""
    bridge = _core.bridge()
    function = getattr(_load(torch, part), f"tally_torch_serve_{name}")
    function.argtypes, function.restype = [ctypes.c_void_p], ctypes.c_char_p

    def serve() -> None:
        if failure := function(bridge):
            raise InstallError(failure.decode(errors="replace"))

    return serve


def build_ahead(torch: Torch, cache: Path | None) -> list[Path]:
    folder = (cache or _caches()[0]).absolute()
    try:
        return [_build_into(folder, torch, part) for part in (("cuda", "cpu") if torch.has_gpu else ("cpu",))]
    except OSError as error:
        raise InstallError(f"cannot write to {folder}: {error.strerror}") from error


@functools.cache
def _load(torch: Torch, part: str) -> ctypes.CDLL:
    target = _target(torch, part)
    for folder in (*_caches(), SHIPPED):
        if _label_of(folder / _file_name(target)) == target:
            return _open(folder / _file_name(target), target)
    try:
        for folder in _caches():
            with contextlib.suppress(OSError):
                path = _build_into(folder, torch, part)
                break
        else:
            with tempfile.TemporaryDirectory(prefix="tallyalloc-") as scratch:
                return _open(_build_into(Path(scratch), torch, part), target)
    except (InstallError, OSError) as error:
        raise InstallError(_why_there_is_none(target, error)) from None
    return _open(path, target)


def _open(path: Path, target: Target) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise InstallError(
            f"the adapter for {_describe(target)} does not load: {error}. If it was built on another system, delete it "
            "and run `tallyalloc build-adapter` here; if its folder forbids execution, set TALLYALLOC_CACHE to another"
        ) from error


def _caches() -> list[Path]:
    """The one that the user names may be read-only, so the usual one stands behind it."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tallyalloc")
    named = os.environ.get("TALLYALLOC_CACHE")
    return [folder.absolute() for folder in ([Path(named), usual] if named else [usual])]


def _target(torch: Torch, part: str) -> Target:
    sources = hashlib.sha256()
    for path in sorted(_toolchain.SOURCES.glob("adapters/torch/*")):
        sources.update(path.read_bytes())
    return {
        "part": part,
        "torch": torch.version,
        "commit": torch.commit,
        "gpu": f"HIP {torch.hip}" if torch.hip else f"CUDA {torch.cuda or 'none'}",
        "tallyalloc": f"{_core.STAMP}.{sources.hexdigest()[:8]}",
        "machine": platform.machine(),
    }


def _describe(target: Target) -> str:
    return "torch {torch} (commit {commit:.8}), {gpu} and tallyalloc {tallyalloc} on {machine}".format(**target)


def _file_name(target: Target) -> str:
    digest = hashlib.sha256(json.dumps(target).encode()).hexdigest()[:16]
    return f"{target['part']}-torch-{target['torch']}-{digest}.so"


def _label_of(path: Path) -> Target | None:
    """None for a file that is missing or damaged, which could crash the loader."""
    try:
        library, _, line = path.read_bytes().rpartition(_MARK)
        label = json.loads(line)
        target: Target = label["target"]
        _describe(target)
        return target if label["sha256"] == hashlib.sha256(library).hexdigest() else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


@contextlib.contextmanager
def _exclusive(path: Path) -> Iterator[None]:
    """Saves ranks from compiling side by side. That is all that is lost with no locks, or a link in the way."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)
            stack.callback(os.close, file)
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _build_into(folder: Path, torch: Torch, part: str) -> Path:
    target = _target(torch, part)
    path = folder / _file_name(target)
    if _label_of(path) == target:
        return path
    folder.mkdir(parents=True, exist_ok=True)
    with _exclusive(folder / f".{part}.lock"):
        if _label_of(path) == target:
            return path
        with tempfile.TemporaryDirectory(prefix=".building-", dir=folder) as scratch:
            built = Path(scratch, path.name)
            print(
                f"tallyalloc: compiling its {part} adapter for torch {torch.version} into {folder}. "
                "None has been built for this torch yet; it takes some 15 s, once.",
                file=sys.stderr,
            )
            _toolchain.compile_part(torch, part, built)
            label = {"target": target, "sha256": hashlib.sha256(built.read_bytes()).hexdigest()}
            with open(built, "ab") as file:
                file.write(_MARK + json.dumps(label).encode())
            built.replace(path)
    return path


def _why_there_is_none(target: Target, cause: Exception) -> str:
    lines = [f"tallyalloc has no adapter for {_describe(target)}, and cannot build one: {str(cause).rstrip()}"]
    for folder in _caches():
        for path in sorted(folder.glob(f"{target['part']}-torch-*.so")):
            label = _label_of(path)
            lines.append(f"{path} was built for {_describe(label)}." if label else f"{path} is damaged.")
    shipped = sorted({it["torch"] for it in map(_label_of, SHIPPED.glob("*.so")) if it})
    if shipped:
        lines.append(f"This package came with adapters for PyPI's builds of torch {', '.join(shipped)}.")
    lines.append(
        "Install a compiler, or run `tallyalloc build-adapter --cache FOLDER` with this torch on a machine that has "
        "one and set TALLYALLOC_CACHE to that folder."
    )
    if target["part"] == "cuda":
        lines.append('tallyalloc.install(route="pluggable") needs no compiler, but has fewer features.')
    return "\n".join(lines)
