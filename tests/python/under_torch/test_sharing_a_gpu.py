"""The GPU's other users: their shares, the headroom left for them, and neighbours that ask."""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import tallyalloc
from rig import block, driver, pages, runtime, stand_in_only, torch
from support import BUILD, MIB, STAND_IN, TALLYALLOC, run

MACHINE = {"STAND_IN_MEMORY_MIB": "8192", "STAND_IN_DEVICES": "2"}
pytestmark = [pages, stand_in_only]
large = pytest.mark.setup(env=MACHINE)

#: A program without PyTorch. It reads MiB: a positive number allocates, and 0 frees all.
NEIGHBOUR = """
import ctypes as c, sys
library, blocks = c.CDLL(sys.argv[1]), []
for line in sys.stdin:
    status = 0
    if int(line):
        blocks.append(c.c_void_p())
        status = library.tally_allocate(c.byref(blocks[-1]), c.c_size_t(int(line) << 20), c.c_size_t(0), 0, 0, None)
    while blocks and not int(line):
        library.tally_deallocate(blocks.pop(), None)
    c.CDLL("libcuda.so.1").stand_in_finish_all()
    print(status, flush=True)
"""


class Neighbour:
    def __init__(self, folder):
        os.environ.setdefault("STAND_IN_SHARED_DEVICE", str(folder / "gpu"))
        command = [sys.executable, "-S", "-c", NEIGHBOUR, BUILD / "lib/libtallyalloc.so"]
        variables = os.environ | {"STAND_IN_DEVICES": "1", "TALLYALLOC_CONF": "top=on"}
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=variables
        )

    def tell(self, mib):
        print(mib, file=self.process.stdin, flush=True)

    def fits(self, mib):
        self.tell(mib)
        return self.process.stdout.readline() == "0\n"

    def with_idle(self, mib):
        assert self.fits(mib) and self.fits(0)
        return self


def library_gets(mib):
    return runtime.cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(mib * MIB)) == 0


def top(pid):
    rows = json.loads(run([*TALLYALLOC, "top", "--once", "--json"], LD_PRELOAD=None).stdout)
    return next(it for it in rows if it["pid"] == pid)


def fill_and_free():
    activations = [block(100 * MIB) for _ in range(61)]
    del activations


@large
def test_a_library_finds_room_beside_idle_cache_again_and_again():
    _weights = block(2000 * MIB)
    fill_and_free()
    assert library_gets(256)
    for _ in range(12):
        deadline = time.monotonic() + 60
        while torch.cuda.mem_get_info()[0] < 400 * MIB and time.monotonic() < deadline:
            time.sleep(0.01)
        assert library_gets(400)
    assert top(os.getpid())["given_to_others"] >= 5000 * MIB


@pytest.mark.setup(env=MACHINE, headroom=0)
def test_without_headroom_it_does_not():
    _weights = block(2000 * MIB)
    fill_and_free()
    assert not library_gets(256)


@large
def test_headroom_refuses_no_request_that_fits():
    assert block(8190 * MIB).nbytes > 0


@large
def test_an_idle_neighbour_gives_way_and_so_does_this_process(tmp_path):
    neighbour = Neighbour(tmp_path).with_idle(5500)
    assert torch.cuda.mem_get_info()[0] < 3000 * MIB
    block(6000 * MIB)
    assert top(neighbour.process.pid)["given_to_others"] >= 3300 * MIB
    assert top(os.getpid())["waited_for_others_seconds"] > 0
    assert neighbour.fits(7000)


@large
def test_a_busy_process_answers(tmp_path):
    neighbour = Neighbour(tmp_path)
    fill_and_free()
    neighbour.tell(6000)
    os.set_blocking(neighbour.process.stdout.fileno(), False)
    while not (answer := neighbour.process.stdout.readline()):
        block(MIB)
    assert answer.strip() == "0"


@large
def test_memory_under_unfinished_work_or_a_capture_is_not_given(tmp_path):
    neighbour = Neighbour(tmp_path)
    tensor = block(6000 * MIB)
    driver.launch_touch(0, tensor.data_ptr(), tensor.nbytes)
    del tensor
    assert not neighbour.fits(6000)
    torch.cuda.synchronize()
    block(6000 * MIB)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        block(MIB).zero_()
        neighbour.fits(7900)
        graph.capture_end()
    graph.replay()
    torch.cuda.synchronize()
    assert neighbour.fits(0) and neighbour.fits(6000)


