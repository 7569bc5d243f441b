"""tallyalloc.profile()."""

import inspect
import json
import threading
from collections import Counter

import pytest
import tallyalloc
from rig import block, pages, torch
from support import GIB, KIB, MIB, TALLYALLOC, run
from tallyalloc import profile, tag

pytestmark = [pages, pytest.mark.setup(cpu=True)]
AWKWARD = ['a "quoted", name', "semi;colon 12", "two\nlines\u2028\x1b[2J", "<b>層</b> עברית", "back\\slash", "\udcff"]


def replayed(path):
    return json.loads(run([*TALLYALLOC, "replay", "--json", path]).stdout)


def test_the_ledger_equals_the_sum_of_a_training_runs_events(tmp_path):
    tallyalloc.set_flags(release_threshold="48MiB")
    with profile() as recorded:
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 16, 3), torch.nn.ReLU(), torch.nn.Conv2d(16, 4, 3))
        optimizer = torch.optim.AdamW(model.parameters())
        for side in (64, 150, 96, 200, 33):
            model(torch.randn(8, 3, side, side)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    sums, counts, peaks = Counter(), Counter(), Counter()
    for event in recorded.events():
        sums[event.kind] += event.size
        sums[f"{event.kind} requested"] += event.requested
        counts[event.kind] += 1
        levels = {
            "allocated": sums["allocate"] - sums["free"],
            "requested": sums["allocate requested"] - sums["free requested"],
            "reserved": sums["grow"] - sums["return"],
        }
        assert (event.allocated, event.reserved) == (levels["allocated"], levels["reserved"])
        peaks |= Counter({f"peak_{name}": level for name, level in levels.items()})
    expected = (
        levels
        | peaks
        | {"allocated_ever": sums["allocate"], "freed_ever": sums["free"], "returned_ever": sums["return"]}
    )
    expected |= {"allocations": counts["allocate"], "frees": counts["free"], "releases": counts["release"]}
    assert {name: tallyalloc.stats()[name] for name in expected} == expected
    assert min(expected.values()) > 0 and counts["move"] > 0

    recorded.export_trace(tmp_path / "run.csv.gz")
    again = replayed(tmp_path / "run.csv.gz")
    assert (again["peak_live_bytes"], again["final_live_bytes"]) == (peaks["peak_requested"], levels["requested"])


def test_each_kind_of_event_is_recorded_with_its_tag_and_only_while_on():
    tensors, side = [block(8 * MIB) for _ in range(3)], torch.cuda.Stream()
    with profile(with_stack=True) as recorded, tag("job"):
        del tensors[::2]
        with tag("inner"):
            line, large = inspect.currentframe().f_lineno, block(16 * MIB - 9)
        large.record_stream(side)
        del large
        tallyalloc.release("cuda")
        with pytest.raises(torch.OutOfMemoryError):
            block(1024 * GIB)
    block(1)
    events = recorded.events()
    assert [(it.kind, it.size // MIB, it.tag) for it in events] == [
        ("free", 8, ""),
        ("free", 8, ""),
        ("move", 8, "job/inner"),
        ("allocate", 16, "job/inner"),
        ("record_stream", 16, "job/inner"),
        ("free", 16, "job/inner"),
        ("release", 0, "job"),
        ("return", 16, "job"),
        ("out_of_memory", 1024 * KIB, "job"),
    ]
    assert (events[3].requested, events[3].thread, events[4].stream) == (
        16 * MIB - 9,
        threading.get_native_id(),
        side.cuda_stream,
    )
    assert events[3].stack[1] == (__file__, line, inspect.currentframe().f_code.co_name)
    assert events[-1].stack[0].function == "block" and events[0].stack == ()
    assert recorded.events(events[3].time_us, events[5].time_us) == events[3:5]
    assert recorded.events(end_us=events[1].time_us) == events[:1]


def test_averages_give_self_and_total_by_tag_and_by_stack():
    def small():
        return block(KIB)

    with profile(with_stack=True) as recorded:
        kept = [block(512)]
        with tag("step"):
            kept.append(small())
            with tag("forward"):
                for _ in range(3):
                    block(4 * KIB)
                small()
    figures = {
        it.tag: (it.self_bytes, it.total_bytes, it.self_count, it.total_count, it.peak_bytes, it.live_bytes)
        for it in recorded.key_averages()
    }
    assert figures == {
        "": (512, 512, 1, 1, 512, 512),
        "step": (KIB, 14 * KIB, 1, 5, 5 * KIB, KIB),
        "step/forward": (13 * KIB, 13 * KIB, 4, 4, 4 * KIB, 0),
    }
    assert recorded.key_averages().table(sort_by="self_bytes", row_limit=2).splitlines() == [
        "tag           device  self bytes  total bytes  self count  total count  peak bytes  live bytes",
        "step/forward  cuda:0   13.00 KiB    13.00 KiB           4            4    4.00 KiB      0.00 B",
        "step          cuda:0    1.00 KiB    14.00 KiB           1            5    5.00 KiB    1.00 KiB",
        "1 more row is not shown.",
    ]
    by_stack = recorded.key_averages(group_by_stack_n=2)
    assert {(it.tag, it.total_count) for it in by_stack if it.stack[1].function == "small"} == {
        ("step", 2),
        ("step/forward", 1),
    }
    assert "): small" in by_stack.table(row_limit=-1)
    with pytest.raises(ValueError, match="sort_by is one of self_bytes, total_bytes"):
        by_stack.table(sort_by="cpu_time")


def test_awkward_names_stay_text_in_every_format(tmp_path):
    with profile(with_stack=True) as recorded:
        for name in AWKWARD:
            with tag(name):
                eval(compile("block(1024)", name, "eval"))
    names = [name.replace("\udcff", "\\udcff") for name in AWKWARD]

    recorded.export_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [it["args"]["tag"] for it in events if it["name"] == "allocate"] == names
    assert [it["args"] for it in events if it["ph"] == "C"][-2:] == [
        {"allocated": size, "reserved": 2 * MIB} for size in (KIB, 0)
    ]

    recorded.export_stacks(tmp_path / "stacks.txt")
    lines = [line.rpartition(" ") for line in (tmp_path / "stacks.txt").read_text().splitlines()]
    assert [size for *_, size in lines] == ["1024"] * len(names)
    assert len({stack.count(";") for stack, *_ in lines}) == 1
    assert [stack.split(";")[1] for stack, *_ in lines][1::2] == ["semi\\u003bcolon 12", names[3], "\\udcff"]
    assert lines[0][0].startswith("cuda:0;") and lines[0][0].endswith("): block")

    table = recorded.key_averages(group_by_stack_n=2).table()
    assert len(table.splitlines()) == 1 + 2 * len(names) and "\x1b" not in table
    assert "&lt;b&gt;層&lt;/b&gt;" in table._repr_html_() and "<b>" not in table._repr_html_()

    recorded.export_trace(tmp_path / "trace.csv")
    assert replayed(tmp_path / "trace.csv")["frees"] == len(names)


def test_a_full_history_keeps_the_latest_says_so_and_still_replays(tmp_path):
    weights, pool = block(10 * MIB), torch.cuda.MemPool()
    with profile(max_events=4) as recorded:
        early = [block(MIB) for _ in range(3)]
        with torch.cuda.use_mem_pool(pool):
            pooled = block(2 * MIB)
        pooled.record_stream(torch.cuda.Stream())
        del early[0], pooled
        block(KIB, "cpu")
    assert recorded.dropped_events > 5
    complaint = f"The first {recorded.dropped_events} of {recorded.dropped_events + 4} events were dropped"
    assert complaint in recorded.key_averages().table()
    with pytest.warns(UserWarning, match=complaint):
        assert [it.kind for it in recorded.events()] == ["free", "grow", "allocate", "free"]
    with pytest.warns(UserWarning, match=complaint):
        recorded.export_trace(tmp_path / "trace.csv")
    again = replayed(tmp_path / "trace.csv")
    assert (again["peak_live_bytes"], again["final_live_bytes"]) == (weights.nbytes + 4 * MIB, weights.nbytes + 2 * MIB)


def test_profiles_may_overlap_while_other_threads_allocate(tmp_path):
    done = threading.Event()

    def work():
        while not done.is_set():
            block(KIB, "cpu").clone()

    worker = threading.Thread(target=work)
    worker.start()
    first, second = profile(with_stack=True), profile(with_stack=True)
    first.start()
    second.start()
    while len(first.events()) < 50:
        block(1)
    first.stop()
    block(12345)
    second.stop()
    done.set()
    worker.join()
    assert [
        it.stack[0].function for it in (*first.events(), *second.events()) if it.requested == 12345 and it.stack
    ] == ["block"]
    second.export_trace(tmp_path / "trace.csv")
    assert replayed(tmp_path / "trace.csv")["final_live_bytes"] <= 2 * KIB


def test_misuse_is_named():
    unused = profile()
    for call, error, complaint in (
        (unused.events, RuntimeError, "has not been started"),
        (unused.stop, RuntimeError, "is not running"),
        (lambda: profile(max_events=0), ValueError, "at least 1"),
        (lambda: unused.key_averages(group_by_stack_n=1), ValueError, "with_stack=True"),
        (lambda: unused.export_stacks("unwritten", "time"), ValueError, "'bytes' or 'count'"),
        (lambda: unused.export_trace("unwritten"), RuntimeError, "has ended"),
    ):
        with pytest.raises(error, match=complaint):
            call()
    with unused, pytest.raises(RuntimeError, match="started already"):
        unused.start()
