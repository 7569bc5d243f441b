"""What `explain` says fits the job."""

import json
import pickle

import pytest

from command import MIB, output, refusal


def chrome_trace(**changes):
    details = {"Device Type": 0, "Device Id": -1, "Bytes": 30 * MIB}
    events = [{"name": "[memory]", "ts": at, "args": details | {"Addr": at << 32}} for at in range(1, 30)]
    events[5] = {key: value for key, value in (events[5] | changes).items() if value != "missing"}
    return json.dumps({"traceEvents": events})


def test_a_cpu_trace_gets_no_advice_about_cuda():
    said = output("explain", "-", stdin=chrome_trace())
    assert said.startswith("Host memory: the trace has only the CPU's, of which 870.00 MiB is live")
    assert "CUDA" not in said and "torch" not in said.lower()


@pytest.mark.parametrize("time", ["missing", None, "soon", "", True, [1], "nan"])
def test_an_event_with_no_valid_time_is_an_error(time):
    assert "memory event 6: 'ts' is no time" in refusal("explain", "-", stdin=chrome_trace(ts=time))


def test_a_job_under_tallyalloc_gets_no_advice_about_pytorchs_settings():
    header = "# tallyalloc trace 3\n# recorded under tallyalloc with segments\ntime_us,op,id,size,stream\n"
    rows = [f"0,alloc,1,{90 * MIB},0", "1,free,1,,", f"2,alloc,2,{40 * MIB},0", f"3,alloc,3,{60 * MIB},0"]
    for ending in ([], [f"4,limit,,{170 * MIB},", f"4,fail,,{60 * MIB},0"]):
        said = output("explain", "-", stdin=header + "\n".join([*rows, *ending, ""]))
        assert "tallyalloc-segments" in said and "torch" not in said.lower()


def test_an_empty_snapshot_gets_no_verdict():
    said = output("explain", "-", stdin=pickle.dumps({"segments": [], "device_traces": [[]]}))
    assert said.startswith("Nothing to explain: the snapshot has no memory in it") and said.count("\n") == 1


def snapshot(mib):
    live = {"size": mib * MIB, "requested_size": mib * MIB, "state": "active_allocated"}
    entries = [{"action": it, "addr": 1 << 41, "size": MIB, "stream": 0} for it in ("alloc", "free_completed")]
    segment = {"address": 1 << 40, "total_size": mib * MIB, "blocks": [live]}
    return pickle.dumps({"segments": [segment], "device_traces": [entries]})


def test_next_to_no_history_is_said_at_the_top():
    assert "next to no history, only 2 events" in "".join(output("explain", "-", stdin=snapshot(30)).splitlines()[:5])


def test_of_each_ranks_snapshot_the_fullest_is_explained(tmp_path):
    for rank, mib in enumerate([30, 90, 40]):
        (tmp_path / f"snapshot_rank_{rank}.pickle").write_bytes(snapshot(mib))
    assert "This is rank 1, the fullest of 3. Live memory goes from 31.00 MiB on rank 0" in output("explain", tmp_path)
