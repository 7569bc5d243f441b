"""torch.cuda.MemPool, with and without a plug-in."""

import ctypes
import threading

import pytest
import rig
from rig import Plugin, allow, block, everywhere, ours, overlap, pattern, segment_of, since, torch
from support import KIB, MIB


def pool_of(tensor):
    return segment_of(tensor)["segment_pool_id"]


@everywhere
def test_a_pool_keeps_its_memory_to_itself_until_it_goes():
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        assert pool.use_count() == 2
        tensor = block(30 * MIB)
    assert (pool.use_count(), pool_of(tensor)) == (1, pool.id)
    address = tensor.data_ptr()
    del tensor
    assert not overlap(block(30 * MIB), address, 30 * MIB)
    assert [segment["address"] for segment in pool.snapshot()] == [address]
    with torch.cuda.use_mem_pool(pool):
        assert block(30 * MIB).data_ptr() == address
    del pool
    assert torch.cuda.memory_reserved() == 30 * MIB


@ours
def test_a_pool_that_no_graph_has_used_gives_its_idle_memory_back():
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        kept = pattern(32 * MIB).cuda()
        block(64 * MIB)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 32 * MIB
    allow(128 * MIB)
    with torch.cuda.use_mem_pool(pool):
        block(64 * MIB)
    assert block(80 * MIB).nbytes == 80 * MIB
    assert torch.equal(kept.cpu(), pattern(32 * MIB))


@everywhere
def test_a_pool_that_a_graph_has_used_keeps_its_idle_memory():
    source, target, pool = pattern(16 * MIB).cuda(), block(16 * MIB), torch.cuda.MemPool()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool.id):
        target.copy_(block(16 * MIB).copy_(source))
    torch.cuda.empty_cache()
    assert [it["total_size"] for it in pool.snapshot()] == [16 * MIB]
    graph.replay()
    assert torch.equal(target.cpu(), pattern(16 * MIB))


@everywhere
def test_the_innermost_pool_wins_and_only_in_its_thread():
    outer, inner, elsewhere = torch.cuda.MemPool(), torch.cuda.MemPool(), []
    with torch.cuda.use_mem_pool(outer):
        with torch.cuda.use_mem_pool(inner):
            first = block(KIB)
            thread = threading.Thread(target=lambda: elsewhere.append(block(KIB)))
            thread.start()
            thread.join()
        second = block(KIB)
    assert [pool_of(it) for it in (first, second, *elsewhere, block(KIB))] == [inner.id, outer.id, (0, 0), (0, 0)]


@everywhere
def test_routing_twice_or_ending_twice_is_refused():
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool), pytest.raises(RuntimeError, match="already recording"):
        torch._C._cuda_beginAllocateCurrentThreadToPool(0, pool.id)
    with pytest.raises(RuntimeError, match="not currently recording"):
        torch._C._cuda_endAllocateToPool(0, pool.id)


@everywhere
def test_ordinary_memory_is_reused_while_a_pool_is_in_use():
    tensors = [block(20 * MIB)]
    pool, addresses = torch.cuda.MemPool(), {tensors[0].data_ptr()}
    with torch.cuda.use_mem_pool(pool):
        tensors.clear()
        thread = threading.Thread(target=lambda: addresses.update(block(20 * MIB).data_ptr() for _ in range(10)))
        thread.start()
        thread.join()
    assert len(addresses) == 1


@everywhere
def test_a_tensor_outlives_its_pool_and_the_plugins_python_object():
    plugin = Plugin()
    pool = torch.cuda.MemPool(plugin.allocator)
    with torch.cuda.use_mem_pool(pool):
        tensor = pattern(MIB).cuda()
    del pool
    if rig.RELEASE >= (2, 11) or torch.cuda.get_allocator_backend() == "tallyalloc":
        del plugin.allocator
    torch.cuda.empty_cache()
    assert torch.equal(tensor.cpu(), pattern(MIB)) and plugin.live_bytes() == 2 * MIB
    del tensor
    torch.cuda.empty_cache()
    assert plugin.live_bytes() == torch.cuda.memory_reserved() == 0


