"""The examples build against an installation, by the GPU bundle's own steps, and run on the stand-in."""

import shutil
import sysconfig
import time
from pathlib import Path

import pytest
from support import ROOT, STAND_IN

TOOLKIT = Path(sysconfig.get_path("purelib"), "nvidia/cu13")


@pytest.fixture(scope="module")
def result(prefix, tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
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

        source = shutil.copytree(ROOT / "examples", folder / "source")
        outcome = cpp_examples.build_and_run(source, prefix, time.monotonic() + 900, options)
    assert "build" not in outcome, outcome["build"]["output"] + outcome["build"]["errors"]
    return outcome


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("plain_c", ["table holds 25165824 bytes\nframe holds 8388608 bytes\n", "out of memory"]),
        ("cpu_inference", [" 0 bytes reserved while serving", "the outputs are right"]),
        ("graph_capture", ["4 allocations, 4 frees", "the results are right"]),
    ],
)
def test_those_that_need_no_kernel_get_the_right_result(result, name, lines):
    run = result["examples"][name]
    assert (run["status"], run["errors"]) == (0, "")
    assert all(line in run["output"] for line in lines), run["output"]


# The stand-in's kernels do nothing. A misuse of the driver would give another status, and a message.
@pytest.mark.parametrize(("name", "blocks"), [("cub_radix_sort", 8 * 3), ("thrust_pipeline", 10 * 4)])
def test_the_others_allocate_from_the_cache_and_notice_that_no_kernel_ran(result, name, blocks):
    run = result["examples"][name]
    assert (run["status"], run["errors"]) == (1, "")
    assert run["output"].startswith(f"{blocks} allocations, {blocks} frees") and "WRONG" in run["output"]
    assert not result["passed"]
