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
def test_a_snapshot_taken_during_a_pause_can_be_replayed(tmp_path):
    torch.cuda.memory._record_memory_history()
    with tallyalloc.region("weights"):
        _weights = block(6 * MIB)
    tallyalloc.pause("weights")
    _awake = block(4 * MIB)
    torch.cuda.memory._dump_snapshot(tmp_path / "job.pickle")
    assert json.loads(run([*TALLYALLOC, "replay", "--json", tmp_path / "job.pickle"]).stdout)["allocations"] == 2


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
    with pytest.raises(TypeError, match="a region's name is a str"):
        tallyalloc.resume(0)


@pages
@pytest.mark.setup(overflow="64MiB", limit="32MiB")
def test_a_block_overflows_and_comes_back():
    filler = block(32 * MIB)
    before = held()
    spike = pattern(20 * MIB).cuda()
    assert held() == before and torch.cuda.memory_reserved() == 32 * MIB
    assert by_place() == {("cuda:0", ""): 32 * MIB, ("cuda:0 overflowed", ""): 20 * MIB}
    assert len(torch.cuda.memory._snapshot()["overflowed_segments"]) == 1
    del filler
    assert tallyalloc.bring_back() == 20 * MIB and torch.equal(spike.cpu(), pattern(20 * MIB))
    assert (tallyalloc.stats()["overflowed"], tallyalloc.stats()["peak_overflowed"]) == (0, 20 * MIB)
