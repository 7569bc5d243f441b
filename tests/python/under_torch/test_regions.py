"""Regions, pauses and overflow, as a PyTorch program uses them."""

import json
import pickle

import pytest
import tallyalloc
from receiver import Receiver
from rig import allow, block, driver, pages, pattern, stand_in_only, torch
from support import KIB, MIB, TALLYALLOC, run


def held():
    torch.cuda.synchronize()
    return -torch.cuda.mem_get_info()[0]


def by_place():
    return tallyalloc.breakdown().by("device", "tag")


@pages
@stand_in_only
def test_a_pause_returns_all_of_a_region_whose_blocks_came_between_others():
    tensors = {"weights": [], "cache": [], None: []}
    for seed, size in enumerate([100, 3 * MIB, 700 * KIB, 11 * MIB, 1500 * KIB] * 2):
        for name, own in tensors.items():
            with tallyalloc.region(name) if name else tallyalloc.tag("ordinary"):
                own.append((pattern(size, seed).cuda(), seed))
    live = tallyalloc.allocated("cuda") // 3
    start = driver.held_bytes(0)
    assert tallyalloc.pause("weights") == live and tallyalloc.pause("weights") == 0
    assert driver.held_bytes(0) == torch.cuda.memory_reserved() == start * 2 // 3
    assert tallyalloc.pause() == 2 * live and driver.held_bytes(0) == 0
    assert tallyalloc.resume() == 3 * live and driver.pinned_bytes() == 0
    assert all(torch.equal(it.cpu(), pattern(it.nbytes, seed)) for own in tensors.values() for it, seed in own)


@pages
@pytest.mark.setup(env={"STAND_IN_GRAPHS_KEEP_PAGES": "0"})
def test_a_graph_captured_in_a_region_replays_after_its_pool_was_dropped():
    with tallyalloc.region("weights"):
        source = pattern(4 * MIB).cuda()
    target, graph = block(4 * MIB), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), tallyalloc.region("graphs"):
        target.copy_(block(4 * MIB).copy_(source))
        with pytest.raises(RuntimeError, match="cannot pause while a graph is being captured"):
            tallyalloc.pause("weights")
    before = held()
    tallyalloc.pause("weights")
    tallyalloc.pause("graphs", keep=False)
    assert before - held() >= 8 * MIB
    torch.cuda.empty_cache()
    other = pattern(8 * MIB, 5).cuda()
    tallyalloc.resume()
    graph.replay()
    assert torch.equal(target.cpu(), pattern(4 * MIB)) and torch.equal(other.cpu(), pattern(8 * MIB, 5))


