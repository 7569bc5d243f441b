"""What keeps a holder alive, and growth with no steps."""

import copy
import gc
import importlib
import sys
import types
import weakref

import pytest
import tallyalloc
from rig import block, pages, torch
from support import KIB, MIB

pytestmark = [pages, pytest.mark.setup(lines=True, cpu=True)]


def keeper_of(keep):
    before = tallyalloc.breakdown()
    for _ in range(12):
        keep(block(MIB))
    return tallyalloc.growth(since=before).rows[0].kept_by


class Probe:
    everything = {}

    def __init__(self):
        self.outputs = {"x": []}

    def look(self):
        return keeper_of(self.outputs["x"].append)


class Slotted:
    __slots__ = ("items",)


def test_a_variable_an_attribute_a_slot_a_closure_and_a_global():
    results = []
    assert keeper_of(results.append).startswith("`results` in `test_a_variable")
    results.clear()

    slotted = Slotted()
    slotted.items = {"a": []}
    assert keeper_of(lambda it: slotted.items["a"].append(it)).startswith("`slotted.items['a']` in ")
    slotted.items.clear()

    def make():
        hidden = []
        return lambda it: hidden.append(it)

    assert keeper_of(make()) == "`hidden` in `<lambda>`"

    sys.modules["some_library"] = types.ModuleType("some_library")
    sys.modules["some_library"].cache = {}
    found = keeper_of(lambda it: sys.modules["some_library"].cache.update({id(it): it}))
    assert found == "`cache` in `some_library`"


def test_self_and_a_class_go_by_the_name_of_the_class():
    found = Probe().look()
    assert found == "`Probe.outputs['x']`"
    assert keeper_of(lambda it: Probe.everything.update({id(it): it})) == "`Probe.everything`"


class Saves(torch.autograd.Function):
    @staticmethod
    def forward(context, weight, large):
        context.save_for_backward(large)
        return weight.clone()


def test_a_function_of_the_users_in_a_graph_and_hooks_that_are_not_run():
    weight, losses, unpacked = torch.ones(1, requires_grad=True), [], []
    with torch.autograd.graph.saved_tensors_hooks(lambda it: [it], unpacked.append):
        found = keeper_of(lambda it: losses.append(Saves.apply(weight, it)))
    assert found.startswith("`losses` in ") and found.endswith(", through an autograd graph") and unpacked == []


def test_it_runs_none_of_the_users_code_and_keeps_nothing():
    calls = []

    def trap(*arguments, **_):
        calls.append(arguments[1:])
        raise AssertionError

    names = ("__getattribute__", "__iter__", "__repr__", "__eq__", "__len__", "__getitem__", "items", "values")
    traps = dict.fromkeys(names, trap) | {"__hash__": lambda _: 1, "__class__": property(trap)}
    hostile = type("Hostile", (dict,), traps | {"__dict__": property(trap)})()
    subclass = type("Subclass", (torch.Tensor,), {"__torch_function__": classmethod(trap), "grad_fn": property(trap)})
    key, kept = type("Key", (), traps)(), weakref.WeakValueDictionary()
    dict.__setitem__(hostile, key, [])

    def keep(tensor):
        kept[len(kept)] = tensor = torch.Tensor._make_subclass(subclass, tensor)
        dict.__getitem__(hostile, key).append(tensor)

    assert keeper_of(keep).startswith("`hostile[...]` in ") and calls == [] and gc.isenabled()
    gc.disable()
    dict.clear(hostile)
    assert len(kept) == 0


def test_growth_needs_no_steps_and_forgets_a_holder_that_is_emptied():
    results = []
    for _ in range(30):
        results.append(torch.ones(64 * KIB).mul(2)[:KIB].clone())
    [row] = tallyalloc.growth().rows
    assert row.per_second > 0 and row.bytes == 30 * 4 * KIB and row.kept_by.startswith("`results` in ")
    assert "a second" in str(tallyalloc.growth())
    results.clear()
    assert not tallyalloc.growth()


def test_a_model_that_has_just_been_loaded_is_not_growing():
    _model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(100)))
    assert not tallyalloc.growth()


def test_an_optimizer_that_steps_twice_for_one_backward_pass_marks_one_step():
    weight, kept = torch.nn.Parameter(torch.ones(1)), []
    optimizer = torch.optim.SGD([weight], lr=1)
    for _ in range(12):
        kept.append(block(MIB))
        weight.sum().backward()
        optimizer.step()
        optimizer.step()
    assert [it.growth for it in tallyalloc.growth().rows] == [MIB]


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.ModuleList(torch.nn.Sequential(torch.nn.Tanh()) for _ in range(3))

    def forward(self, batch):
        return [it(batch) for it in self.layer[:3]]


def test_a_block_has_its_modules_path_and_the_table_sums_the_layers():
    model = torch.nn.ModuleDict({"encoder": Encoder()})
    for it in (model, copy.deepcopy(model)):
        outputs = it["encoder"](torch.ones(KIB))
        assert tallyalloc.breakdown().by("path") == {f"encoder.layer.{at}.0": 4 * KIB for at in range(3)}
        assert str(tallyalloc.breakdown()).count("encoder.layer.*.*") == 1 and "12.00 KiB" in str(
            tallyalloc.breakdown()
        )
        del outputs
    encoder = model["encoder"]
    del model, it
    _outputs = encoder(torch.ones(KIB))
    assert set(tallyalloc.breakdown().by("path")) == {"layer.0.0", "layer.1.0", "layer.2.0"}


def test_a_line_is_right_after_a_reload(tmp_path):
    sys.path.insert(0, str(tmp_path))
    for comments in range(20):
        body = "    # a comment\n" * comments + "    return torch.empty(600, device='cuda')\n"
        (tmp_path / "edited.py").write_text("import torch\ndef make():\n" + body)
        module = importlib.reload(sys.modules["edited"]) if comments else importlib.import_module("edited")
        _kept = module.make()
        [line] = tallyalloc.breakdown().by("line")
        assert line.endswith(f"edited.py:{3 + comments}")
