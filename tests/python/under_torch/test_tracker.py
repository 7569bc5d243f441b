"""MemTracker."""

import sys
import threading
import types

import pytest
import rig
import tallyalloc
from rig import block, driver, everywhere, keep_busy, stand_in_only, torch, two_devices
from support import KIB, MIB
from tallyalloc import MemTracker, format_bytes


def counted(ob):
    tracker = MemTracker(0)
    tracker.allocate(ob)
    return tracker.allocated()[0]


def test_sizes_are_written_with_two_decimals_up_to_tebibytes():
    sizes = (0, 1023, 1536, 1048575, 1 << 30, 1 << 50, -1536)
    texts = ("0.00 B", "1023.00 B", "1.50 KiB", "1024.00 KiB", "1.00 GiB", "1024.00 TiB", "-1.50 KiB")
    assert tuple(map(format_bytes, sizes)) == texts


def test_a_storage_counts_whole_and_once_within_each_object():
    tensor = torch.zeros(1000)
    assert [counted(it) for it in (tensor, tensor[:1], tensor.expand(7, 1000), torch.zeros(0), ())] == [4000] * 3 + [
        0
    ] * 2
    assert counted((tensor, tensor[:1], torch.zeros(1))) == 8004

    tied = torch.nn.Sequential(
        torch.nn.Embedding(10, 4), torch.nn.Sequential(torch.nn.Linear(4, 10), torch.nn.BatchNorm1d(10))
    )
    tied[1][0].weight = torch.nn.Parameter(tied[0].weight.data)
    tied[0].weight.grad = torch.zeros(10, 4)
    assert counted(tied) == 160 + 40 + 4 * 40 + 8


def test_every_sparse_layout_counts_its_indices_and_values():
    dense = torch.eye(4)
    uncoalesced = torch.sparse_coo_tensor([[0, 0, 1]], [1.0, 2.0, 3.0], (9,), check_invariants=True)
    assert (counted(dense.to_sparse().clone()), counted(uncoalesced)) == (2 * 4 * 8 + 16, 3 * 8 + 12)
    for compressed in (dense.to_sparse_csr(), dense.to_sparse_csc()):
        assert counted(compressed.clone()) == 5 * 8 + 4 * 8 + 16
    for blocked in (dense.to_sparse_bsr((2, 2)), dense.to_sparse_bsc((2, 2))):
        assert counted(blocked.clone()) == 3 * 8 + 2 * 8 + 32


def test_tensors_without_memory_count_nothing():
    with torch._subclasses.FakeTensorMode():
        fake = torch.zeros(1000)
    meta = torch.zeros(9, 9, device="meta")
    assert counted((meta, fake, torch.nn.Linear(9, 9, device="meta"), torch.nn.LazyLinear(9))) == 0


class Packed(torch.Tensor):
    """Looks like floats, and holds four bits for each."""

    def __new__(cls, count):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, (count,))
        wrapper.codes, wrapper.extras = torch.zeros(count // 2, dtype=torch.uint8), {"scale": torch.ones(1)}
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, operator, *_):
        raise AssertionError(f"{operator} was run")


class Listed(Packed):
    def __tensor_flatten__(self):
        return ["codes"], None


def test_special_tensors_count_what_they_really_hold():
    assert (counted(Packed(1000)), counted(Listed(1000))) == (504, 500)
    scales, zeros = torch.ones(10, dtype=torch.float64), torch.zeros(10, dtype=torch.int64)
    assert counted(torch.quantize_per_tensor(torch.ones(100), 1.0, 0, torch.qint8)) == 100
    assert counted(torch.quantize_per_channel(torch.ones(10, 10), scales, zeros, 0, torch.qint8)) == 100 + 80 + 80
    assert counted(torch.ones(100).to_mkldnn()) == 400
    lazy = torch.ones(100)._lazy_clone()
    assert counted(lazy) == 400 and torch._C._is_cow_tensor(lazy)


def test_a_dtensor_counts_its_local_shard():
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    sharded = DTensor.from_local(torch.zeros(25), init_device_mesh("cpu", (4,)), [Shard(0)])
    assert (sharded.numel(), counted(sharded), counted(torch.nn.Parameter(sharded))) == (100, 100, 100)


