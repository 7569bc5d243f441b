"""What programs rely on: the table of that name in docs/safety.md, on PyTorch's allocator and on ours."""

import ctypes
import importlib
import sys
import threading

import pytest
import rig
import tallyalloc
import torch
from rig import block, driver, everywhere, keep_busy, ours, pages, pattern, runtime, stand_in_only
from support import GIB, MIB, STAND_IN

THREAD_LOCAL, NON_BLOCKING = 1, 1
SEGMENTS_AS_IN_VLLM = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"}


def external_stream():
    handle = ctypes.c_void_p()
    assert runtime.cudaStreamCreateWithFlags(ctypes.byref(handle), NON_BLOCKING) == 0
    return torch.cuda.ExternalStream(handle.value)


def pass_time(seconds):
    """With the few calls of a job that has little to do."""
    for _ in range(0, seconds, 4):
        rig.skip_seconds(4)
        for _ in range(40):
            block(512)


# H29
@everywhere
@pytest.mark.parametrize("size", [16 * MIB, 48 * MIB])
@pytest.mark.parametrize("on_its_stream", [False, True])
def test_a_graph_keeps_a_freed_workspace(size, on_its_stream):
    side, graph, source = torch.cuda.Stream(), torch.cuda.CUDAGraph(), pattern(32 * MIB).cuda()
    with torch.cuda.stream(side):
        workspace, _neighbour = block(32 * MIB), block(32 * MIB)
    with torch.cuda.graph(graph, stream=side):
        workspace.copy_(source)
    del workspace
    torch.cuda.synchronize()
    # On the workspace's own stream, PyTorch gives its memory only to a request that fits in it.
    size = 48 * MIB if on_its_stream else size
    with torch.cuda.stream(side if on_its_stream else torch.cuda.current_stream()):
        weights = [pattern(size, seed).cuda() for seed in range(3)]
    graph.replay()
    torch.cuda.synchronize()
    assert all(torch.equal(it.cpu(), pattern(size, seed)) for seed, it in enumerate(weights))


# H32
@everywhere
def test_a_capture_that_a_library_begins_inside_another_is_served():
    outer, body, inner = torch.cuda.CUDAGraph(), torch.cuda.Stream(), ctypes.c_void_p()
    source, handle = pattern(MIB).cuda(), ctypes.c_void_p(body.cuda_stream)
    with torch.cuda.graph(outer, capture_error_mode="thread_local"):
        block(MIB).copy_(source)
        assert runtime.cudaStreamBeginCapture(handle, THREAD_LOCAL) == 0
        with torch.cuda.stream(body):
            result = block(MIB).copy_(source)
        assert runtime.cudaStreamEndCapture(handle, ctypes.byref(inner)) == 0
    runnable = ctypes.c_void_p()
    assert runtime.cudaGraphInstantiateWithFlags(ctypes.byref(runnable), inner, ctypes.c_uint64(0)) == 0
    assert runtime.cudaGraphLaunch(runnable, None) == 0
    assert torch.equal(result.cpu(), pattern(MIB))


@everywhere
def test_leaving_a_pool_inside_a_capture_does_not_end_the_capture():
    source, pool, graph = pattern(MIB).cuda(), torch.cuda.MemPool(), torch.cuda.CUDAGraph()
    idle = block(32 * MIB)
    with torch.cuda.graph(graph, stream=external_stream()):
        del idle
        with torch.cuda.use_mem_pool(pool):
            result = block(MIB)
        rig.skip_seconds(60)
        reserved = torch.cuda.memory_reserved()
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() == reserved
        result.copy_(source)
    graph.replay()
    assert torch.equal(result.cpu(), pattern(MIB))


