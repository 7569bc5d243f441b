"""install() itself: when it may be called, and what it makes of settings."""

import os

import pytest
import rig
import tallyalloc
from rig import block, driver, keep_busy, overlap, stand_in_only, torch
from support import MIB


@stand_in_only
def test_installing_starts_nothing():
    tallyalloc.install(cpu=True, pinned=True)
    assert torch.cuda.get_allocator_backend() == "tallyalloc"
    assert driver.total_calls() == 0 and not torch.cuda.is_initialized()
    assert torch.accelerator.memory_stats() == {}


def test_asking_for_devices_does_not_make_it_late_but_starting_cuda_does():
    assert torch.cuda.is_available() and torch.cuda.device_count() > 0
    child = os.fork()
    if child == 0:
        tallyalloc.install()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    torch.cuda.current_device()
    for route in ("adapter", "pluggable"):
        with pytest.raises(tallyalloc.InstallError, match="too late.*Move the call to just after `import torch`"):
            tallyalloc.install(route=route, cpu=True)
    assert torch.cuda.get_allocator_backend() == "native"
    assert block(MIB).cpu().nbytes == MIB and rig.ledger((-1, -1)).allocations == 0


def test_a_second_call_is_harmless_and_may_change_what_can_still_change():
    tallyalloc.install(mode="pages")
    tensor = block(30 * MIB)
    tallyalloc.install()
    tallyalloc.install(mode="pages", limit="40MiB")
    assert torch.cuda.memory_allocated() == tensor.nbytes
    with pytest.raises(torch.OutOfMemoryError, match="a limit of 40.00 MiB"):
        block(30 * MIB)
    with pytest.raises(ValueError, match="mode cannot change once a device is in use"):
        tallyalloc.install(mode="segments")
    with pytest.raises(tallyalloc.InstallError, match="cannot be changed to 'pluggable'"):
        tallyalloc.install(route="pluggable")


@pytest.mark.parametrize(
    ("arguments", "error", "complaint"),
    [
        ({"mod": "pages"}, ValueError, "unknown setting 'mod': did you mean 'mode'"),
        ({"limit": "lots"}, ValueError, "bad value 'lots' for limit"),
        ({"trace": "a,log=1"}, ValueError, "cannot contain a comma"),
        ({"log=1,trim": True}, ValueError, "unknown setting 'log=1,trim'"),
        ({"limit": None}, TypeError, "limit takes text, a number, a bool or a path, not NoneType"),
        ({"route": "full"}, ValueError, "'adapter' or 'pluggable', not 'full'"),
        ({"route": "pluggable", "pinned": True}, ValueError, "needs route='adapter'"),
    ],
)
def test_a_bad_argument_is_named_and_installs_nothing(arguments, error, complaint):
    with pytest.raises(error, match=complaint):
        tallyalloc.install(**arguments)
    assert torch.cuda.get_allocator_backend() == "native"


@stand_in_only
@pytest.mark.parametrize(
    ("route", "mode"),
    [
        ("adapter", "pages: virtual memory works"),
        ("pluggable", "segments: several GPUs are visible"),
        pytest.param(
            "adapter", "segments: the device has no", marks=pytest.mark.setup(env={"STAND_IN_NO_VIRTUAL_MEMORY": "1"})
        ),
    ],
)
def test_pages_are_chosen_where_they_are_safe(route, mode):
    tallyalloc.install(route=route)
    block(MIB)
    assert rig.mode().startswith(mode)


def test_the_pluggable_route_records_streams_and_follows_the_fraction():
    tallyalloc.install(route="pluggable", mode="pages")
    tallyalloc.install()
    side, tensor = torch.cuda.Stream(), block(20 * MIB)
    address = tensor.data_ptr()
    keep_busy(side, tensor)
    tensor.record_stream(side)
    del tensor
    assert not overlap(block(20 * MIB), address, 20 * MIB)
    torch.cuda.empty_cache()
    assert side.query() and rig.ledger().reserved == 0
    rig.allow(10 * MIB)
    with pytest.raises(RuntimeError, match="CUDA out of memory"):
        block(20 * MIB)


@pytest.mark.setup(env={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})
def test_caching_can_be_forbidden_from_outside():
    tallyalloc.install()
    tensor = rig.pattern(MIB).cuda()
    assert torch.equal(tensor.cpu(), rig.pattern(MIB)) and torch.cuda.memory_reserved() == 0
