"""Makes an sdist, and from it a manylinux wheel that has the PyTorch adapter built ahead. `make wheel` runs it.

The wheel is for this Python, and for systems whose C and C++ libraries are at least as new as this one's.
"""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

#: The adapter finds these in the process that loads it, so they stay out of the wheel.
TORCH_LIBRARIES = ("libc10.so", "libc10_cuda.so", "libtorch_cpu.so")


def module(*arguments: str | Path) -> None:
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])  # for patchelf
    subprocess.run([sys.executable, "-m", *arguments], check=True, env=os.environ | {"PATH": path})


def check_back_ends(package: Path) -> None:
    """The build leaves out one whose headers it does not find."""
    said = subprocess.run([package / "bin/tallyalloc", "info"], check=True, capture_output=True, text=True).stdout
    if missing := [line for line in said.splitlines() if "this build has no" in line]:
        raise SystemExit("\n".join([*missing, "Install HIP's headers (libamdhip64-dev), or set ROCM_PATH."]))


def add_adapters(unpacked: Path, all_releases: bool) -> None:
    """Uses the wheel's own code, so that they are what it would compile for itself."""
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(unpacked))
    import torch_releases
    from tallyalloc import _adapter, _toolchain

    if all_releases:
        for version in torch_releases.published():
            with tempfile.TemporaryDirectory() as folder:
                _adapter.build_ahead(torch_releases.download(version, Path(folder)), _adapter.SHIPPED)
    else:
        import torch

        _adapter.build_ahead(_toolchain.Torch.of(torch), _adapter.SHIPPED)
    for lock in _adapter.SHIPPED.glob(".*.lock"):
        lock.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--all-torch", action="store_true", help="for each release on PyPI, not the installed one")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        module("build", "--outdir", scratch / "plain", options.source)
        module("wheel", "unpack", "--dest", scratch / "unpacked", *scratch.glob("plain/*.whl"))
        [unpacked] = scratch.glob("unpacked/*")
        check_back_ends(unpacked / "tallyalloc")
        add_adapters(unpacked, options.all_torch)
        module("wheel", "pack", "--dest-dir", scratch, unpacked)
        excluded = (f"--exclude={it}" for it in TORCH_LIBRARIES)
        module("auditwheel", "repair", *excluded, "--wheel-dir", options.output, *scratch.glob("*.whl"))
        shutil.copy(next(scratch.glob("plain/*.tar.gz")), options.output)


if __name__ == "__main__":
    main()
