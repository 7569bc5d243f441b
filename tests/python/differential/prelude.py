"""What a generated program is written in: `from prelude import *` starts CUDA and gives these names.

On the stand-in, work stays queued until something waits for it or the program says that it has made progress. On a
GPU, kernels write and read the bytes, and those on other streams than the tensor's start late.
"""

import contextlib
import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor

import tallyalloc
from rig import block, driver, runtime, skip_seconds, torch
from support import BUILD, MIB, ON_A_GPU, REAL_GPU, run


def _new_stream():
    handle = ctypes.c_void_p()
    assert runtime.cudaStreamCreateWithFlags(ctypes.byref(handle), 1) == 0
    return handle


main = torch.cuda.current_stream()
side, other_side, copier, replayer, network = (torch.cuda.Stream() for _ in range(5))

_OURS = torch.cuda.get_allocator_backend() == "tallyalloc"
_RELAXED = 2
_SAMPLE = 64
_inbox, _landing = block(MIB), block(512)
_library_stream = _new_stream()
_helper = ThreadPoolExecutor(1)
#: On a GPU: copies of the samples that were checked, and for each the value that it should have.
_seen = torch.zeros(1 << 14, _SAMPLE, dtype=torch.uint8, pin_memory=REAL_GPU)
_expected = []


def _samples(tensor):
    """Any two tensors that share a page have a sample in common."""
    start, size = tensor.data_ptr(), tensor.nbytes
    marks = range(-start % MIB, size - _SAMPLE, MIB)
    return [(0, size)] if size <= MIB else [(at, _SAMPLE) for at in (0, *marks, size - _SAMPLE)]


def _handle(stream):
    return ctypes.c_void_p(stream.cuda_stream)


def fill(tensor, value, stream):
    with torch.cuda.stream(stream):
        if REAL_GPU:
            tensor.fill_(value)
            return
        driver.launch_touch(stream.cuda_stream, tensor.data_ptr(), tensor.nbytes)
        for at, size in _samples(tensor):
            driver.launch_fill(stream.cuda_stream, tensor.data_ptr() + at, size, value)


def _read(tensor, value, handle, *, captured):
    if not REAL_GPU:
        driver.launch_read(handle, tensor.data_ptr(), tensor.nbytes)
    for at, size in _samples(tensor) if REAL_GPU or value is not None else ():
        if not REAL_GPU:
            driver.launch_check(handle, tensor.data_ptr() + at, size, value)
            continue
        row, size = _seen[len(_expected)], min(size, _SAMPLE)
        _expected.append((value, size, captured))
        # PyTorch's own copy would order itself after the streams of the tensor's device.
        pointers = (ctypes.c_void_p(row.data_ptr()), ctypes.c_void_p(tensor.data_ptr() + at))
        assert runtime.cudaMemcpyAsync(*pointers, ctypes.c_size_t(size), 4, ctypes.c_void_p(handle)) == 0


def check(tensor, value, stream):
    """Reads it. With a value of None, any bytes will do."""
    with torch.cuda.stream(stream):
        if REAL_GPU and stream != main:
            torch.cuda._sleep(2_000_000)
        _read(tensor, value, stream.cuda_stream, captured=REAL_GPU and torch.cuda.is_current_stream_capturing())


def check_in_a_library(tensor, value, *, after):
    event = after.record_event()
    assert runtime.cudaStreamWaitEvent(_library_stream, ctypes.c_void_p(event.cuda_event), 0) == 0
    _read(tensor, value, _library_stream.value, captured=False)


def wait_for_the_library():
    assert runtime.cudaStreamSynchronize(_library_stream) == 0


def wrong_bytes():
    """On a GPU, once all work has ended. A graph that was never replayed has left its samples at 0."""
    return sum(
        value is not None and not (row[:size] == value).all() and not (captured and not row.any())
        for row, (value, size, captured) in zip(_seen, _expected, strict=False)
    )


def make(size, value, stream, pool=None, region=None):
    scope = tallyalloc.region(region) if region and _OURS else contextlib.nullcontext()
    with torch.cuda.stream(stream), torch.cuda.use_mem_pool(pool) if pool else scope:
        tensor = block(size)
    fill(tensor, value, stream)
    return tensor


def _if_ours(move):
    def run(*what):
        if _OURS:
            if what and isinstance(what[0], str):
                with tallyalloc.region(what[0]):
                    pass  # Now there is such a region.
            move(*what)

    return run


pause, resume = _if_ours(tallyalloc.pause), _if_ours(tallyalloc.resume)


def in_thread(function, *arguments):
    return _helper.submit(function, *arguments).result()


def free_in_thread(name):
    in_thread(sys._getframe(1).f_globals.__delitem__, name)


def progress(stream):
    if not REAL_GPU:
        driver.finish(stream.cuda_stream)