@everywhere
@pytest.mark.setup(env={"STAND_IN_FREE_PROTECTS_WORK": "1"})
@pytest.mark.parametrize("new_stream", [torch.cuda.Stream, external_stream])
def test_empty_cache_waits_for_a_stream_that_only_copies(new_stream):
    copier, tensor = new_stream(), pattern(64 * MIB).cuda()
    host = torch.zeros(64 * MIB, dtype=torch.uint8, pin_memory=True)
    keep_busy(copier, tensor)
    with torch.cuda.stream(copier):
        host.copy_(tensor, non_blocking=True)
    del tensor
    torch.cuda.empty_cache()
    assert copier.query() and torch.equal(host, pattern(64 * MIB))
    assert torch.cuda.memory_reserved() == 0


@everywhere
@pytest.mark.parametrize("new_stream", [torch.cuda.Stream, external_stream])
def test_a_tensor_that_such_a_stream_still_reads_goes_to_no_other_stream_or_band(new_stream):
    copier, side, tensor = new_stream(), torch.cuda.Stream(), pattern(32 * MIB).cuda()
    host = torch.zeros(32 * MIB, dtype=torch.uint8, pin_memory=True)
    keep_busy(copier, tensor)
    with torch.cuda.stream(copier):
        host.copy_(tensor, non_blocking=True)
    del tensor
    others = [pattern(MIB, 1).cuda() for _ in range(4)]
    with torch.cuda.stream(side):
        others += [pattern(32 * MIB, 2).cuda() for _ in range(2)]
    torch.cuda.synchronize()
    assert torch.equal(host, pattern(32 * MIB))


@pages
def test_and_goes_to_another_stream_once_that_has_ended():
    copier, side, tensor = torch.cuda.Stream(), torch.cuda.Stream(), block(256 * MIB)
    keep_busy(copier, tensor)
    del tensor
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        block(256 * MIB)
    assert torch.cuda.memory_reserved() == 256 * MIB


@everywhere
@stand_in_only
def test_no_ordinary_call_waits_for_a_receive_after_a_graph_is_dropped():
    inbox, network, graph = block(MIB), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        block(64 * MIB).fill_(1)
    graph.replay()
    torch.cuda.synchronize()
    keep_busy(network, inbox)
    waits = driver.blocking_calls()
    del graph
    pass_time(30)
    assert driver.blocking_calls() == waits and not network.query()


@pytest.mark.parametrize("allocator", ["native", "pages"], indirect=True)
@pytest.mark.setup(env=SEGMENTS_AS_IN_VLLM | {"STAND_IN_MEMORY_MIB": "8192"})
@stand_in_only
def test_no_ordinary_call_frees_a_segment_beside_a_receive():
    inbox, spike = block(MIB), [block(500 * MIB) for _ in range(8)]
    del spike
    # A stream of the network library's own, which PyTorch never hears of.
    network = ctypes.c_void_p()
    assert runtime.cudaStreamCreateWithFlags(ctypes.byref(network), NON_BLOCKING) == 0
    driver.launch_touch(network.value, inbox.data_ptr(), MIB)
    pass_time(60)
    assert driver.calls(b"cuMemFree") == driver.blocking_calls() == 0


@pages
@pytest.mark.setup(env={"STAND_IN_MEMORY_MIB": "8192"})
@stand_in_only
def test_pages_go_back_unasked_once_the_receive_has_ended():
    inbox, network, spike = block(MIB), torch.cuda.Stream(), [block(500 * MIB) for _ in range(8)]
    keep_busy(network, inbox)
    del spike
    pass_time(60)
    assert driver.held_bytes(0) > 3 * GIB
    driver.finish_all()
    pass_time(60)
    assert driver.held_bytes(0) < GIB and driver.blocking_calls() == 0


@everywhere
@stand_in_only
def test_a_lower_memory_fraction_waits_for_nothing():
    inbox = block(MIB)
    block(256 * MIB)
    keep_busy(torch.cuda.Stream(), inbox)
    rig.allow(128 * MIB)
    pass_time(8)
    assert driver.calls(b"cuMemFree") == driver.blocking_calls() == 0


