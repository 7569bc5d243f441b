"""Several GPUs in one process."""

import threading

import pytest
import rig
from rig import block, driver, everywhere, keep_busy, ours, pages, pattern, stand_in_only, torch, two_devices
from support import MIB


@everywhere
@pytest.mark.parametrize(
    (), [pytest.param(id="peers"), pytest.param(id="no peers", marks=pytest.mark.setup(env={"STAND_IN_NO_PEERS": "1"}))]
)
def test_copies_between_devices_arrive():
    two_devices()
    data = pattern(5 * MIB)
    there = data.to("cuda:0").to("cuda:1")
    assert torch.equal(there.to("cuda:0").cpu(), data)
    assert [torch.cuda.memory_allocated(device) for device in (0, 1)] == [0, 5 * MIB]


@pages
@stand_in_only
def test_a_peer_reaches_old_new_and_moved_pages():  # H13
    old = [block(8 * MIB) for _ in range(4)]
    assert not driver.can_access(1, old[0].data_ptr(), 8 * MIB)
    block(1, "cuda:1").to("cuda:0")
    new = block(8 * MIB)
    del old[::2]
    moved = block(16 * MIB)
    assert rig.ledger().pages_moved > 0
    assert all(driver.can_access(1, it.data_ptr(), it.nbytes) for it in (*old, new, moved))


@ours
def test_a_peers_recorded_write_ends_before_the_memory_goes_back():  # H4, H5
    two_devices()
    block(1, "cuda:1").to("cuda:0").cpu()
    tensor, peer = block(30 * MIB), torch.cuda.Stream(1)
    keep_busy(peer, tensor)
    tensor.record_stream(peer)
    del tensor
    with torch.cuda.device(1):
        torch.cuda.empty_cache()
        assert torch.cuda.current_device() == 1
    assert peer.query() and torch.cuda.memory_reserved(0) == 0


@ours
@stand_in_only
@pytest.mark.setup(pinned=True)
def test_a_device_that_is_not_used_gets_no_context():  # H6
    torch.cuda.set_device(1)
    tensors = [block(30 * MIB)]

    def tidy():
        tensors.clear()
        torch.empty(8, pin_memory=True)
        torch.cuda.memory_stats(0)
        torch.cuda.memory_snapshot()
        torch.cuda.empty_cache()

    thread = threading.Thread(target=tidy)
    thread.start()
    thread.join()
    assert driver.held_bytes(1) == 0 < rig.ledger(rig.PINNED).frees
    assert not driver.ever_had_context(0)
