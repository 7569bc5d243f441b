"""What all the Python tests share: where the build is, and how to start a process of their own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("TALLY_BUILD", ROOT / "build/release"))
STAND_IN = BUILD / "stand_in"
REAL_GPU = os.environ.get("TALLY_REAL_GPU") == "1"
KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

#: The variables that put a process on a GPU, real or not.
ON_A_GPU = {} if REAL_GPU else {"LD_PRELOAD": str(STAND_IN / "libcudart.so.13"), "LD_LIBRARY_PATH": str(STAND_IN)}
ON_A_GPU["STAND_IN_GRAPHS_KEEP_PAGES"] = "1"
TALLYALLOC = [sys.executable, "-m", "tallyalloc"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
TORCHRUN += ["--nproc-per-node=2"]
#: The end of a job on gloo, whose threads can outlive the group. Under any allocator, torch 2.11 aborts if one of
#: them has not yet dropped the last collective's tensors when Python shuts down.
LEAVE_GLOO = "import time; torch.distributed.destroy_process_group(); time.sleep(1)"


def use_this_build():
    """For this process and its children, and without the settings of whoever runs the tests."""
    for name in ("TALLYALLOC_CONF", "TALLYALLOC_INSTALL", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "RANK"):
        os.environ.pop(name, None)
    os.environ.setdefault("TALLYALLOC_CACHE", str(BUILD / "adapter-cache"))
    sys.path.insert(0, str(BUILD / "package"))
    os.environ["PYTHONPATH"] = str(BUILD / "package")


def install_as_run_does(**arguments):
    """In this process, with the settings that `tallyalloc run` starts from. Reports go to the build folder."""
    import tallyalloc
    from tallyalloc import _launcher

    defaults = dict(it.split("=") for it in _launcher._DEFAULTS.split(","))
    tallyalloc.install(**defaults | {"oom_reports": str(BUILD / "test-reports")} | arguments)


def run(command, *, status=0, cwd=None, **variables):
    """Runs a command with more variables, or without those that are None, and checks its status."""
    environment = {name: str(value) for name, value in {**os.environ, **variables}.items() if value is not None}
    result = subprocess.run(
        [str(word) for word in command], env=environment, cwd=cwd, capture_output=True, text=True, timeout=3600
    )
    assert result.returncode == status, f"status {result.returncode}\n{result.stdout}\n{result.stderr}"
    return result


def python(code, *arguments):
    return [sys.executable, "-c", textwrap.dedent(code), *arguments]
