"""Programs outside the checkout run real LibTorch and real ONNX Runtime on an installed tallyalloc."""

import re
import shutil
import sys
import sysconfig
from pathlib import Path

import huggingface_hub
import pytest
from support import MIB, ON_A_GPU, ROOT, run

ONNX_RUNTIME = Path(sys.prefix, "onnxruntime")


def build(source, folder, *prefixes, **variables):
    shutil.copytree(source, folder / "source")
    search = "-DCMAKE_PREFIX_PATH=" + ";".join(map(str, prefixes))
    run(["cmake", "-GNinja", "-S", folder / "source", "-B", folder / "build", search], **variables)
    run(["cmake", "--build", folder / "build", "--parallel", 1])
    return folder / "build"


@pytest.fixture(scope="module")
def libtorch(prefix, tmp_path_factory):
    if not shutil.which("nvcc"):
        pytest.skip("the CMake package of LibTorch for CUDA needs a whole CUDA toolkit")
    source, torch = Path(__file__).with_name("libtorch"), Path(sysconfig.get_path("purelib"), "torch")
    return build(source, tmp_path_factory.mktemp("libtorch"), prefix, torch, TORCH_CUDA_ARCH_LIST="9.0") / "program"


def figures(result):
    return dict(line.split() for line in result.stdout.splitlines())


def test_libtorch_trains_on_the_cpu_to_the_same_bits(libtorch):
    theirs, ours = run([libtorch, "train"]), run([libtorch, "install", "train"])
    losses = re.findall("loss (.*)", theirs.stdout)
    assert len(losses) == 20 and float.fromhex(losses[-1]) < float.fromhex(losses[0]) / 2
    assert re.findall("loss (.*)", ours.stdout) == losses
    assert figures(theirs)["host"] == "0" and int(figures(ours)["host"]) > 4 * MIB
    assert "python" not in re.sub(r"=> \S+", "", run(["ldd", libtorch]).stdout)


def test_libtorch_keeps_its_statistics_graphs_and_pools_on_a_gpu(libtorch):
    theirs = figures(run([libtorch, "gpu"], **ON_A_GPU))
    ours = figures(run([libtorch, "install", "install-pinned", "gpu"], **ON_A_GPU))
    assert (theirs["allocator"], ours["allocator"]) == ("native", "tallyalloc")
    for it in (theirs, ours):
        assert (it["allocated"], it["copied"], it["pool_kept"]) == (str(6 * MIB), "1", "1")
    assert int(ours["gpu"]) >= 14 * MIB and int(ours["pinned"]) >= 4000 and ours["host"] == "0"


def test_libtorch_says_why_it_cannot_be_installed(libtorch):
    assert "CUDA is in use already" in run([libtorch, "gpu", "install"], status=1, **ON_A_GPU).stderr
    assert "did you mean 'limit'" in run([libtorch, "install-badly"], status=1).stderr


@pytest.mark.skipif(not ONNX_RUNTIME.exists(), reason="scripts/onnxruntime-env has not installed ONNX Runtime")
def test_the_onnx_example_has_the_outputs_of_the_arena(prefix, tmp_path):
    try:
        model = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    program = build(ROOT / "examples/onnxruntime", tmp_path, prefix, ONNX_RUNTIME) / "embed"
    theirs, ours, fewer = (run([program, model, *it]) for it in (("arena", 4), ("tallyalloc", 4), ("arena", 3)))
    assert theirs.stdout.split()[1] == ours.stdout.split()[1] != fewer.stdout.split()[1]
    assert re.search(r"cpu:0 +\d+\.\d+ MiB", ours.stdout)
    assert "out of memory" in run([program, model, "tallyalloc"], status=1, TALLYALLOC_CONF="limit=8MiB").stderr
    benchmark = [sys.executable, ROOT / "bench/onnx_example.py", program, model, "--rounds=1", "--batches=1"]
    assert run(benchmark).stdout.count("times the arena's") == 2
