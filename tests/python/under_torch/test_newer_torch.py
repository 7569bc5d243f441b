"""What releases after 2.11 have added. These run where TALLY_TEST_ENV or a GPU machine has one."""

import threading

import pytest
import rig
from rig import block, everywhere, ours, pattern, since, torch, trace
from support import KIB, MIB, ON_A_GPU, python, run

pytestmark = pytest.mark.setup(pinned=True)
memory = torch.cuda.memory


def pinned(size):
    return torch.empty(size, dtype=torch.uint8, pin_memory=True)


@since(2, 12)
def test_a_request_over_the_fraction_counts_as_rejected():
    code = """
        import tallyalloc, torch
        tallyalloc.install()
        try:
            torch.empty(torch.cuda.mem_get_info()[1] // 2, dtype=torch.uint8, device="cuda")
        except torch.OutOfMemoryError:
            print(torch.cuda.memory_stats()["num_oom_rejections"])
    """
    settings = "per_process_memory_fraction:0.25,throw_on_cudamalloc_oom:True"
    assert run(python(code), PYTORCH_CUDA_ALLOC_CONF=settings, **ON_A_GPU).stdout == "1\n"


@everywhere
@since(2, 13)
def test_statistics_give_each_pools_memory():
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        block(30 * MIB)
    by_pool = torch.cuda.memory_stats_as_nested_dict()["reserved_bytes_by_private_pools"]
    assert by_pool[pool.id]["large_pool"]["current"] == 30 * MIB


@everywhere
@since(2, 14)
def test_a_live_block_can_be_annotated():
    memory._record_memory_history(stacks="python")
    tensor = block(KIB)
    memory._annotate_tensor(tensor, "logits")
    entry = trace()[-1]
    assert (entry["action"], entry["addr"], entry["user_metadata"]) == ("annotate", tensor.data_ptr(), "logits")


@everywhere
@since(2, 14)
def test_pinned_memory_has_a_history():
    memory._record_memory_history(stacks="python", record_pinned_host_memory=True)
    tensor = pinned(4 * KIB)
    snapshot = memory._snapshot()
    assert [it["addr"] for it in snapshot["host_traces"] if it["action"] == "alloc"] == [tensor.data_ptr()]
    (live,) = [it for segment in snapshot["host_segments"] for it in segment["blocks"] if it["state"] != "inactive"]
    assert live["size"] == 4 * KIB and "pinned" in [frame["name"] for frame in live["frames"]]


@everywhere
@since(2, 16)
def test_a_host_pool_serves_its_thread_and_returns_its_memory():
    torch.cuda.init()
    pool, elsewhere = torch.cuda.HostMemPool(), []
    with torch.cuda.use_mem_pool(pool):
        assert pool.use_count() == 2
        address = pinned(2 * MIB).data_ptr()
        thread = threading.Thread(target=lambda: elsewhere.append(pinned(2 * MIB)))
        thread.start()
        thread.join()
        torch.cuda.synchronize()
        assert pinned(2 * MIB).data_ptr() == address != elsewhere[0].data_ptr()
    del pool
    assert torch.cuda.host_memory_stats()["allocated_bytes.current"] == 2 * MIB


@ours
@since(2, 16)
def test_a_side_streams_block_is_cloned_lazily_on_that_stream_alone():
    with torch.cuda.stream(torch.cuda.Stream()):
        tensors = [pattern(KIB).cuda() for _ in range(2)]
        clone = tensors[0]._lazy_clone()
    assert rig.ledger().requested == 2 * KIB
    assert torch.equal(tensors[1]._lazy_clone().cpu(), clone.cpu()) and rig.ledger().peak_requested == 3 * KIB