@large
def test_a_stopped_neighbour_costs_one_wait_and_a_dead_one_none(tmp_path):
    neighbour = Neighbour(tmp_path).with_idle(5500)
    _own = block(MIB)
    neighbour.process.send_signal(signal.SIGSTOP)
    os.waitpid(neighbour.process.pid, os.WUNTRACED)
    with pytest.raises(torch.OutOfMemoryError):
        block(6000 * MIB)
    waited = top(os.getpid())["waited_for_others_seconds"]
    assert waited > 0.9
    sockets = set(Path(f"/dev/shm/tallyalloc-{os.geteuid()}").glob("gpu*"))
    neighbour.process.kill()
    neighbour.process.wait()
    assert library_gets(3000)
    with pytest.raises(torch.OutOfMemoryError):
        block(6000 * MIB)
    assert not all(it.exists() for it in sockets)


@large
def test_two_that_ask_at_once_both_get_an_answer(tmp_path):
    pair = [Neighbour(tmp_path) for _ in range(2)]
    for _ in range(5):
        for it in pair:
            assert it.fits(3000)
        for it in pair:
            it.tell(4000)
        assert [it.process.stdout.readline() for it in pair] == ["1\n", "1\n"]
        for it in pair:
            assert it.fits(0)


def shares():
    return {it.name or it.part: it.bytes // MIB for it in tallyalloc.breakdown().shares if it.bytes}


def report(folder):
    [trace] = folder.glob(f"*-{os.getpid()}.csv")
    return run([*TALLYALLOC, "explain", trace], LD_PRELOAD=None).stdout


@large
@pytest.mark.parametrize("nvml", ["present", "in a container", "missing"])
def test_the_parts_add_up_to_the_device(nvml, tmp_path):
    if nvml == "in a container":
        os.environ["STAND_IN_CONTAINER"] = "1"
    if nvml != "missing":
        ctypes.CDLL(str(STAND_IN / "nvml/libnvidia-ml.so.1"))
    tallyalloc.set_flags(oom_reports=tmp_path)
    neighbour = Neighbour(tmp_path)
    assert neighbour.fits(4000)
    _weights, pool = block(1000 * MIB), torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        block(300 * MIB)
    block(200 * MIB)
    assert library_gets(700)
    name = Path(sys.executable).name
    outside = {
        "present": {"this_process": 700, name: 4000},
        "in a container": {"this_process": 700, "other_process": 4000},
        "missing": {"unattributed": 4700},
    }[nvml]
    assert shares() == {"live": 1000, "idle_cache": 200, "idle_pools": 300, "free": 1992} | outside
    assert "All of cuda:0: 1000.00 MiB live" in str(tallyalloc.breakdown())
    parts = top(os.getpid())["shares"]
    others = sum(it["bytes"] for it in parts.pop("other_processes"))
    assert parts.pop("total") == 8192 * MIB == sum(parts.values()) + others
    assert not driver.ever_had_context(1)

    with pytest.raises(torch.OutOfMemoryError, match="The GPU's 8.00 GiB: 1000.00 MiB live") as error:
        block(3000 * MIB)
    lines = "\n".join(report(tmp_path).splitlines()[:5])
    assert lines.startswith("Held by others: 4.59 GiB of the GPU's 8.00 GiB")
    named = f"3.91 GiB in process {neighbour.process.pid} ({name})"
    assert (named in lines and named in str(error.value)) == (nvml == "present")


@large
def test_a_graphs_idle_pool_is_named(tmp_path):
    tallyalloc.set_flags(oom_reports=tmp_path)
    weights, graph = block(2000 * MIB), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        weights[:8].copy_(block(4000 * MIB)[:8])
    with pytest.raises(torch.OutOfMemoryError, match="3.91 GiB idle in the pools of graphs"):
        block(3000 * MIB)
    assert report(tmp_path).startswith("Idle pools: 3.91 GiB")


@large
def test_a_job_alone_on_a_roomy_gpu_wakes_each_thread_a_few_times_a_second():
    def switches():
        counts = {}
        for task in Path("/proc/self/task").iterdir():
            with contextlib.suppress(FileNotFoundError):
                counts[task] = int((task / "status").read_text().partition("\nvoluntary_ctxt_switches:")[2].split()[0])
        return counts

    _weights = block(100 * MIB)
    before, start = switches(), time.monotonic()
    time.sleep(2)
    most = max(count - before.get(task, 0) for task, count in switches().items())
    assert most <= 6 * (time.monotonic() - start)
