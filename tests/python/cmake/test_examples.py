"""The examples build against an installation, by the GPU bundle's own steps, and run on the stand-in."""

import shutil
import subprocess
import sysconfig
import time
from pathlib import Path

import pytest
from support import ROOT, STAND_IN, run

TOOLKIT = Path(sysconfig.get_path("purelib"), "nvidia/cu13")
#: The source of a program that was written for this commit has to go on working.
RELEASE = "926d623"


def as_released(commit, folder):
    if subprocess.run(["git", "cat-file", "-e", commit], cwd=ROOT, capture_output=True).returncode != 0:
        pytest.skip(f"needs a git checkout that has the commit {commit}")
    if subprocess.run(["git", "diff", "--quiet", commit, "--", "examples"], cwd=ROOT).returncode == 0:
        pytest.skip("the release's examples are today's")
    run(["git", "archive", "-o", folder / "release.tar", commit, "examples"], cwd=ROOT)
    run(["tar", "-xf", "release.tar"], cwd=folder)
    return folder / "examples"


@pytest.fixture(scope="module", params=["today", RELEASE])
def result(request, prefix, tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    if request.param == "today":
        source = shutil.copytree(ROOT / "examples", folder / "source")
    else:
        source = as_released(request.param, folder)
    warnings = "-Wall -Wextra -Werror"
    # The headers are held to these too. Code for no particular GPU is the quickest to make.
    options = ["-DCMAKE_NO_SYSTEM_FROM_IMPORTED=ON", f"-DCMAKE_C_FLAGS={warnings}", f"-DCMAKE_CXX_FLAGS={warnings}"]
    options += [f"-DCMAKE_CUDA_COMPILER={TOOLKIT}/bin/nvcc", "-DCMAKE_CUDA_ARCHITECTURES=90-virtual"]
    options += [f"-DCMAKE_CUDA_FLAGS=-L{TOOLKIT}/lib -L{STAND_IN} -Werror=all-warnings -Xcompiler=-Wall,-Wextra"]
    options += ["-DCMAKE_CUDA_RUNTIME_LIBRARY=Shared", "-GNinja"]
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "bench/gpu")
        patch.setenv("LD_LIBRARY_PATH", str(STAND_IN))
        import cpp_examples

        outcome = cpp_examples.build_and_run(source, prefix, time.monotonic() + 900, options)
    assert "build" not in outcome, outcome["build"]["output"] + outcome["build"]["errors"]
    return outcome


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("plain_c", ["table holds 25165824 bytes\nframe holds 8388608 bytes\n", "out of memory"]),
        ("cpu_inference", ["bytes live, 0 bytes ", "the outputs are right"]),
        ("graph_capture", ["4 allocations, 4 frees", "the results are right"]),
    ],
)
def test_those_that_need_no_kernel_get_the_right_result(result, name, lines):
    ran = result["examples"][name]
    assert (ran["status"], ran["errors"]) == (0, "")
    assert all(line in ran["output"] for line in lines), ran["output"]


# The stand-in's kernels do nothing. A misuse of the driver would give another status, and a message.
@pytest.mark.parametrize(("name", "blocks"), [("cub_radix_sort", 8 * 3), ("thrust_pipeline", 10 * 4)])
def test_the_others_allocate_from_the_cache_and_notice_that_no_kernel_ran(result, name, blocks):
    ran = result["examples"][name]
    assert (ran["status"], ran["errors"]) == (1, "")
    assert ran["output"].startswith(f"{blocks} allocations, {blocks} frees") and "WRONG" in ran["output"]
    assert not result["passed"]