@pytest.mark.parametrize("wrong", [None, 3, [torch.ones(1)], (torch.ones(1), "x"), ((torch.ones(1),),)], ids=repr)
def test_anything_else_is_refused_and_changes_no_count(wrong):
    tracker = MemTracker()
    tracker.allocate(torch.ones(2))
    for call in (tracker.allocate, tracker.free):
        with pytest.raises(TypeError, match="a tensor, a module or a tuple of those, not"):
            call(wrong)
    assert (tracker.allocated(), tracker.freed()) == ((8, "8.00 B"), (0, "0.00 B"))


def test_figures_are_by_device_by_type_or_overall():
    two_devices()
    tracker = MemTracker(0)
    tracker.allocate((block(100, "cpu"), block(20, "cuda:0"), block(3, "cuda:1")))
    asked = (None, "cuda", torch.device("cuda"), "cuda:1", torch.device("cuda:0"), 1, "cpu", "cpu:0", "xpu", "cuda:7")
    assert [tracker.allocated(it)[0] for it in asked] == [123, 23, 23, 3, 20, 3, 100, 100, 0, 0]
    tracker.free(block(1536, "cuda:1"))
    assert (tracker.allocated("cuda"), tracker.freed(), tracker.freed("cuda:0")[0]) == (
        (20, "20.00 B"),
        (1536, "1.50 KiB"),
        0,
    )
    for wrong in ("cuda:-1", "cuda:x", ""):
        with pytest.raises(ValueError, match="is no device"):
            tracker.allocated(wrong)
    tracker.reset()
    assert tracker.allocated()[0] == tracker.freed()[0] == MemTracker().allocated()[0] == 0


def test_the_threshold_takes_a_size_or_auto_and_starts_cuda_only_when_needed():
    tracker = MemTracker()
    tracker.free(torch.ones(3))
    assert not torch.cuda.is_initialized()
    third = min(torch.cuda.get_device_properties(it).total_memory for it in range(torch.cuda.device_count())) // 3
    for given, meant in ((5, 5), ("AuTo", third), (0, 0), (None, third), ("4GiB", 4 << 30), (1 << 70, 1 << 70)):
        tracker.set_auto_gc(given)
        tracker.free(block(1))
        assert tracker.auto_gc_bytes == meant
    for wrong in (-1, 1.5, "4 apples", True):
        with pytest.raises(ValueError, match="must be an int >= 0, a size such as '1GiB', 'auto' or None"):
            tracker.set_auto_gc(wrong)
    assert tracker.auto_gc_bytes == 1 << 70


@stand_in_only
@pytest.mark.setup(env={"STAND_IN_DEVICES": "0"})
def test_auto_never_releases_without_cuda():
    tallyalloc.install(cpu=True)
    tracker = MemTracker()
    tracker.free(block(MIB, "cpu"))
    assert (tracker.auto_gc_bytes, tracker.releases(), tracker.freed()[0]) == (0, 0, MIB)


@everywhere
def test_each_device_is_released_when_it_reaches_the_threshold(allocator):
    two_devices()
    tracker, side = MemTracker(60 * MIB), torch.cuda.Stream(1)
    block(40 * MIB, "cuda:0")
    with torch.cuda.stream(side):
        keep_busy(side, block(40 * MIB, "cuda:1"))
    tracker.free((block(30 * MIB, "cuda:0"), block(30 * MIB, "cuda:1")))
    tracker.free(block(30 * MIB - 1, "cuda:1"))
    assert tracker.releases() == 0 and not side.query()

    tracker.free(block(1, "cuda:1"))
    assert side.query() and torch.cuda.memory_reserved(1) == 2 * MIB and torch.cuda.current_device() == 0
    assert [tracker.releases(it) for it in (None, "cuda:0", "cuda:1")] == [1, 0, 1]
    assert [tracker.freed(it)[0] for it in ("cuda:0", "cuda:1")] == [30 * MIB, 0]
    # PyTorch's allocator can only empty all devices at once.
    assert allocator == "native" or torch.cuda.memory_reserved(0) >= 40 * MIB

    tracker.free((block(30 * MIB, "cuda:0"), block(60 * MIB, "cuda:1")))
    assert [tracker.releases(it) for it in ("cuda", "cuda:0", "cuda:1")] == [3, 1, 2]
    tracker.reset()
    assert tracker.releases() == 0


