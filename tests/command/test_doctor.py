"""`tallyalloc doctor`, on the stand-in drivers."""

import itertools
import json
import subprocess
import sysconfig
from pathlib import Path

import ptx
import pytest

from command import BUILD, MIB, refusal, run

CHECKS = [
    "moves",
    "overlap",
    "streams",
    "release",
    "waits",
    "receive",
    "graphs",
    "library",
    "processes",
    "peers",
    "pause",
    "overflow",
]
ON_CUDA = {"LD_LIBRARY_PATH": BUILD / "stand_in", "STAND_IN_DEVICES": 2}
ON_HIP = {"LD_LIBRARY_PATH": BUILD / "stand_in/hip", "STAND_IN_DEVICES": 2}
PTXAS = Path(sysconfig.get_path("purelib")) / "nvidia/cu13/bin/ptxas"


def examine(*arguments, status=0, **machine):
    done = run("doctor", "--json", *arguments, **machine)
    assert done.returncode == status, done.stdout + done.stderr
    return json.loads(done.stdout)


def named(report, result):
    return [it["name"] for it in report["checks"] if it["result"] == result]


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """The report on a sound driver, and the modules that it was given, the plain one first."""
    folder = tmp_path_factory.mktemp("modules")
    report = examine(STAND_IN_MODULES=folder, **ON_CUDA)
    return report, sorted(folder.iterdir(), key=lambda path: "\n.target sm_90" in path.read_text())


def test_a_sound_driver_passes_every_check_with_pages_really_moved_under_work(sound):
    report, _ = sound
    assert (report["verdict"], report["avoided_by"], named(report, "passed")) == ("sound", None, CHECKS)
    assert (report["device"]["type"], report["device"]["mode"]) == ("cuda", "pages")
    for check in report["checks"][:2]:
        moved, under_work = (int(word) for word in check["detail"].split() if word.isdigit())
        assert moved == under_work > 0
    calls = {it["call"]: it for it in report["driver_calls"]}
    assert len(calls) == 10 and calls["create"]["simulated_us"] == 18
    assert all(it["measured_us"] > 0 for it in calls.values())


def test_the_kernels_assemble_for_old_and_new_devices(sound, tmp_path):
    plain, overlapping = sound[1]
    assert "\n  griddepcontrol.wait;" in overlapping.read_text()
    for module, devices in ((plain, (75, 90, 120)), (overlapping, (90, 100, 120))):
        for device in devices:
            subprocess.run([PTXAS, "-Werror", f"-arch=sm_{device}", module, "-o", tmp_path / "out"], check=True)


