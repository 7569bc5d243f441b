"""The hazards of docs/testing.md that no other file here covers, through the adapter."""

import ctypes
import os
import re
import threading

import pytest
import rig
from rig import allow, block, driver, keep_busy, ours, overlap, pages, pattern, stand_in_only, torch
from support import KIB, MIB

pytestmark = stand_in_only
OUT_OF_MEMORY, UNKNOWN = 2, 999


def on_another_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def used_on(stream, size):
    with torch.cuda.stream(stream):
        tensor = block(size)
    keep_busy(stream, tensor)
    return tensor


def held():
    return driver.held_bytes(0), *(driver.outstanding(it) for it in (b"handles", b"mappings", b"segments"))


@ours
@pytest.mark.setup(release_threshold="8MiB")
def test_a_release_on_another_thread_does_not_wait_out_half_a_collective():  # H7
    collective = torch.cuda.Stream()
    inputs = [used_on(collective, 8 * MIB)]
    on_another_thread(inputs.clear)
    assert rig.ledger().releases == 1
    second_half = used_on(collective, 16 * MIB)
    # Any wait would have finished the stand-in's work.
    assert not collective.query() and second_half.nbytes == 16 * MIB


@ours
def test_a_new_stream_with_a_dead_ones_handle_waits_for_its_work():  # H8
    block(1)
    first, second, library = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.CDLL("libcuda.so.1")
    assert library.cuStreamCreate(ctypes.byref(first), 1) == 0
    address = used_on(torch.cuda.ExternalStream(first.value), 8 * MIB).data_ptr()
    assert library.cuStreamDestroy_v2(first) == library.cuStreamCreate(ctypes.byref(second), 1) == 0
    assert second.value == first.value
    early = used_on(torch.cuda.ExternalStream(second.value), 8 * MIB)
    assert not overlap(early, address, 8 * MIB)
    torch.cuda.empty_cache()
    assert rig.ledger().pending == 0


@ours
def test_each_threads_per_thread_stream_is_a_stream_of_its_own():  # H9
    def use():
        torch.cuda.set_device(0)
        return used_on(torch.cuda.ExternalStream(2), 8 * MIB)

    address = use().data_ptr()
    theirs = on_another_thread(use)
    assert not overlap(theirs, address, 8 * MIB)
    assert use().data_ptr() == address


@ours
def test_a_failure_at_any_call_of_a_miss_is_rolled_back_and_is_not_out_of_memory(allocator):  # H10, H16
    # Four pages move and four are new.
    calls = {b"cuMemCreate": 4, b"cuMemMap": 8, b"cuMemSetAccess": 1} if allocator == "pages" else {b"cuMemAlloc": 1}
    data = pattern(8 * MIB)
    hole, kept = block(8 * MIB), data.cuda()
    del hole
    # The first move also takes the pinned words that each one fills.
    scratch = 1 if allocator == "pages" else 0
    before = (*held()[:3], held()[3] + scratch), torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    for call, count in calls.items():
        for k in range(1, count + 1):
            assert driver.fail_call(call, k, UNKNOWN) == 0
            with pytest.raises(RuntimeError, match=f"{call.decode()}.* failed .*999") as failure:
                block(16 * MIB)
            assert not isinstance(failure.value, torch.OutOfMemoryError)
            assert (held(), torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == before
    assert torch.equal(block(16 * MIB)[: 8 * MIB].copy_(kept).cpu(), data)
    del kept, failure
    torch.cuda.empty_cache()
    assert held() == (0, 0, 0, scratch)


@pages
@pytest.mark.parametrize(
    ("failures", "choice"), [(1, "pages: .*not usable for RDMA"), (3, "segments: .*does not work")]
)
def test_pages_that_do_not_work_as_advertised_fall_back_step_by_step(failures, choice):  # H11
    for k in range(failures):
        assert driver.fail_call(b"cuMemSetAccess", k + 1, UNKNOWN) == 0
    assert torch.equal(pattern(MIB).cuda().cpu(), pattern(MIB))
    assert re.match(choice, rig.mode())
    torch.cuda.empty_cache()
    assert held() == (0, 0, 0, 0)


@pages
@pytest.mark.parametrize(("failures", "segments"), [(1, 0), (40, 1)])
def test_a_failed_reservation_is_made_up_for_by_a_smaller_one_or_a_segment(failures, segments):  # H12
    assert rig.mode().startswith("pages")
    for k in range(failures):
        assert driver.fail_call(b"cuMemAddressReserve", k + 1, OUT_OF_MEMORY) == 0
    reservations = driver.calls(b"cuMemAddressReserve")
    assert torch.equal(pattern(3 * MIB).cuda().cpu(), pattern(3 * MIB))
    assert driver.calls(b"cuMemAddressReserve") > reservations + 1
    assert driver.outstanding(b"segments") == segments


@ours
def test_a_live_tensor_keeps_its_pages_and_segments_give_it_one_allocation(allocator):  # H15
    hole, tensor = block(8 * MIB), block(6 * MIB)
    del hole
    before = [driver.allocation_at(tensor.data_ptr() + at * MIB) for at in range(6)]
    assert 0 not in before and len(set(before)) == (3 if allocator == "pages" else 1)
    others = [block(8 * MIB) for _ in range(6)]
    del others[::2]
    others.append(block(40 * MIB))
    del others
    torch.cuda.empty_cache()
    assert (rig.ledger().pages_moved > 0) == (allocator == "pages")
    assert [driver.allocation_at(tensor.data_ptr() + at * MIB) for at in range(6)] == before


@ours
def test_a_full_device_waits_for_the_only_fit_even_beside_a_live_block():  # H18
    allow(33 * MIB)
    block(32 * MIB)
    side, neighbour, tensor = torch.cuda.Stream(), block(8 * MIB), block(24 * MIB)
    address = tensor.data_ptr()
    assert rig.segment_of(neighbour) == rig.segment_of(tensor)
    keep_busy(side, tensor)
    tensor.record_stream(side)
    del tensor
    assert block(24 * MIB).data_ptr() == address and side.query()


@ours
@pytest.mark.setup(release_threshold="1MiB")
def test_a_static_destructor_frees_after_the_driver_has_gone(probe):  # H19
    reading, writing = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            libc, library = ctypes.CDLL(None), ctypes.CDLL("libcuda.so.1")
            assert library.cuInit(0) == 0
            libc["__cxa_atexit"](library.stand_in_shut_down, None, None)
            torch.cuda.init()
            probe.probe_keep_until_exit(8 * MIB, writing)
            libc.exit(0)
        finally:
            os._exit(1)
    os.close(writing)
    # The stand-in changes the status after any call that comes too late.
    assert (os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), os.read(reading, KIB)) == (0, b"freed")


@ours
@pytest.mark.setup(cpu=True, release_threshold="1MiB")
def test_a_forked_child_frees_and_uses_the_cpu_but_is_told_why_it_cannot_use_the_gpu():  # H20
    data = pattern(2 * MIB)
    tensor = data.cuda()
    child = os.fork()
    if child == 0:
        try:
            del tensor
            with pytest.raises(RuntimeError, match="fork"):
                block(KIB)
            before = rig.ledger(rig.HOST).allocations
            assert block(KIB, "cpu").nbytes == KIB and rig.ledger(rig.HOST).allocations == before + 1
            assert rig.ledger().allocated == 0
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
    assert torch.equal(tensor.cpu(), data)
