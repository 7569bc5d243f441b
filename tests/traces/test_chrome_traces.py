"""The Chrome traces of torch.profiler."""

import gzip
import json
import subprocess
import sys

import pytest

from command import MIB, output, refusal, rows


def memory(time, address, mib, device=0, **more):
    where = {"Device Type": 0, "Device Id": -1} if device is None else {"Device Type": 1, "Device Id": device}
    return {"ph": "i", "name": "[memory]", "ts": time, "args": {**where, "Addr": address, "Bytes": mib * MIB, **more}}


def trace(*events):
    return json.dumps({"deviceProperties": [{"name": "[memory]"}], "traceEvents": events})


def replayed(text):
    return json.loads(output("replay", "--json", "-", stdin=text))


SMALL = trace(memory(1, 100, 4), memory(2, 200, 6), memory(3, 100, -4), memory(4, 100, 2))


def test_a_real_one_has_the_peak_that_its_own_totals_give(tmp_path):
    job = """if True:
        import sys, torch
        with torch.profiler.profile(profile_memory=True) as profile:
            torch.nn.Linear(256, 256)(torch.ones(500, 256)).relu().sum().backward()
        profile.export_chrome_trace(sys.argv[1])
    """
    subprocess.run([sys.executable, "-c", job, tmp_path / "job.json"], check=True)
    events = json.loads((tmp_path / "job.json").read_text())["traceEvents"]
    peak = max(it["args"]["Total Allocated"] for it in events if it.get("name") == "[memory]")
    assert replayed((tmp_path / "job.json").read_bytes())["peak_live_bytes"] == peak > MIB
    assert "is live at the peak" in output("explain", tmp_path / "job.json")


@pytest.mark.parametrize(
    "saved",
    [
        gzip.compress(SMALL.encode(), mtime=0),
        "\ufeff" + SMALL,
        "\r\n" + json.dumps(json.loads(SMALL), indent="\t", sort_keys=True).replace("\n", "\r\n"),
        json.dumps(json.loads(SMALL)["traceEvents"][::-1]),
        SMALL.replace("4194304", "4194304.0").replace('"ts": 2', '"ts": "2"'),
    ],
    ids=["gzipped", "BOM", "indented", "a bare list out of order", "other numbers"],
)
def test_it_reads_alike_however_it_was_saved(saved):
    assert replayed(saved) == replayed(SMALL) and replayed(SMALL)["peak_live_bytes"] == 10 * MIB


def test_the_cpus_events_count_only_where_there_are_no_others():
    on_cpu = memory(1, 100, 50, device=None)
    assert replayed(trace(on_cpu))["peak_live_bytes"] == 50 * MIB
    assert replayed(trace(on_cpu, memory(2, 100, 4), memory(3, 100, 8, device=1)))["peak_live_bytes"] == 12 * MIB


def test_what_was_live_before_the_recording_is_counted():
    result = replayed(trace(memory(1, 100, 4, **{"Total Allocated": 34 * MIB}), memory(2, 200, -10)))
    assert (result["peak_live_bytes"], result["final_live_bytes"]) == (34 * MIB, 24 * MIB)


def test_steps_and_failures_are_kept():
    step = {"name": "ProfilerStep#1", "ts": 0, "dur": 5}
    failure = memory(9, 0, 70) | {"name": "[OutOfMemory]"}
    text = trace(step, step | {"cat": "gpu_user_annotation"}, memory(1, 100, 4), memory(7, 100, -4), failure)
    assert [it["op"] for it in rows(output("convert", "-", stdin=text))] == ["alloc", "step", "free", "fail"]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (trace({"name": "aten::add", "ts": 1}), "no memory events; record one with torch.profiler.profile(profile_m"),
        (SMALL.replace("Addr", "Other"), "have no addresses; record one with"),
        (SMALL[:-20], "the JSON is cut off"),
        (SMALL.replace('"ph":', '"ph";'), "the JSON is damaged at byte"),
        (SMALL.replace("6291456", "1.5"), "memory event 2: 'Bytes' is not a whole number"),
        (SMALL.replace('"ts": 1', '"ts": 1e300'), "'ts' is no time"),
        ('{"segments": []}', "has no traceEvents"),
        ('{"a":' * 200, "nested more than 100 deep"),
    ],
)
def test_a_bad_one_is_refused_with_the_cause(text, complaint):
    assert complaint in refusal("replay", "-", stdin=text)