@pytest.mark.parametrize("module", [0, 1])
def test_the_kernel_does_what_the_stand_in_does_in_its_place(sound, module):
    def launch(threads, blocks, chosen, memory, **parameters):
        for block, thread in chosen:
            clock = itertools.count(5000, 100)
            place = {"%tid.x": thread, "%ntid.x": threads, "%ctaid.x": block, "%nctaid.x": blocks}
            ptx.run_thread(sound[1][module].read_text(), place | parameters, memory, clock)
            assert next(clock) > 5000 + parameters["delay"]
        return memory

    source, target, seed = 1 << 40, 1 << 41, (1 << 32) - 1
    words = {source + 4 * it: it * it for it in range(23)}
    everyone = itertools.product(range(3), range(2))
    copied = launch(2, 3, everyone, dict(words), to=target, words=23, seed=0, delay=1000, **{"from": source})
    assert copied == words | {address - source + target: value for address, value in words.items()}

    # One thread of many, across three MiB.
    filled = launch(256, 16, [(15, 255)], {}, to=target, words=3 * MIB // 4, seed=seed, delay=0, **{"from": 0})
    offsets = range(4 * 4095, 3 * MIB, 4 * 4096)
    assert filled == {target + it: (seed + it // MIB) % (1 << 32) for it in offsets}


@pytest.mark.parametrize(
    ("arguments", "machine", "skipped"),
    [
        (["--conf", "mode=segments", "--device", "1"], ON_CUDA, ["moves", "overlap", "pause", "overflow"]),
        ([], ON_CUDA | {"STAND_IN_COMPUTE_MAJOR": 8, "STAND_IN_NO_PEERS": 1}, ["overlap", "peers"]),
        (["--device", "hip:0"], ON_HIP | {"STAND_IN_HIP_VERSION": 602}, ["moves", "overlap", "pause", "overflow"]),
        (["--conf", "mode=pages"], ON_HIP | {"STAND_IN_DEVICES": 1}, ["overlap", "peers", "overflow"]),
        ([], ON_CUDA | {"STAND_IN_BROKEN": "host_pages"}, ["overflow"]),
    ],
)
def test_what_a_machine_lacks_is_skipped_and_the_rest_passes(arguments, machine, skipped):
    report = examine(*arguments, **machine)
    assert (report["verdict"], named(report, "skipped"), named(report, "failed")) == ("sound", skipped, [])


@pytest.mark.parametrize(
    ("fault", "check", "detail", "remedy"),
    [
        ("aliases", "moves", "a block made of moved pages has", "moves=completed"),
        ("overlap", "overlap", "a block made of moved pages has", "moves=completed"),
        ("queries", "streams", "freed under its stream's work has", None),
        ("release", "release", "free memory rose by 0", "mode=segments"),
        ("free", "waits", "did not wait for a stream", None),
        ("access", "receive", "waited for another stream", "mode=segments"),
        ("objects", "library", "calls a living graph destroyed", None),
        ("graphs", "graphs", "a block of a graph's pool has", "mode=segments"),
        ("imports", "processes", "a block from another process has", "mode=segments"),
        ("peers", "peers", "cuLaunchKernelEx failed", "mode=segments"),
        ("copies", "pause", "a block that was paused and resumed has", "mode=segments"),
        ("copies", "overflow", "brought back from host pages has", "mode=segments"),
    ],
)
def test_each_check_fails_on_a_driver_that_is_broken_on_purpose(fault, check, detail, remedy):
    report = examine(status=1, STAND_IN_BROKEN=fault, **ON_CUDA)
    outcome = report["checks"][CHECKS.index(check)]
    assert (outcome["result"], outcome["avoided_by"]) == ("failed", remedy) and detail in outcome["detail"]
    assert (report["verdict"], report["avoided_by"]) == ("failed", remedy)
    if remedy:
        assert examine("--conf", remedy, STAND_IN_BROKEN=fault, **ON_CUDA)["verdict"] == "sound"


def test_copies_and_fills_find_a_fault_on_hip():
    assert "streams" in named(examine(status=1, STAND_IN_BROKEN="queries", **ON_HIP), "failed")


def test_the_text_ends_with_the_verdict_and_the_setting_that_helps():
    done = run("doctor", STAND_IN_BROKEN="imports", **ON_CUDA)
    assert done.returncode == 1 and "\x1b" not in done.stdout
    assert [line.split()[0] for line in done.stdout.splitlines() if " FAILED " in line] == ["processes"]
    assert "NOT sound" in done.stdout and "It passes with TALLYALLOC_CONF=mode=segments." in done.stdout


@pytest.mark.parametrize(
    ("arguments", "machine", "reason"),
    [([], {"HIP_VISIBLE_DEVICES": "-1"}, "CUDA"), (["--device", "cuda:2"], ON_CUDA, "no device 2 among the 2")],
)
def test_without_the_gpu_the_status_is_2(arguments, machine, reason):
    report = examine(*arguments, status=2, **machine)
    assert (report["verdict"], report["checks"]) == ("no_gpu", []) and reason in report["reason"]


def test_a_bad_device_is_named():
    assert "such as cuda:1, hip:0 or 1, not 'cpu'" in refusal("doctor", "--device", "cpu")