@everywhere
def test_a_plugin_without_memory_is_out_of_memory():
    plugin = Plugin()
    pool = torch.cuda.MemPool(plugin.allocator)
    free, total = torch.cuda.mem_get_info()
    elsewhere = ctypes.c_uint64()
    assert ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2(ctypes.byref(elsewhere), ctypes.c_size_t(free // 2)) == 0
    with torch.cuda.use_mem_pool(pool):
        with pytest.raises(torch.OutOfMemoryError):
            block(total * 3 // 4)
        assert pool_of(block(KIB)) == pool.id


@everywhere
def test_a_serving_engine_can_sleep():
    """Weights and cache go in pools of a plug-in, which finds them by snapshot and gives them back."""
    plugin = Plugin()
    pools = {name: torch.cuda.MemPool(plugin.allocator) for name in ("weights", "cache")}
    with torch.cuda.use_mem_pool(pools["weights"]):
        weights = [pattern(22 * MIB, seed).cuda() for seed in range(2)]
        block(40 * MIB)
    with torch.cuda.use_mem_pool(pools["cache"]):
        cache = [block(70 * MIB) for _ in range(4)]
    ordinary = block(MIB)

    sizes = {
        name: sorted((it["total_size"], it["allocated_size"]) for it in pool.snapshot()) for name, pool in pools.items()
    }
    assert sizes == {"weights": [(22 * MIB, 22 * MIB)] * 2 + [(40 * MIB, 0)], "cache": [(70 * MIB, 70 * MIB)] * 4}
    assert plugin.live_bytes() == 364 * MIB == torch.cuda.memory_reserved() - segment_of(ordinary)["total_size"]
    assert not any(segment_of(it)["is_expandable"] or segment_of(it)["address"] != it.data_ptr() for it in cache)

    asleep = [tensor.cpu() for tensor in weights]
    free_before = torch.cuda.mem_get_info()[0]
    del cache, pools["cache"]
    assert plugin.live_bytes() == 84 * MIB
    del weights, pools["weights"]
    assert plugin.live_bytes() == 0
    assert torch.cuda.mem_get_info()[0] - free_before >= 364 * MIB

    awake = torch.cuda.MemPool(plugin.allocator)
    with torch.cuda.use_mem_pool(awake):
        weights = [tensor.cuda() for tensor in asleep]
    assert torch.equal(weights[1].cpu(), pattern(22 * MIB, 1)) and plugin.live_bytes() == 44 * MIB


@everywhere
@pytest.mark.parametrize("lends", [True, False])
def test_a_pool_lends_to_a_request_that_is_short_only_if_asked(allocator, lends):
    allow(60 * MIB)
    pool = torch.cuda.MemPool(use_on_oom=lends)
    with torch.cuda.use_mem_pool(pool):
        address = block(40 * MIB).data_ptr()
    assert not overlap(block(16 * MIB), address, 40 * MIB)
    if lends:
        assert block(30 * MIB).data_ptr() == address
        with torch.cuda.use_mem_pool(pool):
            assert block(40 * MIB).data_ptr() == address
    elif allocator == "native":
        with pytest.raises(torch.OutOfMemoryError):
            block(30 * MIB)
    else:
        assert pool_of(block(30 * MIB)) == (0, 0) and pool.snapshot() == []


@everywhere
@since(2, 10)
def test_an_unsplit_pool_gives_each_block_a_segment():
    pool = torch.cuda.MemPool(no_split=True)
    with torch.cuda.use_mem_pool(pool):
        block(30 * MIB)
        tensors = [block(size) for size in (KIB, KIB, 4 * MIB, 4 * MIB)]
    assert [len(segment["blocks"]) for segment in pool.snapshot()] == [1] * len(tensors)


@ours
def test_a_pools_segments_do_not_depend_on_what_else_is_held(allocator):
    def segments():
        pool = torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(pool):
            tensors = [block(size) for size in (3 * MIB, 33 * MIB, KIB)]
        return [segment_of(tensor)["total_size"] for tensor in tensors]

    expected = [size * MIB for size in ((36, 36, 2) if allocator == "pages" else (20, 34, 2))]
    assert segments() == expected
    block(600 * MIB)
    assert segments() == expected


@ours
@since(2, 10)
def test_the_order_of_frees_does_not_change_which_block_a_users_pool_gives_next():
    plugin, chosen = Plugin(), []
    for order in ((0, 1), (1, 0)):
        pool = torch.cuda.MemPool(plugin.allocator, no_split=True)
        with torch.cuda.use_mem_pool(pool):
            pair = [block(32 * MIB), block(32 * MIB)]
            addresses = [it.data_ptr() for it in pair]
            for place in order:
                pair[place] = None
            chosen.append(addresses.index(block(32 * MIB).data_ptr()))
    assert chosen == [0, 0]


@everywhere
@pytest.mark.parametrize("tight", [False, True])
def test_a_users_allocator_is_asked_for_the_same_segments_however_much_room_there_is(tight):
    plugin = Plugin()
    pool = torch.cuda.MemPool(plugin.allocator)
    with torch.cuda.use_mem_pool(pool):
        tensors = [block(512 * MIB)]
        if tight:
            allow(580 * MIB)
        tensors += [block(size) for size in (12 * MIB, 12 * MIB, 12 * MIB, 3 * MIB, KIB)]
    assert [segment_of(it)["total_size"] // MIB for it in tensors] == [512, 12, 12, 12, 20, 2]


@everywhere
@since(2, 13)
def test_a_block_can_be_put_back_at_its_address():
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        first, second = block(4 * KIB), block(4 * KIB)
        address, storage = second.data_ptr(), second.untyped_storage()
        del first
        storage.resize_(0)
        storage._resize_with_addr_(4 * KIB, address)
        assert second.data_ptr() == address
        with pytest.raises(RuntimeError):
            block(0).untyped_storage()._resize_with_addr_(4 * KIB, address)
