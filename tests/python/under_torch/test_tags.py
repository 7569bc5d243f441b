"""Tags where Python's control flow is not plain: in compiled code, generators and coroutines."""

import asyncio
import inspect
import weakref

import pytest
from rig import block, pages, torch
from tallyalloc import breakdown, tag

pytestmark = [pages, pytest.mark.setup(cpu=True)]


def on_the_gpu():
    return {name: size for (device, name), size in breakdown().by("device", "tag").items() if device == "cuda:0"}


def compiled(function, graphs, **options):
    return torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph.forward, **options)


def test_a_tag_leaves_the_compiled_graph_whole():
    @tag("activation")
    def activate(x):
        return x.relu()

    @tag("parts")
    def parts(x):
        yield from (x, x + 1)

    def forward(x):
        for layer in range(4):
            with tag(f"layer {layer}"):
                x = sum(parts(activate(x * 2)))
        return x

    graphs, x = [], torch.ones(100)
    with tag("model"):
        result = compiled(forward, graphs, fullgraph=True)(x)
    assert len(graphs) == 1 and breakdown().by("tag")["model"] >= result.nbytes
    assert torch.equal(result, forward(x))


@pytest.mark.parametrize("decorated", [False, True])
def test_a_graph_break_inside_a_tag_leaves_the_tags_balanced(decorated):
    def body(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x * 2

    def forward(x):
        if decorated:
            return tag("inner")(body)(x).sin()
        with tag("inner"):
            x = body(x)
        return x.sin()

    function = compiled(forward, [])
    with tag("outer"):
        for _ in range(2):
            assert torch.equal(function(torch.ones(4)), torch.full((4,), 4.0).sin())
        kept = [block(100)]
    kept.append(block(7))
    assert on_the_gpu() == {"outer": 100, "": 7}


def test_a_generator_has_its_tags_only_while_it_runs():
    kept = []

    @tag("loader")
    def load():
        try:
            with tag("epoch"):
                size = yield block(100)
                yield block(size)
        except KeyError:
            yield block(30)
        finally:
            kept.append(block(4))

    assert inspect.isgeneratorfunction(load)
    steps = load()
    kept += [next(steps), block(7), steps.send(200), steps.throw(KeyError)]
    steps.close()
    kept.append(block(7))
    assert on_the_gpu() == {"loader/epoch": 300, "loader": 34, "": 14}


def test_a_tagged_generator_returns_its_value_and_keeps_no_tensor_alive():
    @tag("loader")
    def load():
        yield block(100)
        return "done"

    steps = load()
    tensor = weakref.ref(next(steps))
    assert tensor() is None
    with pytest.raises(StopIteration, match="done"):
        next(steps)


def test_coroutines_that_take_turns_keep_their_own_tags():
    async def serve(size):
        first = block(size)
        await asyncio.sleep(0)
        return first, block(size)

    @tag("stream")
    async def tokens():
        for _ in range(2):
            await asyncio.sleep(0)
            yield block(1000)

    async def listen():
        return [(it, block(1)) async for it in tokens()]

    async def main():
        return await asyncio.gather(tag("a")(serve)(10), tag("b")(serve)(200), serve(3), listen())

    kept = asyncio.run(main())
    assert len(kept) == 4 and on_the_gpu() == {"a": 20, "b": 400, "stream": 2000, "": 8}


def test_errors_pass_through_a_tagged_coroutine_and_an_async_generator():
    @tag("failing")
    async def fail():
        await asyncio.sleep(0)
        raise KeyError("inside")

    @tag("stream")
    async def tokens():
        try:
            yield 1
        except ValueError:
            yield 2
        await fail()

    async def main():
        steps = tokens()
        assert (await anext(steps), await steps.athrow(ValueError())) == (1, 2)
        with pytest.raises(KeyError, match="inside"):
            await anext(steps)

    asyncio.run(main())
    kept = block(7)
    assert on_the_gpu() == {"": kept.nbytes}
