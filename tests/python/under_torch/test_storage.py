"""Storage operations, and host memory beside the GPU's."""

import copy
import io
import pickle

import pytest
import rig
import tallyalloc
from rig import HOST, PINNED, block, driver, everywhere, ledger, pages, pattern, since, stand_in_only, torch
from support import KIB, MIB

pytestmark = pytest.mark.setup(cpu=True, pinned=True)


@everywhere
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_resizing_keeps_the_contents(device):
    tensor = pattern(4 * KIB).to(device)
    assert torch.equal(tensor.resize_(3 * MIB)[: 4 * KIB].cpu(), pattern(4 * KIB))
    tensor.untyped_storage().resize_(0)
    assert torch.cuda.memory_allocated() == tensor.data_ptr() == 0
    tensor.untyped_storage().resize_(3 * MIB)
    assert torch.equal(tensor.copy_(pattern(3 * MIB)).cpu(), pattern(3 * MIB))


@everywhere
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_pickles_copies_and_shared_memory_hold_the_same_bytes(device):
    tensor, saved = pattern(MIB).to(device), io.BytesIO()
    torch.save(tensor, saved)
    copies = [torch.load(io.BytesIO(saved.getvalue())), pickle.loads(pickle.dumps(tensor)), copy.deepcopy(tensor)]
    assert tensor.share_memory_().is_shared()
    assert all(it.device == tensor.device and torch.equal(it.cpu(), pattern(MIB)) for it in (tensor, *copies))


@everywhere
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_lazy_clone_parts_from_its_source_at_the_first_write(device):
    tensor = pattern(MIB).to(device)
    clone = tensor._lazy_clone()
    assert torch._C._data_address(clone) == torch._C._data_address(tensor)
    clone[:KIB].copy_(pattern(KIB, 1))
    assert torch.equal(tensor.cpu(), pattern(MIB))
    assert torch.equal(clone.cpu(), torch.cat([pattern(KIB, 1), pattern(MIB)[KIB:]]))


@pages
def test_all_three_kinds_of_memory_are_in_one_ledger():
    tensors = [block(1000, "cpu"), torch.empty(3000, dtype=torch.uint8, pin_memory=True), block(5000)]
    assert [ledger(device).requested for device in (HOST, PINNED, rig.CUDA0, (-1, -1))] == [1000, 3000, 5000, 9000]
    assert tensors[0].data_ptr() % 64 == 0 and [it.is_pinned() for it in tensors] == [False, True, False]
    del tensors
    assert ledger((-1, -1)).requested == 0


@everywhere
@stand_in_only
@pytest.mark.parametrize("through", ["itself", "a view", "numpy"])
def test_a_pinned_block_is_not_reused_under_its_copy(through):
    target, side = block(MIB), torch.cuda.Stream()
    pinned = pattern(MIB).pin_memory()
    address = pinned.data_ptr()
    source = {"itself": pinned, "a view": pinned[KIB:], "numpy": torch.from_numpy(pinned.numpy())}[through]
    size = len(source)
    with torch.cuda.stream(side):
        target[:size].copy_(source, non_blocking=True)
    del pinned, source
    successor = pattern(MIB, 1).pin_memory()
    assert successor.data_ptr() != address
    side.synchronize()
    assert torch.equal(target[:size].cpu(), pattern(MIB)[-size:])
    assert pattern(MIB).pin_memory().data_ptr() == address


@everywhere
def test_a_pinned_block_does_not_wait_for_a_stream_that_never_used_it():
    tensor = block(KIB)
    rig.keep_busy(torch.cuda.default_stream(), tensor)
    addresses = {torch.empty(16 * MIB, dtype=torch.uint8, pin_memory=True).data_ptr() for _ in range(20)}
    assert len(addresses) == 1 and not torch.cuda.default_stream().query()


@everywhere
@since(2, 10)
def test_pinned_memory_is_counted_and_can_be_returned():
    torch.cuda.init()
    pinned = torch.empty(4 * MIB, dtype=torch.uint8, pin_memory=True)
    stats = torch.cuda.host_memory_stats()
    assert [stats[f"{key}.current"] for key in ("active_requests", "active_bytes", "allocated_bytes")] == [
        1,
        4 * MIB,
        4 * MIB,
    ]
    assert stats["num_host_alloc"] == stats["host_alloc_time.count"] == 1
    del pinned
    torch._C._host_emptyCache()
    torch.cuda.reset_peak_host_memory_stats()
    stats = torch.cuda.host_memory_stats()
    assert (stats["allocated_bytes.peak"], stats["num_host_free"]) == (0, 1)
    assert rig.REAL_GPU or driver.pinned_bytes() == 0


@everywhere
@since(2, 11)
def test_a_pinned_block_that_a_graph_copies_is_never_reused():
    def capture(seed, **options):
        graph, target = torch.cuda.CUDAGraph(), block(KIB)
        with torch.cuda.graph(graph, capture_error_mode="relaxed", **options):
            unused = torch.empty(KIB, dtype=torch.uint8, pin_memory=True)
            target.copy_(pattern(KIB, seed).pin_memory(), non_blocking=True)
            del unused
        return graph, target

    first, first_target = capture(1)
    torch.cuda.synchronize()
    torch._C._host_emptyCache()
    second, second_target = capture(2, pool=first.pool())
    others = [pattern(KIB, 3).pin_memory() for _ in range(4)]
    first.replay()
    second.replay()
    assert torch.equal(first_target.cpu(), pattern(KIB, 1)) and torch.equal(second_target.cpu(), pattern(KIB, 2))
    del first, second, others
    torch._C._host_emptyCache()
    assert torch.cuda.get_allocator_backend() == "native" or ledger(PINNED).reserved == 0


@stand_in_only
def test_host_tensors_from_before_the_call_stay_safe():
    tallyalloc.install()
    plain, pinned, target = pattern(MIB), pattern(MIB).pin_memory(), block(MIB)
    tallyalloc.install(cpu=True, pinned=True)
    target.copy_(pinned, non_blocking=True)
    del pinned, plain
    torch._C._host_emptyCache()
    assert driver.pinned_bytes() == MIB
    assert torch.equal(target.cpu(), pattern(MIB))
    torch._C._host_emptyCache()
    assert driver.pinned_bytes() == 0


@everywhere
def test_forked_workers_feed_the_gpu_through_pinned_memory():  # H20
    data, kept = pattern(64 * KIB).view(64, KIB), pattern(KIB).cuda()
    loader = torch.utils.data.DataLoader(
        data, batch_size=8, num_workers=2, pin_memory=True, multiprocessing_context="fork"
    )
    batches = [batch.cuda(non_blocking=True) for batch in loader]
    assert torch.equal(torch.cat([batch.cpu() for batch in batches]), data)
    assert torch.equal(kept.cpu(), pattern(KIB))


@pages
def test_the_host_running_out_is_typed_and_its_blocks_reach_the_profiler():
    with pytest.raises(torch.OutOfMemoryError, match="^CPU out of memory.*DefaultCPUAllocator: can't allocate memory"):
        block(1 << 50, "cpu")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        block(3000, "cpu")
    assert [it.nbytes() for it in profile.profiler.kineto_results.events() if it.name() == "[memory]"] == [3000, -3000]
