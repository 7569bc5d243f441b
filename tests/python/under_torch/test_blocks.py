"""Allocation, streams, limits and running out."""

import ctypes
import gc
import random
import threading

import pytest
import rig
from rig import allow, block, driver, everywhere, keep_busy, ours, overlap, pages, pattern, stand_in_only, torch
from support import GIB, KIB, MIB


@everywhere
def test_blocks_are_aligned_apart_and_keep_their_contents():
    chance, live = random.Random(1), {}
    for step in range(300):
        if len(live) > 12 or (live and chance.random() < 0.4):
            seed = chance.choice(list(live))
            tensor = live.pop(seed)
            assert torch.equal(tensor.cpu(), pattern(len(tensor), seed))
        else:
            tensor = pattern(int(2 ** chance.uniform(0, 22)), step).cuda()
            assert tensor.data_ptr() % 512 == 0
            assert not any(overlap(other, tensor.data_ptr(), tensor.nbytes) for other in live.values())
            live[step] = tensor
        if step % 100 == 99:
            torch.cuda.empty_cache()


@everywhere
def test_an_empty_tensor_takes_nothing():
    assert block(0).data_ptr() == 0
    assert torch.cuda.caching_allocator_alloc(0) == 0
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == 0


@everywhere
def test_raw_blocks_count_and_a_stranger_is_refused():
    for stream in (None, torch.cuda.Stream()):
        address = torch.cuda.caching_allocator_alloc(4000, stream=stream)
        assert torch.cuda.memory_allocated() == 4096
        torch.cuda.caching_allocator_delete(address)
        assert torch.cuda.memory_allocated() == 0
    with pytest.raises(RuntimeError, match="invalid device pointer"):
        torch.cuda.caching_allocator_delete(0x1000)


@everywhere
def test_empty_cache_returns_all_but_the_live_blocks():
    kept, dropped = pattern(MIB).cuda(), block(64 * MIB)
    del dropped
    assert torch.cuda.memory_reserved() > 64 * MIB
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 2 * MIB
    assert torch.equal(kept.cpu(), pattern(MIB))
    del kept
    torch.accelerator.empty_cache()
    assert torch.cuda.memory_reserved() == 0
    assert rig.REAL_GPU or driver.held_bytes(0) == 0


@everywhere
@pytest.mark.parametrize("offset", [0, 5 * MIB], ids=["whole", "shifted view"])
def test_a_recorded_block_waits_for_its_stream(offset):
    side, tensor = torch.cuda.Stream(), block(20 * MIB)
    address = tensor.data_ptr()
    keep_busy(side, tensor)
    tensor[offset:].record_stream(side)
    del tensor
    stats = torch.cuda.memory_stats()
    assert (stats["allocated_bytes.all.current"], stats["active_bytes.all.current"]) == (0, 20 * MIB)
    second = block(20 * MIB)
    assert not overlap(second, address, 20 * MIB)
    side.synchronize()
    assert block(20 * MIB).data_ptr() == address


@everywhere
def test_a_full_device_waits_for_a_recorded_block_before_it_gives_up():
    allow(100 * MIB)
    side, tensor = torch.cuda.Stream(), block(80 * MIB)
    keep_busy(side, tensor)
    tensor.record_stream(side)
    del tensor
    assert block(80 * MIB).nbytes == 80 * MIB
    assert side.query()


@pages
def test_a_side_streams_block_is_shared_only_after_its_unrecorded_reader():
    producer, third = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(producer):
        tensor = block(32 * MIB)
    address = tensor.data_ptr()
    keep_busy(torch.cuda.default_stream(), tensor)
    del tensor
    with torch.cuda.stream(third):
        early = block(32 * MIB)
        keep_busy(third, early)
        assert not overlap(early, address, 32 * MIB)
        torch.cuda.synchronize()
        assert overlap(block(32 * MIB), address, 32 * MIB)
    assert torch.cuda.max_memory_reserved() == 64 * MIB


@ours
@stand_in_only
def test_a_free_costs_no_event_and_an_external_stream_may_die():
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(20):
            block(MIB)
    # Only a fence has recorded any, once on each of PyTorch's streams.
    assert (fenced := driver.calls(b"cuEventRecord")) in (0, 128)

    handle, library = ctypes.c_void_p(), ctypes.CDLL("libcuda.so.1")
    assert library.cuStreamCreate(ctypes.byref(handle), 1) == 0
    with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
        for _ in range(2):
            keep_busy(torch.cuda.current_stream(), block(8 * MIB))
    # Its memory leaves it only after a wait for the device.
    assert driver.calls(b"cuEventRecord") == fenced
    assert library.cuStreamDestroy_v2(handle) == 0
    torch.cuda.empty_cache()
    assert driver.held_bytes(0) == 0


