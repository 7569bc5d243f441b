"""CuPy on tallyalloc, alone and beside PyTorch."""

import gc
import sys
import threading
import weakref
from pathlib import Path

import numpy
import pytest
import tallyalloc
from cupy_rig import cupy
from rig import block, driver, ours, pages, stand_in_only, torch, two_devices
from support import MIB, ON_A_GPU, python, run

SIZE = 16 * MIB


def array(size=SIZE):
    return cupy.empty(size, cupy.uint8)


def touch(it):
    driver.launch_touch(cupy.cuda.get_current_stream().ptr, it.data.ptr, it.nbytes)
    return it.data.ptr


def figure(name, device="cuda"):
    return tallyalloc.stats(device)[name]


@ours
def test_one_cache_and_one_ledger_with_torch():
    tallyalloc.cupy.install()
    tensor = block(SIZE)
    address, reserved = tensor.data_ptr(), tallyalloc.reserved("cuda")
    del tensor
    values = numpy.arange(SIZE // 4, dtype=numpy.int32)
    with tallyalloc.tag("cupy"):
        ours_too = cupy.asarray(values)
    assert ours_too.data.ptr == address and tallyalloc.reserved("cuda") == reserved
    assert torch.cuda.memory_allocated() == tallyalloc.allocated("cuda") == SIZE
    assert cupy.get_default_memory_pool().total_bytes() == 0
    assert "cupy" in str(tallyalloc.breakdown())

    view = torch.from_dlpack(ours_too)
    del ours_too
    assert numpy.array_equal(view.cpu().numpy(), values) and tallyalloc.allocated("cuda") == SIZE
    del view
    assert block(SIZE).data_ptr() == address
    assert figure("allocations") == figure("frees") == 3
    torch.cuda.empty_cache()
    assert tallyalloc.reserved("cuda") == 0


def test_arrays_from_before_stay_with_cupy_and_bad_settings_change_nothing():
    earlier = cupy.asarray(numpy.arange(5))
    with pytest.raises(ValueError, match="limit"):
        tallyalloc.cupy.install(limt=0.5)
    assert cupy.cuda.get_allocator() == cupy.get_default_memory_pool().malloc
    tallyalloc.cupy.install()
    tallyalloc.cupy.install()
    later, empty = array(1000), array(0)
    assert earlier.get().tolist() == [0, 1, 2, 3, 4] and empty.data.ptr == 0
    del earlier
    assert figure("requested") == later.nbytes


@stand_in_only
@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_a_stream_lasts_until_the_free_of_its_arrays_and_no_longer(in_a_cycle):
    tallyalloc.cupy.install()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        holder = [stream, array()]
        address = touch(holder[1])
    if in_a_cycle:
        holder.append(holder)
    alive = weakref.ref(stream)
    del stream, holder
    gc.collect()
    assert alive() is None and figure("frees") == 1
    with cupy.cuda.Stream(non_blocking=True):
        assert touch(array()) != address
    tallyalloc.release()
    assert tallyalloc.reserved("cuda") == 0


@stand_in_only
def test_beside_the_pluggable_route_whose_fences_name_every_stream():
    tallyalloc.install(route="pluggable")
    tallyalloc.cupy.install()
    for _ in range(3):
        with cupy.cuda.Stream(non_blocking=True):
            touch(array())
    tensor = block(SIZE)
    assert figure("allocations") == 4
    del tensor
    tallyalloc.release()
    assert tallyalloc.reserved("cuda") == 0


@stand_in_only
def test_per_thread_default_streams_are_two_streams():
    tallyalloc.cupy.install()
    made = []

    def work():
        with cupy.cuda.Device(0), cupy.cuda.Stream.ptds:
            cupy.cuda.runtime.setDevice(0)
            made.append(array())
            touch(made[0])

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    address = made.pop().data.ptr
    cupy.cuda.runtime.setDevice(0)
    with cupy.cuda.Stream.ptds:
        assert touch(array()) != address


def test_under_cupys_per_thread_switch_null_is_per_thread_too_and_exit_is_clean():
    job = """
        import threading
        from cupy_rig import cupy
        import tallyalloc
        assert tallyalloc.cupy.install(pinned=True) is None

        def work():
            with cupy.cuda.Stream.null:
                kept.append(cupy.zeros(1 << 24, "uint8"))
                print(tallyalloc._core.live_blocks()["cuda:0"][0][2])

        kept = [cupy.cuda.alloc_pinned_memory(100)]
        threading.Thread(target=work).start()
    """
    here = Path(__file__).parent
    path = ":".join(map(str, [here, here.parent, *sys.path]))
    result = run(python(job), CUPY_CUDA_PER_THREAD_DEFAULT_STREAM=1, PYTHONPATH=path, **ON_A_GPU)
    assert (result.stdout, result.stderr) == (f"{cupy.cuda.runtime.streamPerThread}\n", "")


def test_out_of_memory_is_cupys_own_error_and_comes_only_after_a_collection():
    tallyalloc.cupy.install(limit=3 * SIZE)
    gc.disable()
    cycle = [array(2 * SIZE)]
    cycle.append(cycle)
    del cycle
    kept = array(2 * SIZE)
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match=f"{2 * SIZE:,} bytes") as failure:
        array(2 * SIZE)
    assert "limit" in str(failure.value.__cause__)
    assert array().nbytes + kept.nbytes == figure("peak_requested")


