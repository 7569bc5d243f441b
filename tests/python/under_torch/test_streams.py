"""Streams that PyTorch's pool did not make: external ones, and those of green contexts."""

import ctypes

import pytest
import rig
import tallyalloc
from rig import block, driver, everywhere, keep_busy, ours, overlap, since, stand_in_only, torch
from support import MIB


def libcuda():
    return ctypes.CDLL("libcuda.so.1")


def outlive_a_stream():
    handle = ctypes.c_void_p()
    assert libcuda().cuStreamCreate(ctypes.byref(handle), 1) == 0
    stream = torch.cuda.ExternalStream(handle.value)
    with torch.cuda.stream(stream):
        tensor = block(32 * MIB)
    keep_busy(stream, tensor)
    stream.synchronize()
    assert libcuda().cuStreamDestroy_v2(handle) == 0
    del tensor


@everywhere
def test_a_tensor_may_outlive_its_stream():
    block(1)
    rig.allow(20 * 32 * MIB / 2)
    for _ in range(20):
        outlive_a_stream()
    assert torch.cuda.max_memory_reserved() <= 20 * 32 * MIB / 2 and torch.cuda.memory_allocated() == 0
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


def test_on_the_pluggable_route_too_if_streams_are_transient():
    tallyalloc.install(route="pluggable", streams="transient")
    block(1)
    for _ in range(5):
        outlive_a_stream()
    torch.cuda.empty_cache()
    assert rig.ledger().reserved == 0


def green_context():
    block(1)
    return torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)


def current_context():
    context = ctypes.c_void_p()
    assert libcuda().cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value


@ours
@since(2, 11)
def test_a_block_on_a_green_contexts_stream_waits_for_its_work():  # H23
    green = green_context()
    stream = green.Stream()
    with torch.cuda.stream(stream):
        tensor = block(8 * MIB)
    address = tensor.data_ptr()
    keep_busy(stream, tensor)
    del tensor
    assert not overlap(block(8 * MIB), address, 8 * MIB)
    torch.cuda.empty_cache()
    assert stream.query() and torch.cuda.memory_reserved() == 0


@ours
@since(2, 10)
@stand_in_only
@pytest.mark.parametrize("cached", [False, True])
def test_a_green_context_stays_current_and_its_default_stream_is_waited_for(cached):  # H23
    green, side = green_context(), torch.cuda.Stream()
    block(8 * MIB * cached)
    primary = current_context()
    green.set_context()
    inside = current_context()
    tensor = block(8 * MIB)
    assert current_context() == inside != primary
    address = tensor.data_ptr()
    driver.launch_touch(0, address, 8 * MIB)
    del tensor
    green.pop_context()
    with torch.cuda.stream(side):
        assert not overlap(block(8 * MIB), address, 8 * MIB)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0