@everywhere
def test_memory_that_is_not_the_allocators_may_be_recorded():
    tensor = block(MIB)
    borrowed = torch.from_dlpack(tensor)
    side = torch.cuda.Stream()
    borrowed.record_stream(side)
    block(0).record_stream(side)
    del borrowed, tensor
    assert torch.cuda.memory_stats()["active.all.current"] == 0


@everywhere
def test_out_of_memory_is_typed_counted_and_survivable():  # H16
    kept = pattern(KIB).cuda()
    with pytest.raises(
        torch.OutOfMemoryError,
        match=r"^CUDA out of memory\. Tried to allocate 800000000\.00 GiB\. GPU 0 has a total capacity of",
    ):
        block(800_000_000 * GIB)
    assert torch.cuda.memory_stats()["num_ooms"] == 1
    with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate more than 1EB memory"):
        block(8_000_000_000 * GIB)
    assert torch.equal(block(KIB).copy_(kept).cpu(), pattern(KIB))


@everywhere
def test_the_cache_makes_way_for_a_larger_request():
    allow(200 * MIB)
    block(120 * MIB)
    assert block(150 * MIB).nbytes == 150 * MIB
    assert torch.cuda.max_memory_reserved() <= 200 * MIB


@everywhere
def test_observers_hear_of_out_of_memory_and_may_use_the_allocator():
    heard = []

    def observer(device, size, limit, free):
        heard.append((device, size, limit, free > 0, len(torch.cuda.memory_snapshot()), block(KIB).nbytes))

    kept = block(KIB)
    total = torch.cuda.get_device_properties(0).total_memory
    torch._C._cuda_attach_out_of_memory_observer(observer)
    with pytest.raises(torch.OutOfMemoryError):
        block(1024 * GIB)
    assert heard == [(0, 1024 * GIB, total, True, 1, kept.nbytes)]


@everywhere
def test_the_fraction_caps_one_device_and_reads_back():
    total = torch.cuda.get_device_properties(0).total_memory
    assert torch.cuda.get_per_process_memory_fraction() == 1
    torch.cuda.set_per_process_memory_fraction(0.5)
    assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(0.5)
    tensor = block(int(total * 0.499))
    with pytest.raises(torch.OutOfMemoryError):
        block(int(total * 0.01))
    if torch.cuda.device_count() > 1:
        assert block(int(total * 0.6), "cuda:1").device.index == 1
    torch.cuda.set_per_process_memory_fraction(1.0)
    assert block(int(total * 0.1)).nbytes + tensor.nbytes > total * 0.5


@ours
@stand_in_only
def test_a_driver_failure_is_not_taken_for_out_of_memory(allocator):
    block(KIB)
    driver.fail_call(b"cuMemCreate" if allocator == "pages" else b"cuMemAlloc", 1, 999)
    with pytest.raises(RuntimeError, match="CUDA_ERROR_UNKNOWN") as failure:
        block(8 * MIB)
    assert not isinstance(failure.value, torch.OutOfMemoryError)
    assert block(8 * MIB).nbytes == 8 * MIB


@everywhere
def test_caching_can_be_turned_off():
    cached = block(MIB)
    torch.cuda.memory.caching_allocator_enable(False)
    direct = pattern(8 * MIB).cuda()
    assert torch.cuda.memory_allocated() == MIB
    del cached
    torch.cuda.memory.caching_allocator_enable(True)
    assert torch.equal(direct.cpu(), pattern(8 * MIB))
    del direct
    torch.cuda.empty_cache()
    assert torch.cuda.memory_allocated() == 0
    assert rig.REAL_GPU or driver.held_bytes(0) == 0


@everywhere
def test_threads_on_their_own_streams_do_not_disturb_each_other():
    intact = []

    def work(seed):
        chance = random.Random(seed)
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(40):
                data = pattern(chance.randrange(1, 2 * MIB), seed)
                intact.append(torch.equal(data.cuda().cpu(), data))
                if chance.random() < 0.1:
                    torch.cuda.empty_cache()

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    gc.collect()
    assert intact == [True] * 160
    assert torch.cuda.memory_allocated() == 0


@everywhere
def test_a_first_allocation_makes_the_context_current():
    context = ctypes.c_void_p()
    block(1)
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
    assert context.value is not None


@pages
@pytest.mark.setup(release_threshold="100MiB")
def test_the_threshold_releases_under_torch():
    for _ in range(4):
        block(24 * MIB)
    assert (rig.ledger().releases, torch.cuda.memory_reserved()) == (0, 24 * MIB)
    block(24 * MIB)
    assert (rig.ledger().releases, torch.cuda.memory_reserved()) == (1, 0)
