"""Compiles the adapter against one installation of torch, with the host's C++ compiler alone."""

import os
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ._errors import InstallError

SOURCES = Path(__file__).with_name("src")
OLDEST, NEWEST_KNOWN = (2, 9), (2, 16)
#: The adapter has two parts, so that serving the CPU needs nothing of CUDA's.
FILES = {
    "cpu": ("cpu_allocator.cpp",),
    "cuda": ("cuda_allocator.cpp", "cuda_blocks.cpp", "figures.cpp", "history.cpp", "pinned_allocator.cpp"),
}
_LIBRARIES = {"cpu": ("c10",), "cuda": ("c10", "c10_cuda", "torch_cpu")}


@dataclass(frozen=True)
class Torch:
    folder: Path
    version: str
    cuda: str | None
    commit: str = ""

    @staticmethod
    def of(module: Any) -> "Torch":
        """Raises InstallError for a torch that is not supported."""
        about = module.version
        build = Torch(Path(module.__file__).parent, str(module.__version__), about.cuda, about.git_version)
        if build.release < OLDEST:
            raise InstallError(f"tallyalloc needs torch {_dotted(OLDEST)} or later, and this is {build.version}")
        if about.hip is not None:
            raise InstallError(f"tallyalloc does not serve torch built for ROCm, as {build.version} is")
        if build.cuda is not None and build.cuda_major < 12:
            raise InstallError(f"tallyalloc needs torch built for CUDA 12 or later, and this is for {build.cuda}")
        if not module.compiled_with_cxx11_abi():
            raise InstallError(f"tallyalloc needs the C++11 ABI, and torch {build.version} was built without it")
        return build

    @property
    def release(self) -> tuple[int, int]:
        major, minor = re.findall(r"\d+", self.version)[:2]
        return int(major), int(minor)

    @property
    def cuda_major(self) -> int:
        return int((self.cuda or "0").partition(".")[0])


def _dotted(release: tuple[int, int]) -> str:
    return "{}.{}".format(*release)


def _compiler() -> list[str]:
    if chosen := shlex.split(os.environ.get("CXX", "")):
        if shutil.which(chosen[0]) is None:
            raise InstallError(f"the C++ compiler that CXX names, {chosen[0]!r}, was not found")
        return chosen
    for name in ("g++", "c++", "clang++"):
        if shutil.which(name):
            return [name]
    raise InstallError("there is no C++ compiler (g++ 11 or later, or what CXX names)")


def _cuda_header_folders(torch: Torch) -> list[Path]:
    """Where headers may be: with torch's own dependencies first, as those are sure to match."""
    packages = torch.folder.parent
    roots = [packages / "nvidia" / name for name in (f"cu{torch.cuda_major}", "cuda_runtime", "cuda_nvcc")]
    roots += [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if name in os.environ]
    if prefix := next((folder for folder in packages.parents if (folder / "conda-meta").is_dir()), None):
        roots += [*prefix.glob("targets/*"), prefix]
    roots += [Path(f"/usr/local/cuda-{torch.cuda}"), Path("/usr/local/cuda"), Path("/opt/cuda")]
    return [root / "include" for root in (*roots, packages / "triton/backends/nvidia", Path("/usr"))]


def _runtime_major(folder: Path) -> int | None:
    header = folder / "cuda_runtime_api.h"
    found = header.is_file() and re.search(rb"#define\s+CUDART_VERSION\s+(\d+)", header.read_bytes())
    return int(found[1]) // 1000 if found else None


def cuda_includes(torch: Torch) -> list[Path]:
    folders = _cuda_header_folders(torch)
    majors = {folder: major for folder in folders if (major := _runtime_major(folder))}
    suffix = "-cu12" if torch.cuda_major == 12 else ""
    runtime = next((folder for folder, major in majors.items() if major == torch.cuda_major), None)
    if runtime is None:
        others = "".join(f"; those in {folder} are of CUDA {major}" for folder, major in majors.items())
        raise InstallError(
            f"torch is built for CUDA {torch.cuda}, whose headers were not found{others}. "
            f"Run `pip install nvidia-cuda-runtime{suffix}`, or set CUDA_HOME"
        )
    # The runtime's package leaves out crt/, of which host code needs only a few macros that any version has.
    crt = next((folder for folder in (runtime, *folders) if (folder / "crt/host_defines.h").is_file()), None)
    if crt is None:
        package = "nvidia-cuda-nvcc-cu12" if suffix else "nvidia-cuda-crt"
        raise InstallError(f"CUDA's crt/host_defines.h was not found. Run `pip install {package}`, or set CUDA_HOME")
    return [runtime, crt]


def flags(torch: Torch, part: str) -> list[str]:
    # conda keeps torch's libraries and headers in the environment, and only links to the libraries in the package.
    folders = [torch.folder / "include", (torch.folder / "lib/libc10.so").resolve().parents[1] / "include"]
    folders[1:1] = cuda_includes(torch) if part == "cuda" else []
    return [
        "-std=c++20",
        "-DNDEBUG",
        "-DTALLY_TORCH={}{:02}".format(*torch.release),
        # Naming the compiler's own folder would upset the order of its search.
        *(f"-isystem{folder}" for folder in dict.fromkeys(folders) if folder != Path("/usr/include")),
    ]


def compile_part(torch: Torch, part: str, output: Path, extra: tuple[str, ...] = ()) -> None:
    """The result names torch's libraries and no path: they are loaded by the time that it is."""
    command = [*_compiler(), *flags(torch, part), f"-I{SOURCES}", "-O2", "-fPIC", "-shared", "-fvisibility=hidden"]
    command += [*extra, "-xc++", "-", "-o", str(output), f"-L{torch.folder / 'lib'}"]
    command += [f"-l{library}" for library in _LIBRARIES[part]]
    # As one unit, because nearly all the time goes to torch's headers.
    source = "".join(f'#include "adapters/torch/{name}"\n' for name in FILES[part])
    try:
        result = subprocess.run(command, input=source, capture_output=True, errors="replace", cwd=output.parent)
    except OSError as error:
        raise InstallError(f"the compiler cannot be run: {error}") from error
    if result.returncode != 0:
        errors = [line for line in result.stderr.splitlines() if "error" in line] or result.stderr.splitlines()
        newer = f", which is newer than the {_dotted(NEWEST_KNOWN)} that it knows" * (torch.release > NEWEST_KNOWN)
        raise InstallError("\n  ".join([f"{command[0]} failed on torch {torch.version}{newer}:", *errors[:8], ""]))
