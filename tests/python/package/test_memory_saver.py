"""The real torch_memory_saver, preloaded as its launchers do, on PyTorch's allocator and under `tallyalloc run`."""

import importlib.util

import pytest
from support import ON_A_GPU, TALLYALLOC, python, run

HOOK = importlib.util.find_spec("torch_memory_saver").submodule_search_locations[0] + "_hook_mode_preload_cu13.abi3.so"
PRELOADED = ON_A_GPU | {"LD_PRELOAD": f"{HOOK}:{ON_A_GPU['LD_PRELOAD']}"}
START = """
import ctypes, torch
from torch_memory_saver import torch_memory_saver as saver
driver, MIB = ctypes.CDLL("libcuda.so.1"), 1 << 20
held = lambda: driver.stand_in_held_bytes(0) // MIB
block = lambda mib: torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")
original = torch.randint(256, (64 * MIB,), dtype=torch.uint8)
"""

both = pytest.mark.parametrize("launcher", [[], [*TALLYALLOC, "run", "--"]], ids=["pytorch", "tallyalloc"])


def run_job(launcher, job, folder, **variables):
    said = run([*launcher, *python(START + job)], cwd=folder, **PRELOADED | variables).stderr
    if launcher:
        assert said.count("has replaced the driver's malloc") == 1 and "cuda:0: peak" in said


@both
def test_a_disk_backup_that_the_environment_asks_for_keeps_the_weights(launcher, tmp_path):
    job = """
weights = original.cuda()
saver.pause()
assert held() == 0
saver.resume()
assert torch.equal(weights.cpu(), original)
"""
    run_job(launcher, job, tmp_path, TMS_INIT_ENABLE=1, TMS_INIT_ENABLE_DISK_BACKUP=1, TMS_DISK_BACKUP_DIR=tmp_path)


@both
def test_regions_graphs_and_the_c_switches_work_as_they_are(launcher, tmp_path):
    job = """
with saver.region(tag="weights", enable_cpu_backup=True):
    weights = original.cuda()
switches = saver._impl._binary_wrapper.cdll
switches.tms_set_interesting_region(False)
buffer = block(32)
switches.tms_set_interesting_region(True)
with saver.disable():
    scratch = block(16)
    del scratch
saver.pause()
assert held() == 32 and driver.stand_in_can_access(0, ctypes.c_uint64(buffer.data_ptr()), ctypes.c_size_t(32 * MIB))
assert torch.equal(saver.get_cpu_backup(weights), original)
saver.resume()
assert torch.equal(weights.cpu(), original)

graph = torch.cuda.CUDAGraph()
with saver.cuda_graph(graph, tag="graphs"):
    copy = block(64).copy_(weights)
awake = held()
saver.pause("graphs")
assert held() == awake - 64
saver.resume("graphs")
graph.replay()
assert torch.equal(copy.cpu(), original)

try:
    block(4096)
except torch.OutOfMemoryError:
    block(1).fill_(1)
"""
    run_job(launcher, job, tmp_path, TMS_INIT_ENABLE=1, STAND_IN_GRAPHS_KEEP_PAGES=0)


def test_a_region_of_ours_says_why_it_cannot_be_had(tmp_path):
    job = "import tallyalloc\nwith tallyalloc.region('weights'): block(1)"
    said = run([*TALLYALLOC, "run", "--", *python(START + job)], status=1, cwd=tmp_path, **PRELOADED).stderr
    assert "a region needs pages" in said and "torch_memory_saver" in said.splitlines()[-2]
