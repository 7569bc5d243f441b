"""The options for ONNX Runtime's CUDA provider, whose functions are called here as the provider calls them."""

import ctypes

import pytest
import tallyalloc
from rig import block, driver, ours, pages, stand_in_only, torch
from support import MIB


def functions(device):
    options = tallyalloc.onnxruntime.cuda_provider_options(device)
    assert options["device_id"] == str(device)
    return (
        ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(int(options["gpu_external_alloc"])),
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(int(options["gpu_external_free"])),
    )


@ours
@stand_in_only
def test_a_block_is_freed_behind_the_default_stream_into_the_cache_that_torch_uses():
    allocate, free = functions(0)
    side = torch.cuda.Stream()
    torch.cuda.synchronize()  # which makes the context current, as the provider does
    address = allocate(16 * MIB)
    driver.launch_touch(0, address, 16 * MIB)
    free(address)
    free(None)
    with torch.cuda.stream(side):
        beside = block(16 * MIB)
    driver.launch_touch(side.cuda_stream, beside.data_ptr(), beside.nbytes)
    assert beside.data_ptr() != address and block(16 * MIB).data_ptr() == address


@pages
@stand_in_only
def test_it_goes_to_the_named_device_whichever_is_current():
    allocate, free = functions(1)
    address = allocate(MIB)
    assert (tallyalloc.allocated("cuda:0"), tallyalloc.allocated("cuda:1")) == (0, MIB)
    free(address)
    assert tallyalloc.allocated("cuda:1") == 0


@pytest.mark.parametrize("device", [-1, 64, "0", True])
def test_a_bad_device_is_named(device):
    with pytest.raises(ValueError, match="device_id is a number from 0 to 63"):
        tallyalloc.onnxruntime.cuda_provider_options(device)


@pages
@stand_in_only
def test_the_memory_of_the_last_session_goes_back():
    allocate, free = functions(0)
    blocks = [allocate(20 * MIB) for _ in range(5)]
    free(blocks.pop())
    assert driver.held_bytes(0) >= 100 * MIB
    for it in blocks:
        free(it)
    assert driver.held_bytes(0) == 0