@pages
def test_the_innermost_region_has_the_block_also_in_a_backward_pass_and_a_generator():
    kept = []

    class Keep(torch.autograd.Function):
        @staticmethod
        def forward(_, given):
            return given.view_as(given)

        @staticmethod
        def backward(_, gradient):
            kept.append(block(3 * MIB))
            return None

    @tallyalloc.region("lazy")
    def lazily():
        yield block(5 * MIB)

    leaf, gradient = torch.empty(1, device="cuda", requires_grad=True), torch.empty(1, device="cuda")
    with tallyalloc.region("outer"):
        with tallyalloc.tag("plain"):
            kept.append(block(MIB))
        with tallyalloc.region("inner"):
            Keep.apply(leaf).backward(gradient)
        steps = lazily()
        kept += [next(steps), block(MIB)]
    assert [tallyalloc.pause(it) // MIB for it in ("outer", "inner", "lazy")] == [2, 3, 5]


@pages
def test_every_view_shows_what_is_paused():
    torch.cuda.memory._record_memory_history()
    with tallyalloc.region("weights"):
        weights = block(6 * MIB)
    _awake = block(2 * MIB)
    tallyalloc.pause("weights")
    assert (tallyalloc.stats("cuda")["paused"], tallyalloc.reserved("cuda")) == (6 * MIB, 2 * MIB)
    assert "paused" in tallyalloc.summary()
    assert by_place() == {("cuda:0 paused", "weights"): 6 * MIB, ("cuda:0", ""): 2 * MIB}
    snapshot = pickle.loads(pickle.dumps(torch.cuda.memory._snapshot()))
    assert sum(it["total_size"] for it in snapshot["segments"]) == 2 * MIB
    (paused,) = snapshot["paused_segments"]
    assert [(it["address"], it["size"]) for it in paused["blocks"]] == [(weights.data_ptr(), 6 * MIB)]


@pages
@pytest.mark.parametrize("taken", ["during", "after"])
@pytest.mark.parametrize("by_name", [False, True])
def test_a_snapshot_across_a_pause_is_read_as_the_job_ran(taken, by_name, tmp_path):
    _early = block(3 * MIB)
    torch.cuda.memory._record_memory_history()
    with tallyalloc.tag("cache") if by_name else tallyalloc.region("cache"):
        cache = [block(41 * MIB), block(9 * MIB)]
    tallyalloc.pause(cache if by_name else "cache", keep=False)
    del cache[1]
    block(50 * MIB)
    if taken == "after":
        tallyalloc.resume()
    torch.cuda.memory._dump_snapshot(tmp_path / "job.pickle")
    replayed = run([*TALLYALLOC, "replay", "--json", tmp_path / "job.pickle"])
    assert (json.loads(replayed.stdout)["peak_live_bytes"], replayed.stderr) == (53 * MIB, "")
    assert run([*TALLYALLOC, "explain", tmp_path / "job.pickle"]).stderr == ""


@pages
def test_a_resume_that_does_not_fit_is_pytorchs_error_and_loses_nothing():
    allow(64 * MIB)
    with tallyalloc.region("weights"):
        weights = pattern(40 * MIB).cuda()
    tallyalloc.pause("weights")
    other = block(40 * MIB)
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory.*40.00 MiB is paused"):
        tallyalloc.resume()
    del other
    assert tallyalloc.resume() == 40 * MIB and torch.equal(weights.cpu(), pattern(40 * MIB))


@pages
def test_memory_that_another_process_has_open_is_refused_until_that_lets_go_or_dies():
    with tallyalloc.region("weights"):
        weights = block(4 * MIB)
    with Receiver() as there:
        there("pass", shared=weights)
        with pytest.raises(ValueError, match="another process has memory of the region 'weights' open"):
            tallyalloc.pause()
        there("del shared")
        assert tallyalloc.pause() == tallyalloc.resume() == 4 * MIB
        there("pass", shared=weights)
    assert tallyalloc.pause("weights") == 4 * MIB


@pytest.mark.setup(env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"})
def test_beside_segments_a_region_has_pages_and_the_rest_is_said_to_stay():
    tallyalloc.install()
    _ordinary = block(12 * MIB)
    with tallyalloc.region("weights"):
        _weights = block(4 * MIB)
    with pytest.warns(RuntimeWarning, match="12.00 MiB of live memory stays on cuda:0.*expandable_segments"):
        assert tallyalloc.pause() == 4 * MIB


@stand_in_only
@pytest.mark.setup(env={"STAND_IN_NO_VIRTUAL_MEMORY": "1", "STAND_IN_DEVICES": "1"})
def test_what_cannot_work_is_an_error_that_says_why():
    with pytest.raises(tallyalloc.InstallError, match="not installed"):
        tallyalloc.pause()
    tallyalloc.install()
    with pytest.raises(RuntimeError, match="a region needs pages, but cuda:0 can use only segments: .*virtual"):
        tallyalloc.region("weights").__enter__()
    with pytest.raises(ValueError, match="no region 'wieghts' has been entered"):
        tallyalloc.pause("wieghts")
    with pytest.raises(TypeError, match="type int.*A region's name is a str"):
        tallyalloc.resume(0)


@pages
@pytest.mark.setup(overflow="64MiB", limit="32MiB")
def test_a_block_overflows_and_comes_back(tmp_path):
    torch.cuda.memory._record_memory_history()
    filler = block(32 * MIB)
    before = held()
    spike = pattern(20 * MIB).cuda()
    assert held() == before and torch.cuda.memory_reserved() == 32 * MIB
    assert by_place() == {("cuda:0", ""): 32 * MIB, ("cuda:0 overflowed", ""): 20 * MIB}
    assert len(torch.cuda.memory._snapshot()["overflowed_segments"]) == 1
    torch.cuda.memory._dump_snapshot(tmp_path / "job.pickle")
    assert run([*TALLYALLOC, "replay", tmp_path / "job.pickle"]).stderr == ""
    del filler
    assert tallyalloc.bring_back() == 20 * MIB and torch.equal(spike.cpu(), pattern(20 * MIB))
    assert (tallyalloc.stats()["overflowed"], tallyalloc.stats()["peak_overflowed"]) == (0, 20 * MIB)


@pages
@pytest.mark.setup(overflow="64MiB", limit="32MiB")
def test_blocks_of_a_paused_region_are_not_brought_back():
    filler = block(32 * MIB)
    with tallyalloc.region("weights"):
        _spike = block(20 * MIB)
    del filler
    with pytest.warns(RuntimeWarning, match="has overflowed"):
        tallyalloc.pause("weights")
    assert tallyalloc.bring_back() == 0
    tallyalloc.resume("weights")
    assert tallyalloc.bring_back() == 20 * MIB


@pages
@pytest.mark.setup(overflow="1GiB", limit="64MiB")
def test_a_search_finds_what_the_device_holds_once_overflow_is_off():
    find = pytest.importorskip("accelerate.utils").find_executable_batch_size
    search = lambda: find(lambda size: block(size * MIB).numel() // MIB, starting_batch_size=256)()  # noqa: E731
    assert search() == 256
    with tallyalloc.flags(overflow="off"):
        assert 32 <= search() <= 64


@pages
@stand_in_only
@pytest.mark.setup(overflow="1GiB", env={"STAND_IN_MEMORY_MIB": "256"})
def test_pytorchs_statistics_count_only_what_is_on_the_device():
    def check(on_device):
        stats = torch.cuda.memory_stats()
        assert stats["active_bytes.all.current"] == torch.cuda.memory_allocated() == on_device
        assert torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - on_device == 256 * MIB - on_device
        assert torch.cuda.max_memory_allocated() <= torch.cuda.max_memory_reserved()

    with tallyalloc.region("kv_cache"):
        cache, doomed = block(180 * MIB), block(20 * MIB)
    tallyalloc.pause("kv_cache", keep=False)
    del doomed
    check(0)
    tallyalloc.resume()
    _latents = block(100 * MIB)
    check(180 * MIB)
    del cache
    tallyalloc.bring_back()
    check(100 * MIB)