# H30
@everywhere
@stand_in_only
def test_nccl_registers_no_buffer_of_a_graph():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        buffer = block(3 * MIB).fill_(1)
    would_register = ctypes.CDLL(str(STAND_IN / "nccl/libnccl.so.2")).stand_in_nccl_would_register
    would_register.restype = ctypes.c_bool
    assert not would_register(ctypes.c_uint64(buffer.data_ptr()))


# H13
@everywhere
@stand_in_only
def test_a_peer_that_an_extension_enables_reaches_old_and_new_tensors():
    old, _there = block(8 * MIB, "cuda:0"), block(8 * MIB, "cuda:1")
    with torch.cuda.device(1):
        assert runtime.cudaDeviceEnablePeerAccess(0, 0) == 0
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        pooled = block(8 * MIB, "cuda:0")
    assert all(driver.can_access(1, it.data_ptr(), it.nbytes) for it in (old, block(24 * MIB, "cuda:0"), pooled))
    del pool


# H31
@everywhere
@stand_in_only
def test_ucx_that_is_imported_late_sends_whole_tensors(tmp_path):
    (tmp_path / "mpi4py").mkdir()
    (tmp_path / "mpi4py/__init__.py").touch()
    # Like MPI_Init, this starts UCX during the import, and UCX reads its settings then.
    (tmp_path / "mpi4py/MPI.py").write_text(
        "import builtins, ctypes\n"
        f"send = ctypes.CDLL({str(STAND_IN / 'ucx/libuct_cuda.so.0')!r}).stand_in_ucx_sends_whole\n"
        "send.restype = ctypes.c_bool\n"
        "whole = send(ctypes.c_uint64(builtins.early.data_ptr()), ctypes.c_size_t(builtins.early.nbytes))\n"
    )
    sys.path.insert(0, str(tmp_path))
    importlib.import_module("builtins").early = block(16 * MIB)
    block(16 * MIB)
    assert importlib.import_module("mpi4py.MPI").whole
    late = block(16 * MIB)
    assert driver.allocation_at(late.data_ptr()) == driver.allocation_at(late.data_ptr() + late.nbytes - 1)


@ours
@pytest.mark.setup(pinned=True)
@stand_in_only
def test_a_free_on_another_thread_asks_none_of_pytorchs_streams_for_its_id():
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(side):
        staged = [torch.zeros(MIB, dtype=torch.uint8, pin_memory=True) for _ in range(200)]
        for it in staged:
            it.cuda(non_blocking=True)
    del it
    freeing = threading.Thread(target=lambda: [staged.pop() for _ in range(200)] and None)
    freeing.start()
    with torch.cuda.graph(graph, stream=side):
        block(MIB).fill_(1)
    freeing.join()
    assert driver.calls(b"cuStreamGetId") == 0


@stand_in_only
def test_the_pluggable_route_never_uses_a_destroyed_streams_handle():
    tallyalloc.install(route="pluggable", mode="pages")
    with torch.cuda.stream(stream := external_stream()):
        tensor = block(8 * MIB)
        keep_busy(stream, tensor)
    assert runtime.cudaStreamDestroy(ctypes.c_void_p(stream.cuda_stream)) == 0
    del tensor
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_busy(torch.cuda.current_stream(), block(8 * MIB))
    torch.cuda.empty_cache()
    assert driver.held_bytes(0) == 0


@stand_in_only
def test_the_pluggable_route_counts_pytorchs_streams_too():
    tallyalloc.install(route="pluggable", mode="pages")
    copier, side, tensor = torch.cuda.Stream(), torch.cuda.Stream(), block(32 * MIB)
    keep_busy(copier, tensor)
    del tensor
    with torch.cuda.stream(side):
        keep_busy(side, early := block(32 * MIB))
        driver.finish_all()
        block(32 * MIB)
    assert driver.held_bytes(0) == 64 * MIB and early.nbytes == 32 * MIB
