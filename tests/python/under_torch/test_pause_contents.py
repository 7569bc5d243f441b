"""A pause loses nothing that the program cannot put back."""

import copy
import gc

import pytest
import tallyalloc
from rig import allow, block, driver, pages, pattern, stand_in_only, torch
from support import KIB, MIB, REAL_GPU

pytestmark = pages
graphs_follow_addresses = pytest.mark.setup(env={"STAND_IN_GRAPHS_KEEP_PAGES": "0"})


def holds(tensor, seed):
    return torch.equal(tensor.cpu(), pattern(tensor.nbytes, seed))


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(pattern(20 * MIB, 1).cuda(), requires_grad=False)
        self.register_buffer("saved", pattern(20 * MIB, 2).cuda())
        self.register_buffer("table", pattern(3 * MIB, 3).cuda(), persistent=False)
        self.masks = {"causal": pattern(2 * MIB, 4).cuda()}
        self.scale = torch.nn.Parameter(pattern(KIB, 5).cuda(), requires_grad=False)
        self.flat_weights = [self.weight]

    def is_whole_but_for_its_weights(self):
        return holds(self.table, 3) and holds(self.masks["causal"], 4) and holds(self.scale, 5)


@graphs_follow_addresses
def test_the_result_of_a_compiled_graph_is_kept_though_it_owns_no_block():
    from torch._inductor import cudagraph_trees

    torch._foreach_copy_ = lambda targets, sources: [*map(torch.Tensor.copy_, targets, sources)]
    options = {"device_index": 0, "is_backward": False, "is_inference": True, "stack_traces": [None]}
    compiled = cudagraph_trees.cudagraphify_impl(lambda given: [given.pop().clone()], [block(4 * MIB)], (), **options)
    for call in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        (result,) = compiled([pattern(4 * MIB, call).cuda()])
        tallyalloc.pause()
        tallyalloc.resume()
        assert holds(result, call)
        del result


@graphs_follow_addresses
@pytest.mark.parametrize("size", [KIB, 6 * MIB])
@pytest.mark.parametrize("freed", ["before", "meanwhile"])
@pytest.mark.parametrize("by_name", [False, True])
def test_a_freed_block_that_a_graph_reads_is_kept(size, freed, by_name):
    tensors = {"constant": pattern(size, 1).cuda(), "neighbour": block(size + 512)}
    target, graph = block(size), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        target.copy_(tensors["constant"])
    what = [tensors] if by_name else []
    if freed == "before":
        del tensors["constant"]
    tallyalloc.pause(*what)
    tensors.pop("constant", None)
    tallyalloc.resume(*what)
    graph.replay()
    assert holds(target, 1)


@pytest.mark.parametrize("named", ["region", "object", "all"])
@pytest.mark.parametrize("made", ["plainly", "by copying", "before a freeze"])
def test_dropping_keeps_what_no_state_dict_restores(named, made):
    with tallyalloc.region("weights"):
        layer = copy.deepcopy(Layer()) if made == "by copying" else Layer()
    if made == "before a freeze":
        gc.freeze()
    torch.cuda.empty_cache()
    what = {"region": "weights", "object": layer, "all": None}[named]
    assert tallyalloc.pause(what, keep=False) >= 43 * MIB
    assert REAL_GPU or 3 * MIB < driver.pinned_bytes() < 6 * MIB
    tallyalloc.resume(what)
    assert layer.is_whole_but_for_its_weights()
    del layer, what
    assert tallyalloc.allocated("cuda") == 0, "looking for modules keeps none alive"


@stand_in_only
def test_a_cache_that_a_module_refers_to_is_dropped():
    with tallyalloc.region("weights"):
        layer = Layer()
    with tallyalloc.region("kv_cache"):
        layer.kv_cache = [block(64 * MIB)]
    assert tallyalloc.pause("kv_cache", False) == 64 * MIB and driver.pinned_bytes() == 0


def test_dropping_a_view_keeps_the_rest_of_its_storage():
    whole = pattern(8 * MIB).cuda()
    tallyalloc.pause(whole[:MIB], whole[3 * MIB :], keep=False)
    tallyalloc.resume()
    assert holds(whole, 0)
    tallyalloc.pause(whole.chunk(4), keep=False)
    assert REAL_GPU or driver.pinned_bytes() == 0


def test_dropping_everything_keeps_the_blocks_that_python_has_no_tensor_for():
    address = torch.cuda.caching_allocator_alloc(8 * MIB)

    def view():
        storage = torch._C._construct_storage_from_data_pointer(address, torch.device("cuda:0"), 8 * MIB)
        return block(0).set_(storage)

    view().copy_(pattern(8 * MIB))
    _droppable = block(32 * MIB)
    assert tallyalloc.pause(keep=False) == 40 * MIB
    assert REAL_GPU or driver.pinned_bytes() == 8 * MIB
    tallyalloc.resume()
    assert holds(view(), 0)


@graphs_follow_addresses
def test_the_generators_state_is_not_in_the_region_of_the_first_capture():
    sleeper, other = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    source = block(MIB)
    with tallyalloc.region("generator"), torch.cuda.graph(sleeper):
        block(MIB).copy_(source)
    assert tallyalloc.allocated("cuda") > MIB and tallyalloc.pause("generator") == 0
    with torch.cuda.graph(other):
        block(MIB).copy_(source)
    other.replay()


@stand_in_only
@pytest.mark.parametrize(("call", "keep"), [("cuMemHostAlloc", True), ("cuMemcpyAsync", True), ("cuMemUnmap", False)])
def test_a_pause_that_fails_on_the_second_gpu_has_changed_nothing(call, keep):
    with tallyalloc.region("weights"):
        tensors = [pattern(2 * MIB, it).to(it) for it in (0, 1)]
    driver.fail_call(call.encode(), 2, 2 if call == "cuMemHostAlloc" else 999)
    with pytest.raises(RuntimeError):
        tallyalloc.pause("weights", keep=keep)
    assert (tallyalloc.stats()["paused"], driver.pinned_bytes()) == (0, 0)
    assert holds(tensors[0], 0) and holds(tensors[1], 1)


@stand_in_only
def test_a_resume_that_fails_on_the_second_gpu_has_changed_nothing():
    with tallyalloc.region("weights"):
        tensors = [pattern(40 * MIB, it).to(it) for it in (0, 1)]
    tallyalloc.pause("weights")
    with torch.cuda.device(1):
        allow(32 * MIB)
        with pytest.raises(torch.OutOfMemoryError):
            tallyalloc.resume()
        assert (tallyalloc.stats()["paused"], driver.held_bytes(0)) == (80 * MIB, 0)
        allow(64 * MIB)
    tallyalloc.resume()
    assert holds(tensors[0], 0) and holds(tensors[1], 1)
