"""Tags and regions hold for the work that is done inside them, on whichever thread or task, and no longer."""

import asyncio
import contextlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import pytest
import tallyalloc
from rig import block, pages, torch
from support import MIB
from tallyalloc import region, tag

pytestmark = pages


def by_tag():
    return tallyalloc.breakdown().by("tag")


@pytest.mark.setup(env={"STAND_IN_MEMORY_MIB": "4096", "HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "NO"})
def test_a_region_around_from_pretrained_has_the_weights(tmp_path):
    transformers = pytest.importorskip("transformers")
    shape = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 8}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=2000, **shape)).save_pretrained(tmp_path)
    with region("weights"):
        model = transformers.LlamaForCausalLM.from_pretrained(tmp_path, device_map="cuda:0")
    assert tallyalloc.pause("weights") >= sum(it.nbytes for it in model.parameters()) > 8 * MIB


def test_a_pool_s_thread_has_the_scope_of_each_task():
    with (
        ThreadPoolExecutor(1) as old,
        ThreadPoolExecutor(1) as new,
        ThreadPool(2) as pool,
        ThreadPoolExecutor(1) as other,
    ):
        kept = [old.submit(block, 1).result()]
        with tag("inside"):
            kept += [old.submit(block, 10).result(), *new.map(block, [20]), pool.map(block, [30, 40])]
            with tag("inner"):
                kept.append(pool.apply(block, (500,)))
        with tag("later"):
            kept.append(new.submit(block, 3000).result())
        kept += [it.submit(block, 2).result() for it in (old, new, other)]
    assert by_tag() == {"": 7, "inside": 100, "inside/inner": 500, "later": 3000}


def test_a_thread_leaves_a_region_when_that_closes_and_keeps_its_own_tags():
    kept, turn = [], threading.Barrier(2)

    def work():
        with tag("loader"):
            kept.append(block(2 * MIB))
            turn.wait(), turn.wait()
            kept.append(block(4 * MIB))

    with region("weights"):
        (thread := threading.Thread(target=work)).start()
        turn.wait()
    turn.wait(), thread.join()
    assert by_tag() == {"weights/loader": 2 * MIB, "loader": 4 * MIB} and tallyalloc.pause("weights") == 2 * MIB


def test_a_thread_that_was_running_before_is_outside():
    kept, turn = [], threading.Barrier(2)
    (thread := threading.Thread(target=lambda: (turn.wait(), kept.append(block(8))))).start()
    with tag("inside"):
        turn.wait(), thread.join()
    assert by_tag() == {"": 8}


def test_each_asyncio_task_has_its_own_also_in_a_backward_pass_and_in_an_executor():
    kept = []

    class Keep(torch.autograd.Function):
        @staticmethod
        def forward(_, given, size):
            _.size = size
            return given.view_as(given)

        @staticmethod
        def backward(context, _):
            kept.append(block(context.size))
            return None, None

    leaf, gradient = torch.empty(0, device="cuda", requires_grad=True), torch.empty(0, device="cuda")
    shared = tag("shared")

    async def serve(scope, size):
        with scope:
            await asyncio.sleep(0)
            kept.append(block(size))
            Keep.apply(leaf, size).backward(gradient)
            kept.append(await asyncio.get_running_loop().run_in_executor(None, block, size))
            await asyncio.sleep(size / 50_000)
            kept.append(await asyncio.create_task(asyncio.to_thread(block, size)))

    async def main():
        scopes = {1: region("a"), 10: contextlib.nullcontext(), 100: shared, 1000: shared, 2: tag("b")}
        await asyncio.gather(*(serve(scope, size) for size, scope in scopes.items()))

    asyncio.run(main())
    assert by_tag() == {"a": 4, "": 40, "shared": 4400, "b": 8}


def test_a_scope_may_be_closed_by_another_thread():
    def steps():
        with tag("request"):
            yield block(5)

    running = steps()
    kept = [next(running)]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(running.close).result()
    kept.append(block(7))
    assert by_tag() == {"request": 5, "": 7}


def in_a_with_block():
    with region("kv_cache"):
        sum(range(200))


@region("kv_cache")
def in_a_generator():
    with tag("inner"):
        yield sum(range(200))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("body", [in_a_with_block, lambda: list(in_a_generator())])
def test_ctrl_c_at_any_moment_leaves_no_scope_open(body):
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    body()
    for attempt in range(500):
        try:
            signal.setitimer(signal.ITIMER_REAL, 1e-4 + attempt * 1e-7, 0.05)
            while True:
                body()
        except KeyboardInterrupt:
            signal.setitimer(signal.ITIMER_REAL, 0)
    _later = block(8)
    assert by_tag() == {"": 8}


@pytest.mark.parametrize("at_once", [1, 20])
def test_a_region_for_each_request_takes_the_memory_of_earlier_ones(at_once):
    live = {}
    for request in range(1500):
        with region(f"request {request}"):
            live[request % at_once] = None
            live[request % at_once] = block(3 * MIB), block(100)
    assert tallyalloc.stats("cuda")["peak_reserved"] <= at_once * 6 * MIB