def test_the_cpu_is_released_only_once_tallyalloc_serves_it():
    tracker = MemTracker(KIB)
    tracker.free(block(2 * KIB, "cpu"))
    assert (tracker.releases(), tracker.freed()[0]) == (0, 2 * KIB)
    tallyalloc.install(cpu=True)
    block(30 * MIB, "cpu")
    tracker.free(block(1, "cpu"))
    assert (tracker.releases("cpu"), tracker.freed()[0], tallyalloc.reserved("cpu")) == (1, 0, 2 * MIB)
    assert tallyalloc.stats("cpu")["frees"] == 2


@everywhere
def test_a_release_does_not_break_a_capture():
    tracker, graph, tensor = MemTracker(1), torch.cuda.CUDAGraph(), rig.pattern(KIB).cuda()
    with torch.cuda.graph(graph):
        copy = tensor.clone()
        tracker.free(tensor)
    graph.replay()
    assert torch.equal(copy.cpu(), tensor.cpu())
    tracker.free(tensor)
    assert tracker.releases() > 0 == tracker.freed()[0]


@stand_in_only
def test_a_release_that_fails_is_raised_and_still_owed():
    tracker, tensor = MemTracker(1), block(KIB)
    driver.fail_call(b"cuCtxSynchronize", 1, 999)
    with pytest.raises(RuntimeError, match="CUDA error"):
        tracker.free(tensor)
    assert (tracker.releases(), tracker.freed()[0]) == (0, KIB)


@pytest.mark.parametrize("kind", ["xpu", "mps", "npu"])
def test_other_back_ends_are_released_through_their_own_modules(kind, monkeypatch):
    calls = []
    module = types.SimpleNamespace(is_available=lambda: True, device_count=lambda: 1)
    module.synchronize, module.empty_cache = lambda: calls.append("wait"), lambda: calls.append("empty")
    monkeypatch.setattr(torch, kind, module, raising=False)
    if kind == "npu":
        torch.utils.rename_privateuse1_backend(kind)
    monkeypatch.setattr(sys.modules["tallyalloc._tracker"], "_sizes_of", lambda size: {torch.device(kind, 0): size})
    tracker = MemTracker(10)
    for size in (6, 4, 9):
        tracker.free(size)
    assert (calls, tracker.releases(kind), tracker.freed(kind)[0]) == (["wait", "empty"], 1, 9)


def test_threads_lose_no_count_and_share_no_release():
    tallyalloc.install(cpu=True)
    tracker, tensor = MemTracker(1000), block(100, "cpu")
    sys.setswitchinterval(1e-5)

    def work():
        for _ in range(250):
            tracker.allocate((tensor, tensor))
            tracker.free(tensor)

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (tracker.allocated()[0], tracker.releases(), tallyalloc.stats()["releases"]) == (100_000, 100, 100)


def test_debug_prints_devices_and_types_in_colour(monkeypatch, capsys):
    two_devices()
    tracker = MemTracker(0)
    tracker.allocate(block(KIB, "cuda:0"))
    assert capsys.readouterr().out == ""
    monkeypatch.setenv("DEBUG", "1")
    monkeypatch.delenv("NO_COLOR", raising=False)
    tracker.allocate(block(KIB, "cuda:1"))
    assert "\x1b[36mall cuda\x1b[0m" in capsys.readouterr().out
    monkeypatch.setenv("NO_COLOR", "1")
    tracker.free(block(512, "cuda:1"))
    assert capsys.readouterr().out.splitlines() == [
        "[free] 512.00 B on cuda:1",
        "device    allocated     freed  releases",
        "cuda:0     1.00 KiB    0.00 B         0",
        "cuda:1     512.00 B  512.00 B         0",
        "all cuda   1.50 KiB  512.00 B         0",
    ]
