"""Pausing models, optimizers and tensors by naming them, and the warnings when a pause takes too little."""

import pytest
import tallyalloc
from receiver import Receiver
from rig import block, ours, pages, pattern, torch
from support import KIB, MIB

pytestmark = pytest.mark.filterwarnings("error:tallyalloc")


def trained(layers=4):
    """As after a step, with other tensors made in between."""
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 3000) for _ in range(layers))).cuda()
    return model, *with_state(model)


def with_state(model):
    optimizer, others = torch.optim.AdamW(model.parameters()), []
    for it in model.parameters():
        it.grad = torch.rand(it.shape).cuda()
        optimizer.state[it] = {"step": torch.ones(()), "first": torch.rand(it.shape).cuda()}
        others.append(pattern(4 * KIB).cuda())
    return optimizer, others


def contents(model, optimizer):
    return [each.cpu() for it in model.parameters() for each in (it.data, it.grad, optimizer.state[it]["first"])]


@pages
def test_a_model_and_its_optimizer_go_and_other_tensors_stay():
    model, optimizer, others = trained()
    before = contents(model, optimizer)
    assert tallyalloc.pause(model, optimizer) >= sum(it.nbytes for it in before)
    assert tallyalloc.reserved("cuda") == 2 * MIB
    assert all(torch.equal(it.cpu(), pattern(4 * KIB)) for it in others)
    tallyalloc.resume(model, optimizer)
    assert tallyalloc.stats()["paused"] == 0 and all(map(torch.equal, before, contents(model, optimizer)))


@pages
def test_they_may_go_and_come_one_at_a_time_in_any_order():
    model, optimizer, _others = trained()
    before = contents(model, optimizer)
    state = tallyalloc.pause(optimizer)
    assert torch.equal(model[0].weight.cpu(), before[0]), "an optimizer does not stand for its parameters"
    assert tallyalloc.pause(model.parameters()) == 2 * state and tallyalloc.reserved("cuda") == 2 * MIB
    assert tallyalloc.resume(optimizer) == state
    assert torch.equal(optimizer.state[model[0].weight]["first"].cpu(), before[2])
    assert tallyalloc.resume({"models": [model]}, None) == 2 * state
    assert all(map(torch.equal, before, contents(model, optimizer)))


@pages
def test_dropping_a_paused_model_leaves_no_memory_behind():
    model, optimizer, others = trained()
    tallyalloc.pause(model, optimizer)
    del model, optimizer, others
    torch.cuda.empty_cache()
    assert tallyalloc.reserved("cuda") == 0


@pages
def test_regions_and_objects_in_one_call():
    with tallyalloc.region("kv_cache"):
        _cache = block(10 * MIB)
    tensor, awake = pattern(20 * MIB).cuda(), block(4 * MIB)
    assert tallyalloc.pause("kv_cache", tensor) == tallyalloc.resume(tensor, "kv_cache") == 30 * MIB
    assert tallyalloc.pause(name="kv_cache") == 10 * MIB and awake.cpu().numel() > 0


@pages
def test_only_the_tensor_that_another_process_has_open_is_refused():
    shared, own = block(5 * MIB), pattern(21 * MIB).cuda()
    with Receiver() as there:
        there("pass", shared=shared)
        with pytest.raises(ValueError, match="another process has memory of Tensor open"):
            tallyalloc.pause(shared)
        assert tallyalloc.pause(own) == tallyalloc.resume(own) == 21 * MIB


@pages
def test_what_is_no_model_is_refused():
    model = torch.nn.Linear(8, 8).cuda()
    parameters = model.parameters()
    tallyalloc.pause(parameters)
    with pytest.raises(ValueError, match="used up"):
        tallyalloc.resume(parameters)
    with pytest.raises(TypeError, match="of the type type"):
        tallyalloc.pause(torch.nn.Linear)


@ours
def test_a_pause_that_takes_nothing_says_why(allocator):
    on_the_gpu = block(12 * MIB)
    with pytest.warns(RuntimeWarning, match="took nothing of Linear, list: it has no tensor"):
        assert tallyalloc.pause(torch.nn.Linear(8, 8), []) == 0
    if allocator == "segments":
        with pytest.warns(RuntimeWarning, match="12.00 MiB of live memory stays.*mode=segments"):
            assert tallyalloc.pause(on_the_gpu) == 0
        return
    with tallyalloc.region("weights"):
        model = torch.nn.Linear(8, 8)
    model.cuda()
    with pytest.warns(RuntimeWarning, match="nothing of the region 'weights'.*after the region had ended"):
        tallyalloc.pause("weights")
    tallyalloc.pause(on_the_gpu)
    with pytest.warns(RuntimeWarning, match="paused already"):
        tallyalloc.pause(on_the_gpu)


@pages
def test_a_pause_that_takes_far_too_little_says_why():
    with tallyalloc.region("trainer"):
        model = torch.nn.Linear(2048, 2048, bias=False).cuda()
    _optimizer = with_state(model)
    with pytest.warns(RuntimeWarning, match=r"32.00 MiB of gradients and optimizer state.*pause\(model, optimizer\)"):
        tallyalloc.pause("trainer")

    with tallyalloc.region("engine"):
        kept = [block(MIB)]
        with tallyalloc.region("kv_cache"):
            kept.append(block(32 * MIB))
    with pytest.warns(RuntimeWarning, match="32.00 MiB with the tag 'engine' stays"):
        tallyalloc.pause("engine")

    mixed = [block(256 * KIB) for _ in range(128)]
    with pytest.warns(RuntimeWarning, match="Of 16.00 MiB that was paused, only .* shares pages"):
        tallyalloc.pause(mixed[::2])
