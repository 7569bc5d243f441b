"""`compare` and `explain`."""

import json
import os
import re
import shutil

import pytest

from command import BUILD, HEADER, MIB, TRACES, compare, output, page_data, refusal, requests, rows, run

FIXTURES = BUILD / "fixtures"
STAND_IN = BUILD / "stand_in"
TEN = sorted(TRACES.glob("*.csv.gz"))
BASELINES = {(row["trace"], row["allocator"]): row for row in rows((TRACES / "baselines.csv").read_text())}

# CI installs the headers, so there their absence is a failure.
needs_cub = pytest.mark.skipif(
    "cub is missing" in run("compare", "-", stdin=HEADER).stdout and not os.environ.get("CI"),
    reason="built without CUB's headers",
)
needs_cuda = pytest.mark.skipif(not (STAND_IN / "libcuda.so.1").exists(), reason="built without CUDA")

# The first block's segment is of no use to the second, unless it is given back.
GROWING = requests(100, "-1", 120)


def peaks(allocators, trace, *arguments, **options):
    results = compare("-", allocators, *arguments, stdin=trace, **options)
    return [None if result["out_of_memory"] else result["peak_reserved_bytes"] / MIB for result in results]


def against_baselines(allocators):
    results = compare(TEN[0], allocators, *TEN[1:])
    assert len(results) == 10 * len(allocators.split(","))
    for result in results:
        baseline = BASELINES[result["trace"], result["allocator"]]
        assert result["peak_live_bytes"] == int(baseline["peak_live_bytes"])
        yield result["peak_reserved_bytes"], int(baseline["peak_reserved_bytes"])


def test_the_models_reserve_what_pytorch_did_on_a_gpu_to_the_byte():
    for ours, measured in against_baselines("torch-native,torch-expandable"):
        assert ours == measured


@needs_cub
def test_cub_reserves_what_it_did_on_a_gpu_within_2_percent():
    for ours, measured in against_baselines("cub"):
        assert ours == pytest.approx(measured, rel=0.02)


def test_tallyalloc_gives_what_it_gives_under_replay():
    for name, settings in [("tallyalloc", "mode=pages"), ("tallyalloc-segments:trim=on", "mode=segments,trim=on")]:
        alone = json.loads(output("replay", "--json", TEN[1], "--conf", settings))
        [compared] = compare(TEN[1], name)
        assert compared == alone | {"allocator": name, "model": False, "recorded_peak_reserved_bytes": None}


def test_the_default_field_names_the_peers_that_are_missing():
    text = output("compare", "-", stdin=GROWING)
    for name in ("tallyalloc ", "tallyalloc-segments ", "torch-native (model) ", "torch-expandable (model) ", "cub "):
        assert "\n" + name in text
    assert "cuda-malloc-async is missing" in text and "simulated" in text


def test_a_name_carries_settings_up_to_the_next_name():
    names = ["tallyalloc:mode=segments,trim:on", "tallyalloc-segments", "torch-native:expandable_segments:True"]
    assert [result["allocator"] for result in compare("-", ",".join(names), stdin=GROWING)] == names
    assert peaks(",".join(names), GROWING) == [120, 220, 120]


