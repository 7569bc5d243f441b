"""Compiles the adapter against one installation of torch, with the host's C++ compiler alone."""

import importlib
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ._errors import InstallError

SOURCES = Path(__file__).with_name("src")
OLDEST, NEWEST_KNOWN = (2, 9), (2, 16)
#: Earlier releases for ROCm wrap their allocator in other classes.
OLDEST_FOR_ROCM = (2, 11)
#: The adapter has two parts, so that serving the CPU needs nothing of a GPU's. ROCm's part is "cuda" too.
FILES = {
    "cpu": ("cpu_allocator.cpp",),
    "cuda": ("cuda_allocator.cpp", "cuda_blocks.cpp", "figures.cpp", "history.cpp", "pinned_allocator.cpp"),
}
_LIBRARIES = {"cpu": ("c10",), "cuda": ("c10", "c10_cuda", "torch_cpu"), "hip": ("c10", "c10_hip", "torch_cpu")}


@dataclass(frozen=True)
class Torch:
    folder: Path
    version: str
    cuda: str | None
    commit: str = ""
    hip: str | None = None

    @staticmethod
    def of(module: Any) -> "Torch":
        """Raises InstallError for a torch that is not supported."""
        about = module.version
        build = Torch(Path(module.__file__).parent, str(module.__version__), about.cuda, about.git_version, about.hip)
        if build.release < OLDEST:
            raise InstallError(f"tallyalloc needs torch {_dotted(OLDEST)} or later, and this is {build.version}")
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
    def has_gpu(self) -> bool:
        return self.cuda is not None or self.hip is not None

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


def _hip_major(folder: Path) -> str | None:
    header = folder / "hip/hip_version.h"
    found = header.is_file() and re.search(rb"#define\s+HIP_VERSION_MAJOR\s+(\d+)", header.read_bytes())
    return found[1].decode() if found else None


def hip_include(torch: Torch) -> Path:
    packages = torch.folder.parent
    roots = [packages / "_rocm_sdk_core"]
    roots += [Path(os.environ[name]) for name in ("ROCM_PATH", "ROCM_HOME") if name in os.environ]
    roots += [Path("/opt/rocm"), packages / "triton/backends/amd", Path("/usr")]
    majors = {root / "include": major for root in roots if (major := _hip_major(root / "include"))}
    for folder, major in majors.items():
        if str(torch.hip).startswith(f"{major}."):
            return folder
    others = "".join(f"; those in {folder} are of HIP {major}" for folder, major in majors.items())
    raise InstallError(f"torch is built for HIP {torch.hip}, whose headers were not found{others}. Set ROCM_PATH")


def hipify(source: Path, target: Path) -> None:
    """Gives CUDA's headers and calls the names that they have in torch for ROCm."""
    tool = importlib.import_module("torch.utils.hipify.hipify_python")
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(
        tool.RE_PYTORCH_PREPROCESSOR.sub(lambda it: tool.PYTORCH_MAP[it[0]], source.read_text("utf-8")), "utf-8"
    )


def flags(torch: Torch, part: str) -> list[str]:
    # conda keeps torch's libraries and headers in the environment, and only links to the libraries in the package.
    folders = [torch.folder / "include", (torch.folder / "lib/libc10.so").resolve().parents[1] / "include"]
    for_rocm = part == "cuda" and torch.hip is not None
    if part == "cuda":
        folders[1:1] = [hip_include(torch)] if for_rocm else cuda_includes(torch)
    return [
        "-std=c++20",
        "-DNDEBUG",
        "-DTALLY_TORCH={}{:02}".format(*torch.release),
        # As in PyTorch's own build. Without it, its headers warn that the platform has no expandable segments.
        "-DPYTORCH_C10_DRIVER_API_SUPPORTED",
        *(["-DUSE_ROCM", "-D__HIP_PLATFORM_AMD__"] if for_rocm else []),
        # Naming the compiler's own folder would upset the order of its search.
        *(f"-isystem{folder}" for folder in dict.fromkeys(folders) if folder != Path("/usr/include")),
    ]


def compile_part(torch: Torch, part: str, output: Path, extra: tuple[str, ...] = ()) -> None:
    """The result names torch's libraries and no path: they are loaded by the time that it is."""
    if part == "cpu" or torch.hip is None:
        _compile(torch, part, output, extra, _LIBRARIES[part])
        return
    if torch.release < OLDEST_FOR_ROCM:
        raise InstallError(f"for ROCm it needs torch {_dotted(OLDEST_FOR_ROCM)} or later")
    with tempfile.TemporaryDirectory(prefix="tallyalloc-") as renamed:
        for source in SOURCES.glob("adapters/torch/*"):
            hipify(source, renamed / source.relative_to(SOURCES))
        _compile(torch, part, output, (f"-I{renamed}", *extra), _LIBRARIES["hip"])


def _compile(torch: Torch, part: str, output: Path, extra: tuple[str, ...], libraries: tuple[str, ...]) -> None:
    command = [*_compiler(), *flags(torch, part), "-O2", "-fPIC", "-shared", "-fvisibility=hidden", *extra]
    command += [f"-I{SOURCES}", "-xc++", "-", "-o", str(output), f"-L{torch.folder / 'lib'}"]
    command += [f"-l{library}" for library in libraries]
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