@stand_in_only
@pytest.mark.setup(env={"STAND_IN_MEMORY_MIB": "64"})
def test_what_cupys_pool_had_cached_makes_room():
    array(3 * SIZE)
    tallyalloc.cupy.install()
    assert array(3 * SIZE).nbytes == driver.held_bytes(0)


def test_pinned_memory_on_request():
    tallyalloc.cupy.install()
    cupy.cuda.alloc_pinned_memory(MIB)
    assert figure("allocations", "cpu:pinned") == 0
    tallyalloc.cupy.install(pinned=True, limit=8 * SIZE)
    with cupy.cuda.Stream(non_blocking=True):
        copies = [cupy.asarray(numpy.full(MIB, value, numpy.uint8)) for value in range(4)]
        assert [set(it.get()[::4096]) for it in copies] == [{0}, {1}, {2}, {3}]
    assert figure("allocations", "cpu:pinned") == 4

    memory = cupy.cuda.alloc_pinned_memory(MIB)
    assert numpy.frombuffer(memory, numpy.uint8).size == MIB
    assert cupy.cuda.runtime.pointerGetAttributes(memory.ptr).type == cupy.cuda.runtime.memoryTypeHost
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="cudaErrorMemoryAllocation"):
        cupy.cuda.alloc_pinned_memory(9 * SIZE)


@ours
def test_a_graph_keeps_the_arrays_that_were_made_and_freed_in_its_capture():
    tallyalloc.cupy.install(pinned=True)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        result = cupy.zeros(SIZE, cupy.uint8)
        stream.begin_capture()
        scratch = array()
        scratch.data.memset_async(7, SIZE)
        result.data.copy_from_device_async(scratch.data, SIZE)
        address = scratch.data.ptr
        del scratch
        cupy.cuda.alloc_pinned_memory(100)
        graph = stream.end_capture()

        bystander = cupy.zeros(SIZE, cupy.uint8)
        assert bystander.data.ptr != address
        tallyalloc.release()
        graph.launch()
        assert (result.get() == 7).all() and not bystander.get().any()


@pages
def test_in_a_torch_capture_arrays_go_to_that_graphs_pool():
    tallyalloc.cupy.install()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), cupy.cuda.Stream.from_external(torch.cuda.current_stream()):
        array().data.memset_async(1, SIZE)
    torch.cuda.empty_cache()
    assert tallyalloc.reserved("cuda") >= SIZE
    graph.replay()
    torch.cuda.synchronize()
    del graph
    torch.cuda.empty_cache()
    assert tallyalloc.reserved("cuda") == 0


def test_the_profiler_sees_where_an_array_was_made():
    tallyalloc.cupy.install()
    with tallyalloc.profile(with_stack=True) as recorded:
        array()
    made, freed = (it for it in recorded.events() if it.kind in ("allocate", "free"))
    assert (made.size, freed.size) == (SIZE, SIZE) and "test_cupy.py" in str(made.stack)


@pages
@stand_in_only
def test_pages_are_open_between_the_devices_that_cupy_uses():
    two_devices()
    tallyalloc.cupy.install()
    first = array()
    assert not driver.ever_had_context(1)
    with cupy.cuda.Device(1):
        second = array()
    assert second.device.id == 1 and tallyalloc.allocated("cuda:1") == SIZE
    assert driver.can_access(1, first.data.ptr, SIZE) and driver.can_access(0, second.data.ptr, SIZE)


def test_without_cupy_the_error_says_so_and_importing_tallyalloc_needs_none():
    job = "import sys; sys.modules['cupy'] = None; import tallyalloc; tallyalloc.cupy.install()"
    assert "import of cupy halted" in run(python(job), status=1).stderr


@ours
@stand_in_only
def test_an_array_may_outlive_its_external_stream():
    tallyalloc.cupy.install()
    array(1)
    handle = cupy.cuda.runtime.streamCreateWithFlags(1)
    with cupy.cuda.ExternalStream(handle):
        survivor = array()
        address = touch(survivor)
    cupy.cuda.runtime.streamDestroy(handle)
    del survivor
    assert touch(array()) != address
    tallyalloc.release()
    assert tallyalloc.reserved("cuda") == 0


@ours
@stand_in_only
def test_free_all_blocks_gives_the_idle_memory_back():
    older = array()
    tallyalloc.cupy.install(pinned=True)
    touch(array())
    cupy.cuda.alloc_pinned_memory(SIZE)
    cupy.get_default_memory_pool().free_all_blocks()
    assert tallyalloc.reserved("cuda") == 0 < tallyalloc.reserved("cpu:pinned")
    cupy.get_default_pinned_memory_pool().free_all_blocks()
    assert tallyalloc.reserved() == 0 and cupy.get_default_memory_pool().used_bytes() == older.nbytes


@pages
@stand_in_only
def test_what_keeps_an_array_is_found():
    tallyalloc.cupy.install()
    before = tallyalloc.breakdown()
    _arrays = {"a": array(), "b": array(), "c": array()}
    assert tallyalloc.growth(since=before).rows[0].kept_by.startswith("`_arrays` in ")
