"""Downloads what the adapter is compiled against, for any supported release of torch on PyPI."""

import re
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

from tallyalloc import _toolchain

_NEEDED = re.compile(r"torch/(include/|version\.py|lib/lib(c10|c10_cuda|torch_cpu)\.so)")


def _pip(*arguments: str | Path) -> str:
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def published() -> list[str]:
    """Oldest first."""
    found = re.findall(r"(\d+)\.(\d+)\.(\d+)", _pip("index", "versions", "torch"))
    versions = sorted({tuple(map(int, it)) for it in found})
    return ["{}.{}.{}".format(*it) for it in versions if it >= _toolchain.OLDEST]


def download(version: str, folder: Path) -> _toolchain.Torch:
    """With its CUDA's headers, and none of its other dependencies."""
    _pip("download", "--no-deps", "--no-cache-dir", "--dest", folder, f"torch=={version}")
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder, [name for name in wheel.namelist() if _NEEDED.match(name)])
    about = runpy.run_path(str(folder / "torch/version.py"))
    if cuda := about["cuda"]:
        names = ("runtime-cu12", "nvcc-cu12") if cuda.startswith("12.") else ("runtime", "crt")
        _pip("install", "--no-deps", "--target", folder, *(f"nvidia-cuda-{name}=={cuda}.*" for name in names))
    return _toolchain.Torch(folder / "torch", about["__version__"], cuda, about["git_version"])