@needs_cub
def test_cub_takes_its_own_settings():
    assert peaks("cub,cub:bin_growth=8,cub:max_bin=20", requests(20, "-1", 40)) == [96, 128, 40]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--allocators", "torch"], "unknown allocator 'torch'; there are tallyalloc,"),
        (["--allocators", "tallyalloc:trim=on,jemalloc"], "unknown allocator 'jemalloc'"),
        (["--allocators", "tallyalloc:moovs=off"], "did you mean 'moves'"),
        (["--allocators", "tallyalloc:trace=t.csv"], "trace= cannot be set"),
        (["--allocators", "torch-native:max_split=64"], "unknown setting 'max_split'; it takes expandable_segments,"),
        (["--allocators", "torch-native:max_split_size_mb=5"], "bad value '5' for max_split_size_mb"),
        (["--allocators", "torch-native:roundup_power2_divisions=[4:3]"], "a power of two"),
        (["--allocators", "tallyalloc,tallyalloc"], "named twice"),
        (["--allocators", ","], "names no allocator"),
        (["--allocators", "cuda-malloc-async"], "cuda-malloc-async is missing"),
        (["--allocators", "plugin"], "plugin needs a library"),
        (["--allocators", "plugin:/no/such.so"], "plugin '/no/such.so'"),
        (["--backend", "cpu"], "sim or cuda"),
        (["--backend", "cuda", "--least-cap"], "--least-cap is for sim"),
        (["--json", "--csv"], "excludes"),
        (["--html", "/no/such/folder/p.html"], "cannot write '/no/such/folder/p.html'"),
        (["--html", "out", "--timeline", "./out"], "the same file"),
        (["-"], "only once"),
    ],
)
def test_bad_usage_is_status_2_with_the_cause(tmp_path, arguments, cause):
    assert cause in refusal("compare", "-", *arguments, stdin=GROWING, cwd=tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_least_cap_comes_with_its_flushes():
    results = compare("-", "tallyalloc,tallyalloc-segments,torch-native", "--least-cap", stdin=GROWING)
    assert [(it["least_cap"], it["least_cap_bytes"], it["least_cap_flushes"]) for it in results] == [
        (1, 120 * MIB, 0),
        (1, 120 * MIB, 1),
        (1, 120 * MIB, 1),
    ]


@pytest.mark.parametrize(
    "name", ["tallyalloc", "torch-native", "torch-expandable", pytest.param("cub", marks=needs_cub)]
)
def test_the_trace_fits_in_its_least_cap_and_not_in_a_thousandth_less(name):
    trace = TRACES / "quantize_layerwise.csv.gz"
    [result] = compare(trace, name, "--least-cap")
    cap = result["least_cap_bytes"]
    assert result["least_cap"] == cap / result["peak_live_bytes"]
    trials = compare(trace, f"{name}:limit={cap},{name}:limit={int(cap * 0.999)}")
    assert [trial["out_of_memory"] for trial in trials] == [False, True]


def test_the_least_cap_may_lie_below_limits_that_fail():
    # Under 300 MiB the first segment has to go before the small block can pin it.
    trace = requests(200, "-1", (100, 1), 12, "-2", 190)
    assert peaks("torch-native:limit=298MiB,torch-native:limit=300MiB", trace) == [202, None]
    assert compare("-", "torch-native", "--least-cap", stdin=trace)[0]["least_cap_bytes"] == 202 * MIB


def test_the_models_least_caps_are_on_the_rung_measured_on_a_gpu():
    ladder = [1, 1.005, 1.01, 1.02, 1.03, 1.05, 1.075, 1.1, 1.15, 1.2, 1.3]
    names = [TRACES / f"{name}.csv.gz" for name in ("gnn_sampled", "quantize_layerwise", "streams_serving")]
    for result in compare(names[0], "torch-native,torch-expandable", "--least-cap", *names[1:]):
        rung = ladder.index(float(BASELINES[result["trace"], result["allocator"]]["least_cap"]))
        assert ladder[rung - 1] < result["least_cap"] <= ladder[rung]


def test_running_out_of_memory_is_a_result_and_the_default_device_grows():
    pinned = requests(200, "-1", 12, 190)
    assert peaks("tallyalloc,torch-native", pinned, "--device-memory", "256MiB") == [202, None]
    assert re.search(
        r"torch-native \(model\) +out of memory", output("compare", "-", "--device-memory=256M", stdin=pinned)
    )
    assert peaks("torch-native", requests(100 * 1024)) == [100 * 1024]
    assert "(160.00 GiB)" in output("compare", "-", "--allocators", "torch-native", stdin=requests(100 * 1024))


def test_the_table_says_where_tallyalloc_loses():
    text = output("compare", "-", "--allocators", "tallyalloc-segments,torch-expandable", "--least-cap", stdin=GROWING)
    assert re.search(r"tallyalloc-segments +220.00 MiB +54.55% +1.000\* +1 +2 +0.1\*\n", text)
    assert "On peak reserved, tallyalloc-segments loses (83.33% above torch-expandable)." in text
    assert "On minimum limit, tallyalloc-segments ties." in text
    assert "On driver time, tallyalloc-segments wins." in text


def test_several_traces_get_a_table_of_means(tmp_path):
    (tmp_path / "full.csv").write_text(requests(100))
    text = output("compare", "-", tmp_path / "full.csv", "--allocators", "torch-native", stdin=GROWING)
    assert re.search(r"mean of 2 traces .*\ntorch-native \(model\) +77.27% +54.55% ", text)


@pytest.mark.parametrize(
    ("name", "field"), [("=1+1", "'=1+1"), ("@a", "'@a"), ("007", "'007"), ('a,"b"\n', 'a,"b"\\x0a'), ("1.3b", "1.3b")]
)
def test_csv_has_the_figures_of_the_json_and_names_stay_text(tmp_path, name, field):
    trace = tmp_path / f"{name}.csv"
    trace.write_text(GROWING)
    arguments = ("--allocators", "torch-native", "--least-cap", "--timeline", tmp_path / "t")
    [row] = rows(output("compare", trace, "--csv", *arguments))
    [result] = json.loads(output("compare", trace, "--json", *arguments))
    assert list(row) == list(result)
    assert (row["trace"], row["peak_reserved_bytes"], row["driver_calls"]) == (field, str(220 * MIB), "2")
    assert [list(it.values()) for it in rows((tmp_path / "t").read_text())] == [
        [field, "torch-native", str(event + 1), "0", str(live * MIB), str(reserved * MIB)]
        for event, (live, reserved) in enumerate([(100, 100), (0, 100), (120, 220)])
    ]


def uses(tmp_path, allocators, trace, *arguments):
    compare("-", allocators, "--html", tmp_path / "p.html", *arguments, stdin=trace)
    return [[size / MIB for size in it["uses"]] for it in page_data(tmp_path / "p.html")["traces"][0]["allocators"]]


def test_waste_is_split_into_rounding_partly_used_idle_and_stuck(tmp_path):
    trace = requests(5, 29.5, (40, 1), 50, "-3", "-4", 60)
    assert uses(tmp_path, "torch-native", trace) == [[94.5, 0.5, 15, 50, 40]]
    assert uses(tmp_path, "torch-expandable", requests(10, 65, 5, "-2", 70, (1, 1), "-5", 1)) == [
        [86, 0, 10 + 15 + 10 + 1, 40, 2]
    ]


def test_tallyalloc_has_memory_stuck_only_while_another_streams_work_may_last(tmp_path):
    busy = requests((8, 1), "-1", 2)
    assert uses(tmp_path, "tallyalloc", busy) == [[2, 0, 0, 0, 8]]
    finished = requests((8, 1), (4, 1), "-1", "-2") + "1,step,,,\n2,alloc,3,13631488,0\n"
    assert uses(tmp_path, "tallyalloc", finished) == [[13, 0, 1, 0, 0]]


def test_the_waste_of_every_allocator_adds_up_to_its_peak(tmp_path):
    traces = [TRACES / "streams_serving.csv.gz", TRACES / "gnn_sampled.csv.gz"]
    assert run("compare", *traces, "--html", tmp_path / "p.html").returncode == 0
    for trace in page_data(tmp_path / "p.html")["traces"]:
        assert max(trace["live"]) == sum(size for _, size in trace["sizes"]) == trace["peakLive"]
        for it in trace["allocators"]:
            assert sum(it["uses"]) == sum(span[1] for span in it["spans"]) == it["peak"] == it["reserved"][-1][1]
            assert all(span[3] != 0 for span in it["spans"])


def test_a_plugin_runs_on_the_simulated_device_and_its_output_stays_out_of_ours(tmp_path):
    shutil.copy(FIXTURES / "libruntime_plugin.so", tmp_path / "mine.so")
    done = run("compare", "-", "--allocators=plugin:mine.so", "--least-cap", "--json", stdin=GROWING, cwd=tmp_path)
    [result] = json.loads(done.stdout)
    assert (result["peak_reserved_bytes"], result["least_cap"], result["driver_calls"]["free"]) == (120 * MIB, 1, 1)
    assert f"my_free {100 * MIB} on 0" in done.stderr


def odd(function):
    return f"plugin:{FIXTURES / 'libodd_plugins.so'}:alloc={function},free=no_free"


def test_a_plugin_without_cuda_is_charged_by_its_addresses_and_starts_afresh_for_each_trace(tmp_path):
    (tmp_path / "t.csv").write_text(requests(1, "-1", 2.5))
    results = compare(tmp_path / "t.csv", odd("bump_malloc"), tmp_path / "t.csv", "--least-cap")
    assert [(it["peak_reserved_bytes"], it["least_cap"]) for it in results] == [(4 * MIB, None)] * 2
    assert uses(tmp_path, odd("bump_malloc"), requests(4, "-1", 3)) == [[3, 0, 1, 4, 0]]


@pytest.mark.parametrize(
    ("name", "status", "cause"),
    [
        (odd("stuck_malloc"), 2, "memory that a live block already has"),
        (odd("null_malloc"), 2, "its first request failed"),
        (odd("missing"), 2, "it has no function 'missing'"),
        (odd("").split(":alloc")[0], 2, "cannot tell which is its alloc function"),
        (odd("dying_malloc"), 3, "it crashed: Killed"),
    ],
)
def test_a_broken_plugin_is_named_with_the_cause(name, status, cause):
    message = refusal("compare", "-", "--allocators", name, stdin=requests(1, 1), status=status)
    assert "plugin" in message and cause in message


@needs_cuda
def test_with_a_gpu_plugins_and_malloc_async_run_on_it_and_the_rest_stay_simulated():
    gpu = {"LD_LIBRARY_PATH": FIXTURES / "pool_driver", "STAND_IN_MEMORY_MIB": 256}
    results = json.loads(run("compare", "-", "--json", stdin=GROWING, **gpu).stdout)
    assert [(it["allocator"], it["peak_reserved_bytes"]) for it in results if it["backend"] == "cuda"] == [
        ("cuda-malloc-async", 128 * MIB)
    ]
    kept = compare("-", "cuda-malloc-async,cuda-malloc-async:release_threshold=0", stdin=requests(99, "-1", 1), **gpu)
    assert [it["final_reserved_bytes"] for it in kept] == [128 * MIB, 32 * MIB]
    assert peaks("cuda-malloc-async", requests(300), **gpu) == [None]
    assert "the back end is sim" in output("compare", "-", "--backend", "sim", stdin=GROWING, **gpu)
    assert peaks(f"plugin:{BUILD / 'lib' / 'libtallyalloc.so'}:alloc=tally_malloc,free=tally_free", GROWING, **gpu) == [
        120
    ]


@needs_cuda
def test_a_gpu_that_cannot_play_the_trace_spoils_only_a_comparison_that_asks_for_it(tmp_path):
    (tmp_path / "one.csv").write_text(GROWING)
    two = "time_us,op,id,size,stream,device\n0,alloc,1,8,0,cuda:0\n0,alloc,2,8,0,cuda:1\n"
    options = {"stdin": two, "LD_LIBRARY_PATH": FIXTURES / "pool_driver"}
    cause = "cuda-malloc-async: the trace has 2 devices, and this machine shows 1"
    done = run("compare", tmp_path / "one.csv", "-", **options)
    assert (done.returncode, done.stderr) == (0, f"tallyalloc: warning: leaving out {cause}\n")
    assert "mean of 2 traces" in done.stdout and "cuda-malloc-async" not in done.stdout
    assert cause in refusal("compare", "-", "--allocators", "cuda-malloc-async", **options)


@needs_cuda
def test_the_peers_hold_the_same_on_the_cuda_back_end():
    names, trace = "tallyalloc,torch-native,torch-expandable", requests(100, (5, 1), "-1", 120, 0.5)
    assert peaks(names, trace, "--backend", "cuda", LD_LIBRARY_PATH=STAND_IN) == peaks(names, trace)


@pytest.mark.skipif(not (STAND_IN / "libcudart.so.13").exists(), reason="built without the stand-in CUDA runtime")
def test_on_a_gpu_a_plugin_gets_its_own_runtime():
    name = f"plugin:{FIXTURES / 'libruntime_plugin.so'}"
    done = run("compare", "-", "--json", "--allocators", name, stdin=GROWING, LD_LIBRARY_PATH=STAND_IN)
    assert [(it["backend"], it["peak_reserved_bytes"]) for it in json.loads(done.stdout)] == [("cuda", 120 * MIB)]


PINNED = requests(2000, "-1", 12, 1990)
FAILURE = "Thread,Time,Action,Pointer,Size,Stream\n1,0:0:0,allocate,0x1,600,0\n1,0:0:0,allocate failure,(nil),500,0\n"


@pytest.mark.parametrize(
    ("trace", "arguments", "phrases"),
    [
        (requests(1000), [], ["Real demand: 1000.00 MiB is live at the peak, 100.0%", "No change of allocator"]),
        (PINNED, [], ["Fragmentation: 1.96 GiB is live", "1.94 GiB free in partly used", "1.94 GiB less than with"]),
        (PINNED, ["--device-memory=3G"], ["Fragmentation: at most", "fitted in 3.00 GiB: PYTORCH_CUDA_ALLOC_CONF=exp"]),
        (PINNED, ["--device-memory=1G"], ["Real demand:", "No allocator would have fitted", "978.00 MiB less live"]),
        (PINNED, ["--device-memory=4G"], ["It fits in 4.00 GiB", "PyTorch's default settings;"]),
        (GROWING, [], ["Idle cache:", "Most of the waste is idle"]),
        (requests(0.001), [], ["Too small to fragment:"]),
        (HEADER, [], ["Nothing to explain"]),
        (FAILURE, [], ["Undecided: a request for 500.00 B failed with 600.00 B live", "--device-memory"]),
        (FAILURE, ["--device-memory=1000"], ["Real demand:", "100.00 B less live"]),
    ],
)
def test_explain_gives_a_verdict_with_its_numbers(trace, arguments, phrases):
    text = output("explain", "-", *arguments, stdin=trace)
    assert text.startswith(phrases[0])
    for phrase in phrases:
        assert phrase in text
