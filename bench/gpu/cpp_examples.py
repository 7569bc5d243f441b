"""Builds the C and C++ examples against an installed tallyalloc, and runs them. Each checks its own result."""

import os
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def build_and_run(examples: Path, prefix: Path, deadline: float, options: Sequence[str] = ()) -> dict[str, Any]:
    def call(*command: str | Path) -> dict[str, Any]:
        environment = {"CUDAARCHS": "native", **os.environ}
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=deadline - time.monotonic()
        )
        return {"status": done.returncode, "output": done.stdout[-4000:], "errors": done.stderr[-4000:]}

    with tempfile.TemporaryDirectory() as folder:
        step = call("cmake", "-S", examples, "-B", folder, f"-DCMAKE_PREFIX_PATH={prefix}", *options)
        if step["status"] == 0:
            step = call("cmake", "--build", folder, "--parallel", str(len(os.sched_getaffinity(0))))
        if step["status"] != 0:
            return {"passed": False, "build": step}
        programs = [Path(folder, it.stem) for it in sorted(examples.iterdir()) if it.suffix in (".c", ".cpp", ".cu")]
        runs = {it.name: call(it) if it.exists() else {"status": None, "errors": "not built"} for it in programs}
    return {"passed": all(it["status"] == 0 for it in runs.values()), "examples": runs}