def synchronize():
    for device in range(torch.cuda.device_count()):
        if torch._C._cuda_hasPrimaryContext(device):
            torch.cuda.synchronize(device)


def receive():
    """Work that ends only when another rank has sent. That rank may be waiting for this one."""
    network.wait_stream(main)
    fill(_inbox, 1, network)


def spike():
    """Frees enough to pass the release threshold."""
    tensors = [block(torch.cuda.get_device_properties(0).total_memory // 22) for _ in range(8)]
    del tensors


def idle():
    """Half a minute with little to do, in which the cache may be released."""
    for _ in range(8):
        skip_seconds(4)
        progress(main)
        for _ in range(40):
            block(512)


#: What tallyalloc has returned while others wanted memory.
given = {"MiB given to a library": 0, "MiB given to a neighbour": 0}


@contextlib.contextmanager
def _counted_as(name):
    before = torch.cuda.memory_reserved(0)
    yield
    given[name] += max(before - torch.cuda.memory_reserved(0), 0) // MIB


def library_takes_memory():
    """Bit by bit it takes all that is free, and then returns it. Like NCCL, it uses calls that wait for nothing."""
    cuda, handles = ctypes.CDLL("libcuda.so.1"), []
    pinned_on_device_0 = (ctypes.c_int * 8)(1, 0, 1, 0)  # CUmemAllocationProp
    block(512)
    with _counted_as("MiB given to a library"):
        for _ in range(4):
            size, handle = (torch.cuda.mem_get_info(0)[0] // (2 * MIB) - 2) * 2 * MIB, ctypes.c_uint64()
            if size > 0 and not cuda.cuMemCreate(ctypes.byref(handle), ctypes.c_size_t(size), pinned_on_device_0, None):
                handles.append(handle)
            skip_seconds(1)
            if _OURS:
                tallyalloc.step()  # It looks at the device, as the timer would within a quarter of a second.
            progress(main)
            for _ in range(40):
                block(512)
    assert not any(map(cuda.cuMemRelease, handles))


_NEIGHBOUR = """
import ctypes as c, sys
c.CDLL(sys.argv[1]).tally_allocate(c.byref(c.c_void_p()), c.c_size_t(int(sys.argv[2])), c.c_size_t(0), 0, 0, None)
"""


def neighbour_takes_memory():
    """Another process wants more than is free, whether or not it gets that, and ends."""
    if _OURS:
        size = torch.cuda.mem_get_info(0)[0] + 16 * MIB
        with _counted_as("MiB given to a neighbour"):
            run([sys.executable, "-S", "-c", _NEIGHBOUR, BUILD / "lib/libtallyalloc.so", size], **ON_A_GPU)


def external_stream():
    return torch.cuda.ExternalStream(_new_stream().value)


def peer_stream(*, by_extension):
    """Otherwise a copy has PyTorch enable the access. With one GPU, this is just another stream."""
    if torch.cuda.device_count() < 2 or not torch.cuda.can_device_access_peer(1, 0):
        return torch.cuda.Stream()
    with torch.cuda.device(1):
        there = block(512)
        if by_extension:
            assert runtime.cudaDeviceEnablePeerAccess(0, 0) == 0
        else:
            _landing.copy_(there)
        return torch.cuda.Stream()


@contextlib.contextmanager
def capture(stream, pool=None, *, empties):
    graph = torch.cuda.CUDAGraph()
    if empties:
        with torch.cuda.graph(graph, pool, stream, "thread_local"):
            yield graph
        return
    with torch.cuda.stream(stream):
        graph.capture_begin(pool, "thread_local")
        yield graph
        graph.capture_end()


class _LibraryGraph:
    def __init__(self):
        self.runnable = ctypes.c_void_p()

    def replay(self):
        assert runtime.cudaGraphLaunch(self.runnable, _handle(torch.cuda.current_stream())) == 0

    def __del__(self):
        if self.runnable:
            runtime.cudaGraphExecDestroy(self.runnable)


@contextlib.contextmanager
def library_capture(stream):
    made, graph = _LibraryGraph(), ctypes.c_void_p()
    assert runtime.cudaStreamBeginCapture(_handle(stream), _RELAXED) == 0
    yield made
    assert runtime.cudaStreamEndCapture(_handle(stream), ctypes.byref(graph)) == 0, "the capture was broken"
    assert runtime.cudaGraphInstantiateWithFlags(ctypes.byref(made.runnable), graph, ctypes.c_uint64(0)) == 0
    assert runtime.cudaGraphDestroy(graph) == 0


def library_body(size, stream):
    """As for the body of a conditional node, inside another capture."""
    with library_capture(stream):
        make(size, 1, stream)


def replay(graph, stream):
    with torch.cuda.stream(stream):
        graph.replay()
