"""The PyTorch models and the snapshot reader, against real PyTorch on the stand-in runtime."""

import importlib.util
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from torch_cases import AGREEMENTS, DEVICE_MIB

from command import BUILD, ENVIRONMENT, MIB, compare, output, page_data, rows

RUNTIME = BUILD / "stand_in" / "libcudart.so.13"
pytestmark = [
    pytest.mark.skipif(not RUNTIME.exists(), reason="built without the stand-in CUDA runtime"),
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed"),
]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    environment = {k: v for k, v in ENVIRONMENT.items() if not k.startswith(("PYTORCH_", "CUDA_VISIBLE"))} | {
        "LD_PRELOAD": f"{BUILD / 'fixtures' / 'libtop_down_malloc.so'}:{RUNTIME}",
        "LD_LIBRARY_PATH": str(RUNTIME.parent),
        "STAND_IN_DEVICES": "2",
        "STAND_IN_MEMORY_MIB": str(DEVICE_MIB),
    }
    subprocess.run([sys.executable, Path(__file__).with_name("torch_jobs.py"), folder], env=environment, check=True)
    return folder


@pytest.mark.parametrize(("seed", "settings"), list(enumerate(AGREEMENTS)))
def test_the_model_reserves_what_pytorch_does_after_every_request(jobs, tmp_path, seed, settings):
    real = json.loads((jobs / f"agreement-{seed}.json").read_text())
    arguments = ("--device-memory", f"{DEVICE_MIB}MiB", "--timeline", tmp_path / "t.csv")
    [result] = compare(jobs / f"agreement-{seed}.csv", f"torch-native:{settings}", *arguments)
    assert [int(row["reserved_bytes"]) for row in rows((tmp_path / "t.csv").read_text())] == real["reserved"]
    assert result["out_of_memory"] == real["failed"]
    assert len(real["reserved"]) > 500
    assert (real["retries"] > 0) == ("fraction" in settings)


def stats(jobs, name, key):
    return [device.get(key, 0) for device in json.loads((jobs / f"{name}.json").read_text())]


def device_peaks(trace):
    live, peaks, sizes = {}, {}, {}
    for row in rows(output("convert", trace)):
        device = row.get("device", "cuda:0")
        if row["op"] == "alloc":
            sizes[row["id"]] = int(row["size"])
        change = {"alloc": 1, "free": -1}.get(row["op"], 0) * sizes.get(row["id"], 0)
        live[device] = live.get(device, 0) + change
        peaks[device] = max(peaks.get(device, 0), live[device])
    return [peaks.get(f"cuda:{index}", 0) for index in range(2)]


@pytest.mark.parametrize("name", ["busy", "busy-expandable", "skipped", "mid-run", "delayed", "pool"])
def test_each_devices_peak_is_the_one_in_pytorchs_statistics(jobs, name):
    assert device_peaks(jobs / f"{name}.pickle") == stats(jobs, name, "requested_bytes.all.peak")


@pytest.mark.parametrize("name", ["busy", "busy-expandable", "ring", "ring-expandable", "mid-run"])
def test_the_recording_ends_where_pytorchs_statistics_do(jobs, tmp_path, name):
    compare(jobs / f"{name}.pickle", "tallyalloc", "--timeline", tmp_path / "t.csv")
    recorded = [row for row in rows((tmp_path / "t.csv").read_text()) if row["allocator"] == "recorded"]
    assert int(recorded[-1]["live_bytes"]) == sum(stats(jobs, name, "requested_bytes.all.current"))
    assert int(recorded[-1]["reserved_bytes"]) == sum(stats(jobs, name, "reserved_bytes.all.current"))
    assert all(int(row["live_bytes"]) <= int(row["reserved_bytes"]) for row in recorded)


def test_the_snapshots_have_what_they_are_meant_to_cover(jobs):
    def entries(name):
        return pickle.loads((jobs / f"{name}.pickle").read_bytes())["device_traces"]

    assert [len({entry["stream"] for entry in device}) for device in entries("busy")] == [2, 2]
    assert "segment_free" in {entry["action"] for entry in entries("busy")[0]}
    assert {"segment_map", "segment_unmap"} <= {entry["action"] for entry in entries("ring-expandable")[0]}
    assert len(entries("ring")[0]) == 301
    assert stats(jobs, "busy", "active.all.current") != stats(jobs, "busy", "allocation.all.current")


def test_the_recorded_peak_counts_what_was_reserved_before_the_recording(jobs):
    [result] = compare(jobs / "mid-run.pickle", "torch-native")
    assert result["recorded_peak_reserved_bytes"] == stats(jobs, "mid-run", "reserved_bytes.all.peak")[0]


def test_a_delayed_free_stands_where_it_completed(jobs):
    events = [(row["op"], row["id"]) for row in rows(output("convert", jobs / "delayed.pickle"))]
    assert events == [("alloc", "1"), ("alloc", "2"), ("free", "2"), ("free", "1"), ("alloc", "3"), ("free", "3")]


def test_a_private_pools_memory_is_closed_to_other_requests(jobs, tmp_path):
    [result] = compare(jobs / "pool.pickle", "torch-native", "--html", tmp_path / "p.html")
    assert result["peak_reserved_bytes"] == result["recorded_peak_reserved_bytes"] == 124 * MIB
    for allocator in page_data(tmp_path / "p.html")["traces"][0]["allocators"]:
        assert allocator["uses"] == [60 * MIB, 0, 0, 0, 64 * MIB]


def test_explain_blames_fragmentation_and_names_what_would_have_fitted(jobs):
    text = output("explain", jobs / "fragmented.pickle")
    assert text.startswith("Fragmentation: a request for 2.00 GiB failed with 48.00 MiB live.")
    assert "the job could have 4.00 GiB." in text
    assert "held 3.00 GiB: 48.00 MiB live, 2.95 GiB free in partly used segments." in text
    assert "48.00 MiB in 24 blocks from block (command/torch_jobs.py:" in text
    assert "about cuda:1, the one that ran out of 2 devices" in text
    [advice] = [line for line in text.splitlines() if line.startswith("Would have fitted in 4.00 GiB")]
    assert "expandable_segments:True" in advice and "tallyalloc" in advice and "default settings" not in advice


def test_the_page_of_a_job_that_ran_out_shows_the_moment_of_the_failure(jobs, tmp_path):
    compare(jobs / "fragmented.pickle", "torch-native", "--html", tmp_path / "p.html")
    [trace] = page_data(tmp_path / "p.html")["traces"]
    # The other device has 1 MiB live in a segment of 2 MiB.
    assert [it["uses"] for it in trace["allocators"]] == [[49 * MIB, 0, (24 * 126 + 1) * MIB, 0, 0]] * 2
    assert trace["holders"][0][:2] == [48 * MIB, 24]
    assert ["torch-native (model)", "5.00 GiB", "5.00 GiB", "0", "fails"] in trace["needs"]


def test_explain_blames_real_demand_when_no_allocator_could_have_served_it(jobs):
    text = output("explain", jobs / "too-large.pickle")
    assert text.startswith("Real demand: a request for 3.99 GiB failed with 48.00 MiB live.")
    assert "No allocator would have fitted. The job has to keep at least 42.00 MiB less live" in text


def test_explain_notices_a_limit_below_the_devices_memory(jobs):
    text = output("explain", jobs / "limited.pickle")
    assert text.startswith("Fragmentation:") and "could have at least 3.00 GiB" in text
    assert "The device had 1.00 GiB free, so a limit" in text
