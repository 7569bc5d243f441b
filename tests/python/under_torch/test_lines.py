"""Holders by line of the user's code, and finding leaks."""

import gc
import random
import sys
import threading

import pytest
import tallyalloc
from rig import allow, block, pages, torch
from support import KIB, MIB, TALLYALLOC, run

watched = pytest.mark.setup(lines=True, cpu=True)


def here(offset=0):
    return f"test_lines.py:{sys._getframe(1).f_lineno + offset}"


def short(line):
    return line.rpartition("/")[2]


def held():
    return {short(line): size for line, size in tallyalloc.breakdown().by("line").items()}


def gpu_block(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda"), here()


@pages
@watched
def test_a_block_has_the_innermost_line_that_is_not_a_librarys():
    layer, made = torch.nn.Linear(256, 256, bias=False), here()
    _kept, inner = gpu_block(3 * MIB)
    assert (held()[made], held()[inner]) == (layer.weight.nbytes, 3 * MIB)


@pages
@pytest.mark.setup(lines=False, cpu=True)
def test_lines_are_off_unless_asked_for_and_can_be_switched_at_any_time():
    _first = gpu_block(MIB)
    with tallyalloc.flags(lines=True):
        _second, line = gpu_block(2 * MIB)
    _third = gpu_block(4 * MIB)
    assert held() == {"": 5 * MIB, line: 2 * MIB}


@pages
@watched
def test_what_a_module_makes_has_its_name_and_what_backward_makes_has_the_line_of_the_call():
    layer, batch = torch.nn.Linear(256, 512, bias=False), torch.ones(64, 256)
    output, forward = layer(batch), here()
    _, backward = output.sum().backward(), here()
    rows = {(short(line), name): size for (line, name), size in tallyalloc.breakdown().by("line", "module").items()}
    assert rows[forward, "Linear"] == output.nbytes
    assert held()[backward] == layer.weight.nbytes


@pages
@watched
def test_each_thread_has_its_own_lines():
    kept = []

    def work():
        kept.extend(torch.empty(KIB, dtype=torch.uint8) for _ in range(3000))

    theirs, threads = here(-2), [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    _mine, mine = [torch.empty(2 * KIB, dtype=torch.uint8) for _ in range(3000)], here()
    for thread in threads:
        thread.join()
    assert (held()[theirs], held()[mine]) == (9000 * KIB, 6000 * KIB)


@pages
@watched
def test_code_that_comes_and_goes_does_not_lend_its_lines_to_later_code():
    kept = [eval(compile("torch.empty(512, dtype=torch.uint8)", f"cell{number}.py", "eval")) for number in range(200)]
    assert [held()[f"cell{number}.py:1"] for number in range(len(kept))] == [512] * 200


@pages
@watched
def test_the_message_and_the_profiler_name_the_line(tmp_path):
    with tallyalloc.profile() as profile:
        _kept, line = gpu_block(30 * MIB)
        gpu_block(4 * MIB)
    profile.export_stacks(tmp_path / "stacks", "live_bytes")
    [stack] = (tmp_path / "stacks").read_text().splitlines()
    assert stack.endswith(f"{line.replace(':', '(')}): gpu_block {30 * MIB}")
    allow(64 * MIB)
    with pytest.raises(torch.OutOfMemoryError, match=rf"largest holders: \S*{line}.{{0,30}} 30.00 MiB in 1 block"):
        block(100 * MIB)


def train(steps, each_step, rows=lambda: 32):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        each_step(model, torch.randn(rows(), 64))
        model(torch.randn(rows(), 64)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return tallyalloc.growth()


@pages
@watched
def test_a_list_of_losses_with_their_graphs_is_found():
    losses = []
    found, line = train(12, lambda model, batch: losses.append(model(batch).sum())), here()
    assert (line, "Tanh", 32 * 64 * 4) in [(short(it.line), it.module, it.growth) for it in found.rows]
    assert line in str(found) and not any(it.in_cycles for it in found.rows)


@pages
@watched
def test_a_reference_cycle_is_found_and_called_one():
    def make_cycle(*_):
        node = {"data": torch.empty(MIB, dtype=torch.uint8)}
        node["self"] = node

    line = here(-3)
    gc.disable()
    [row] = train(12, make_cycle).rows
    assert (short(row.line), row.growth, row.in_cycles) == (line, MIB, 12 * MIB)


@pages
@watched
def test_a_steady_job_with_batches_of_any_size_raises_no_alarm():
    latest, draw = {}, random.Random(0)
    found = train(80, lambda model, batch: latest.update(output=model(batch)), lambda: draw.randint(1, 500))
    assert not found and str(found) == "Nothing has been growing, after 80 steps."


@pages
@watched
def test_steps_marked_by_hand_replace_the_optimizers():
    assert "0 steps are too few" in str(tallyalloc.growth())
    assert "after 9 steps" in str(train(9, lambda *_: tallyalloc.step()))


@pages
@watched
def test_two_optimizers_mark_one_step():
    optimizers = [torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=1) for _ in range(2)]
    for optimizer in optimizers * 7:
        optimizer.step()
    assert "after 7 steps" in str(tallyalloc.growth())


@pages
@watched
def test_two_moments_are_compared():
    _old = block(MIB)
    before = tallyalloc.breakdown()
    assert not tallyalloc.growth(since=before)
    _new, line = gpu_block(5 * MIB)
    assert [(it.device, short(it.line), it.growth) for it in tallyalloc.growth(before).rows] == [
        ("cuda:0", line, 5 * MIB)
    ]
    with pytest.raises(TypeError, match="since is a result of breakdown"):
        tallyalloc.growth(3)


@pages
@watched
def test_explain_on_a_snapshot_names_the_users_frame_and_this_allocator(tmp_path):
    torch.cuda.memory._record_memory_history()
    _kept, line = gpu_block(300 * MIB)
    torch.cuda.memory._dump_snapshot(tmp_path / "job.pickle")
    said = run([*TALLYALLOC, "explain", tmp_path / "job.pickle"], LD_PRELOAD=None).stdout
    assert line in said and "tallyalloc held" in said and "PyTorch held" not in said
