"""Builds the adapter against the latest patch of every supported release of torch, and its CUDA's headers.

It downloads each wheel without its dependencies: a few GiB in all. `make test-versions` runs it.
usage: check_versions.py [VERSION...]
"""

import re
import runpy
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from tallyalloc import InstallError, _toolchain

STRICT = ("-Wall", "-Wextra", "-Wshadow", "-Wconversion", "-Wno-missing-field-initializers", "-Werror")
NEEDED = re.compile(r"torch/(include/|version\.py|lib/lib(c10|c10_cuda|torch_cpu)\.so)")


def pip(*arguments):
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def published():
    latest = {}
    for major, minor, patch in re.findall(r"(\d+)\.(\d+)\.(\d+)", pip("index", "versions", "torch")):
        release = int(major), int(minor)
        latest[release] = max(latest.get(release, 0), int(patch))
    return ["{}.{}.{}".format(*it, latest[it]) for it in sorted(latest) if it >= _toolchain.OLDEST]


def check(version, folder):
    pip("download", "--no-deps", "--dest", folder, f"torch=={version}")
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder, filter(NEEDED.match, wheel.namelist()))
    cuda = runpy.run_path(folder / "torch/version.py")["cuda"]
    names = ("runtime-cu12", "nvcc-cu12") if cuda.startswith("12.") else ("runtime", "crt")
    pip("install", "--no-deps", "--target", folder, *(f"nvidia-cuda-{name}=={cuda}.*" for name in names))
    # Every symbol has to be found in that release's libraries.
    runtime = next(folder.glob("nvidia/*/lib/libcudart.so.*"))
    for part in _toolchain.FILES:
        extra = (*STRICT, "-Wl,-z,defs", "-Wl,--no-as-needed", str(runtime))
        _toolchain.compile_part(_toolchain.Torch(folder / "torch", version, cuda), part, folder / "adapter.so", extra)
    return cuda


def main():
    failed = False
    for version in sys.argv[1:] or published():
        with tempfile.TemporaryDirectory() as folder:
            try:
                print(f"torch {version} with CUDA {check(version, Path(folder))}: builds", flush=True)
            except InstallError as error:
                print(error, flush=True)
                failed = True
    return failed


if __name__ == "__main__":
    sys.exit(main())
