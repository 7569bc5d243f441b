"""Graph capture, and the checkpoints that torch.compile's graph trees rest on."""

import contextlib
import threading

import pytest
import rig
import tallyalloc
from rig import allow, block, driver, everywhere, keep_busy, ours, overlap, pattern, segment_of, stand_in_only, torch
from support import KIB, MIB


def relay(source, target, **options):
    """A graph that copies through a block of its own, and that block's address."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        between = block(source.nbytes)
        target.copy_(between.copy_(source))
    return graph, between.data_ptr()


def check_a_graph_keeps_its_addresses():
    source, target = block(4 * MIB), block(4 * MIB)
    graph, address = relay(source, target)
    for seed in range(3):
        torch.cuda.empty_cache()
        others = [pattern(4 * MIB, 9).cuda() for _ in range(3)]
        assert not any(overlap(other, address, 4 * MIB) for other in others)
        source.copy_(pattern(4 * MIB, seed))
        graph.replay()
        assert torch.equal(target.cpu(), pattern(4 * MIB, seed))
        assert all(torch.equal(other.cpu(), pattern(4 * MIB, 9)) for other in others)


@everywhere
def test_a_graphs_freed_addresses_stay_its_own():
    check_a_graph_keeps_its_addresses()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


def test_the_pluggable_route_has_graph_pools():
    tallyalloc.install(route="pluggable", mode="pages")
    check_a_graph_keeps_its_addresses()
    torch.cuda.empty_cache()
    assert rig.ledger().reserved == 0 < rig.ledger().peak_reserved


@everywhere
@pytest.mark.parametrize("by", ["nothing", "graph", "handle"])
def test_graphs_reuse_each_others_addresses_only_in_a_shared_pool(by):
    source, middle, target = pattern(4 * MIB).cuda(), block(4 * MIB), block(4 * MIB)
    handle = torch.cuda.graph_pool_handle() if by == "handle" else None
    first, first_address = relay(source, middle, pool=handle)
    second, second_address = relay(middle, target, pool=first.pool() if by == "graph" else handle)
    assert (first_address == second_address) == (by != "nothing")
    first.replay()
    torch.cuda.synchronize()
    del first
    torch.cuda.empty_cache()
    second.replay()
    assert torch.equal(target.cpu(), pattern(4 * MIB))


@everywhere
def test_a_result_outlives_its_graph(allocator):
    source, graph = pattern(MIB).cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = source.clone()
    assert segment_of(result)["segment_pool_id"] == graph.pool()
    assert segment_of(result)["is_expandable"] == (allocator == "pages")
    graph.replay()
    torch.cuda.synchronize()
    del graph, source
    torch.cuda.empty_cache()
    assert torch.equal(result.cpu(), pattern(MIB))
    del result
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


@everywhere
def test_a_capture_may_fork_and_record_streams():
    source, target = pattern(4 * MIB).cuda(), block(4 * MIB)
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        main = torch.cuda.current_stream()
        between = source.clone()
        address = between.data_ptr()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            target.copy_(between.clone())
        between.record_stream(side)
        del between
        assert not overlap(source.clone(), address, 4 * MIB)
        main.wait_stream(side)
    graph.replay()
    assert torch.equal(target.cpu(), pattern(4 * MIB))
    del graph, source, target
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


@everywhere
def test_out_of_memory_leaves_a_capture_valid():  # H1
    allow(64 * MIB)
    source, target, graph = pattern(KIB).cuda(), block(KIB), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(torch.OutOfMemoryError):
            block(63 * MIB)
        target.copy_(source.clone())
    graph.replay()
    assert torch.equal(target.cpu(), pattern(KIB))


@ours
@pytest.mark.setup(release_threshold="32MiB")
@pytest.mark.parametrize("on_another_thread", [False, True])
def test_a_release_keeps_out_of_a_capture_that_has_allocated_nothing(on_another_thread):  # H2, H3
    source, target, graph = pattern(KIB).cuda(), block(KIB), torch.cuda.CUDAGraph()
    doomed = [block(40 * MIB)]
    with torch.cuda.graph(graph):
        before = rig.ledger()
        if on_another_thread:
            thread = threading.Thread(target=doomed.clear)
            thread.start()
            thread.join()
        doomed.clear()
        torch.cuda.empty_cache()
        target.copy_(source)
        during = rig.ledger()
    assert (during.releases, during.reserved, during.releases_deferred) == (before.releases, before.reserved, 1)
    graph.replay()
    assert torch.equal(target.cpu(), pattern(KIB))
    torch.cuda.synchronize()
    block(KIB)
    assert rig.ledger().releases == before.releases + 1
    assert torch.cuda.memory_reserved() > 40 * MIB, "the graph may use what was live during its capture"
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < 40 * MIB


@ours
@stand_in_only
def test_a_failed_capture_does_not_stop_the_reuse_of_memory():
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(side):
        graph.capture_begin()
        with contextlib.suppress(RuntimeError):
            side.synchronize()
        with pytest.raises(RuntimeError, match="capture"):
            graph.capture_end()
    assert b"capture" in driver.take_violations()
    assert len({block(30 * MIB).data_ptr() for _ in range(5)}) == 1
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= 2 * MIB


class Tree:
    """Does to a pool what graph trees do."""

    def __init__(self):
        self.pool, self.stream = torch.cuda.MemPool(), torch.cuda.Stream()

    def make(self, *sizes):
        with torch.cuda.stream(self.stream), torch.cuda.use_mem_pool(self.pool):
            return [block(size) for size in sizes]

    def save(self, tensors):
        return torch._C._cuda_getCheckpointState(0, self.pool.id), [(it.data_ptr(), it.nbytes) for it in tensors]

    def restore(self, saved, stale=()):
        state, spans = saved
        storages = [
            torch._C._construct_storage_from_data_pointer(at, torch.device("cuda:0"), size) for at, size in spans
        ]
        stale = [it.untyped_storage() for it in stale]
        torch._C._cuda_setCheckpointPoolState(0, state, [it._cdata for it in stale], [it._cdata for it in storages])
        assert all(torch._C._has_Standard_Deleter(it._cdata) for it in storages)
        assert not any(torch._C._has_Standard_Deleter(it._cdata) for it in stale)
        return storages

    def live(self):
        blocks = [it for segment in self.pool.snapshot() for it in segment["blocks"]]
        live = sorted((it["address"], it["requested_size"]) for it in blocks if it["state"] == "active_allocated")
        assert torch._C._cuda_checkPoolLiveAllocations(0, self.pool.id, {address for address, _ in live})
        assert not torch._C._cuda_checkPoolLiveAllocations(0, self.pool.id, {address for address, _ in live} | {512})
        return live


@everywhere
@pytest.mark.parametrize("kept", [(0, 1, 2, 3, 4), (2,), (1, 3), (1, 2), ()], ids=str)
def test_a_checkpoint_brings_back_its_blocks_again_and_again(kept):
    tree = Tree()
    tensors = tree.make(4 * KIB, 8 * KIB, 4 * KIB, 100 * KIB, 12 * MIB)
    tensors = [tensors[index] for index in kept]
    saved = tree.save(tensors)
    del tensors
    for _ in range(2):
        assert tree.live() == []
        storages = tree.restore(saved)
        assert tree.live() == sorted(saved[1])
        assert torch.cuda.memory_allocated() == sum(size for _, size in saved[1])
        assert not any(overlap(it, *span) for it in tree.make(4 * KIB, 4 * KIB, 12 * MIB) for span in saved[1])
        del storages


@everywhere
def test_a_checkpoint_frees_what_is_live_and_keeps_what_the_pool_has_gained():
    tree = Tree()
    survivor, gone = tree.make(4 * KIB, 8 * KIB)
    saved = tree.save([survivor, gone])
    del gone
    later = tree.make(2 * KIB, 30 * MIB)
    reserved = torch.cuda.memory_reserved()
    storages = tree.restore(saved, stale=[survivor, *later])
    del survivor, later
    assert tree.live() == sorted(saved[1]) and torch.cuda.memory_reserved() == reserved
    torch._C._free_And_Remove_DeleterFn(storages[0]._cdata)
    assert tree.live() == saved[1][1:]
    del storages
    assert tree.live() == [] and torch.cuda.memory_allocated() == 0


@ours
def test_a_checkpoint_waits_for_a_stream_that_still_uses_its_addresses():
    tree, side = Tree(), torch.cuda.Stream()
    (tensor,) = tree.make(8 * KIB)
    saved = tree.save([tensor])
    keep_busy(side, tensor)
    tensor.record_stream(side)
    del tensor
    storages = tree.restore(saved)
    assert side.query() and tree.live() == [(storages[0].data_ptr(), 8 * KIB)]


@everywhere
def test_graph_trees_record_a_second_branch_from_a_checkpoint():
    """The machinery of mode="reduce-overhead", with its own checks on, around functions that only copy."""
    from torch._inductor import config, cudagraph_trees

    config.triton.slow_path_cudagraph_asserts = True
    # Inputs go in by one fused kernel, which the stand-in would not run.
    torch._foreach_copy_ = lambda targets, sources: [*map(torch.Tensor.copy_, targets, sources)]

    def compiled(function, example, outputs):
        options = {"device_index": 0, "is_backward": False, "is_inference": True, "stack_traces": [None] * outputs}
        return cudagraph_trees.cudagraphify_impl(lambda inputs: function(inputs.pop()), [example], (), **options)

    def halves(tensor):
        return [half.clone() for half in tensor.clone().chunk(2)]

    whole = block(MIB)
    split, copy, split_again = (
        compiled(halves, whole, 2),
        compiled(lambda half: [half.clone()], whole[: MIB // 2], 1),
        compiled(halves, whole[: MIB // 2], 2),
    )
    for seed, branch in enumerate([copy] * 3 + [split_again] * 3 + [copy, split_again]):
        torch.compiler.cudagraph_mark_step_begin()
        front, back = split([pattern(MIB, seed).cuda()])
        results = branch([front])
        assert torch.equal(torch.cat([it.cpu() for it in (*results, back)]), pattern(MIB, seed))
        del front, back, results
    assert cudagraph_trees.get_manager(0).debug_checkpointing_counter > 0


@everywhere
def test_another_thread_goes_on_reusing_its_blocks_during_a_capture():
    side, graph, source = torch.cuda.Stream(), torch.cuda.CUDAGraph(), block(KIB)

    def work():
        with torch.cuda.stream(side):
            for _ in range(100):
                block(64 * MIB)

    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        block(KIB).copy_(source)
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    assert 64 * MIB < torch.cuda.max_memory_reserved() < 2 * 64 * MIB


@everywhere
def test_the_live_blocks_of_a_released_pool_can_still_be_checked():
    graph, source = torch.cuda.CUDAGraph(), block(KIB)
    with torch.cuda.graph(graph):
        result = block(KIB).copy_(source)
    pool = graph.pool()
    del graph
    assert torch._C._cuda_checkPoolLiveAllocations(0, pool, {result.data_ptr()})
    assert not torch._C._cuda_checkPoolLiveAllocations(0, pool, set())


@rig.pages
def test_graphs_captured_from_small_to_large_hold_what_the_largest_needs():
    pool, graphs, source, target = torch.cuda.graph_pool_handle(), [], pattern(64 * MIB).cuda(), block(64 * MIB)
    for size in range(4 * MIB, 68 * MIB, 4 * MIB):
        graphs.append((relay(source[:size], target[:size], pool=pool)[0], size))
    torch.cuda.empty_cache()
    assert sum(it["total_size"] for it in torch.cuda.memory_snapshot() if it["segment_pool_id"] == pool) == 64 * MIB
    for graph, size in graphs:
        graph.replay()
        assert torch.equal(target[:size].cpu(), pattern(64 * MIB)[:size])


@ours
@pytest.mark.parametrize("wanted", [False, True])
def test_a_block_of_two_streams_is_reused_after_they_join_if_that_is_asked_for(wanted):  # H39
    torch._C._accelerator_setAllocatorSettings(f"graph_capture_record_stream_reuse:{wanted}")
    source, target, side = pattern(16 * MIB).cuda(), block(16 * MIB), torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        shared = block(16 * MIB).copy_(source)
        address = shared.data_ptr()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            target.copy_(shared)
        shared.record_stream(side)
        del shared
        early = block(16 * MIB)
        torch.cuda.current_stream().wait_stream(side)
        late = block(16 * MIB).copy_(early)
    assert (early.data_ptr() == address, late.data_ptr() == address) == (False, wanted)
    graph.replay()
    assert torch.equal(target.cpu(), pattern(16 * MIB))
