"""What only a real GPU can show: that the numbers are right."""

import copy

import pytest
from receiver import Receiver
from rig import everywhere, needs_kernels, torch

pytestmark = [needs_kernels, everywhere]


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 8)).cuda()


def step(forward, optimizer, batch):
    loss = forward(batch).square().mean()
    loss.backward()
    optimizer.step()
    return loss.detach()


def train(forward, parameters, batches, before_each=lambda: None):
    optimizer, losses = torch.optim.SGD(parameters, lr=0.1), []
    for batch in batches:
        before_each()
        optimizer.zero_grad()
        losses.append(step(forward, optimizer, batch).item())
    return losses


def disturb():
    """Would overwrite or unmap whatever the allocator had wrongly taken for idle."""
    torch.cuda.empty_cache()
    for size in (1 << 10, 1 << 18, 1 << 24):
        torch.full((size,), float("nan"), device="cuda")


def test_a_captured_training_step_matches_an_eager_one():
    model, batches = network(), torch.randn(8, 512, 256, device="cuda")
    eager = copy.deepcopy(model)
    expected = train(eager, eager.parameters(), batches)

    optimizer, given, graph = torch.optim.SGD(model.parameters(), lr=0.1), batches[0].clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = step(model, optimizer, given)
    losses = []
    for batch in batches:
        disturb()
        given.copy_(batch)
        graph.replay()
        losses.append(loss.item())
    assert losses == pytest.approx(expected, rel=1e-3)


def test_reduce_overhead_matches_eager():
    from torch._inductor import cudagraph_trees

    model = network()
    batches = [torch.randn(rows, 256, device="cuda") for rows in [512] * 4 + [64] * 4 + [512, 64]]
    eager = copy.deepcopy(model)
    compiled = torch.compile(model, mode="reduce-overhead", dynamic=False)
    losses = train(compiled, model.parameters(), batches, disturb)
    assert losses == pytest.approx(train(eager, eager.parameters(), batches), rel=1e-3)
    assert any(cudagraph_trees.get_manager(0).roots.values())


def test_cudnn_may_try_its_algorithms():
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    layer = torch.nn.Conv2d(32, 64, 3)
    on_gpu = copy.deepcopy(layer).cuda()
    for side in (32, 57, 128):
        images = torch.randn(8, 32, side, side)
        torch.testing.assert_close(on_gpu(images.cuda()).cpu(), layer(images), rtol=1e-3, atol=1e-3)


def test_another_process_computes_on_a_shared_tensor():
    tensor = torch.arange(1 << 25, device="cuda")
    with Receiver() as there:
        assert there("answer = tensor.mul_(2).sum().item()", tensor=tensor) == len(tensor) * (len(tensor) - 1)
        disturb()
        there("tensor += 1; del tensor")
    assert torch.equal(tensor, torch.arange(1 << 25, device="cuda") * 2 + 1)


def test_streams_that_run_ahead_of_the_host_keep_their_results():
    streams, sums = [torch.cuda.Stream() for _ in range(3)], []
    for number in range(300):
        with torch.cuda.stream(streams[number % 3]):
            values = torch.full(((number * 7919 % 61 + 1) << 18,), number, device="cuda")
            torch.cuda._sleep(200_000)
            sums.append((values != number).sum())
    torch.cuda.synchronize()
    assert not torch.stack(sums).any()
