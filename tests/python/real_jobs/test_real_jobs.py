"""Real models through the shipped adapter and the CUDA back end. run.py has the checks."""

import json
import re
import sys
from pathlib import Path

import pytest
from support import ROOT, python, run

COMMAND = [sys.executable, Path(__file__).with_name("run.py")]


def test_every_job_gives_the_same_bits_under_every_allocator():
    rows = run(COMMAND).stdout.splitlines()[1:]
    assert len(rows) == 5 * 8 + 1
    assert len({(row[:23], row[61:69]) for row in rows}) == 5


def test_without_the_fence_the_run_fails():
    report = run([*COMMAND, "--without-fence", "--job", "offloaded_training"], status=1).stdout
    lines = report.splitlines()
    after = [
        lines[number + 1] for number, line in enumerate(lines[:-1]) if line[23:61].strip() in ("pages", "segments")
    ]
    assert len(after) == 2 and all("FAILED: the stand-in reports" in line for line in after), report


@pytest.fixture(scope="module")
def relocations():
    return json.loads(run([sys.executable, Path(__file__).with_name("relocations.py")]).stdout)


def turns_on_the_cpu():
    example = ROOT / "examples/taking_turns.py"
    no_pauses = "import runpy, sys, tallyalloc as t; t.pause = t.resume = lambda *_, **__: 0; "
    no_pauses += "runpy.run_path(sys.argv[1], run_name='__main__')"
    commands = [sys.executable, example], python(no_pauses, example)
    return [run(it, CUDA_VISIBLE_DEVICES="", LD_LIBRARY_PATH=None, OMP_NUM_THREADS=1).stdout for it in commands]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_example_says_the_same_words_with_its_pauses_as_without(relocations, device):
    paused, awake = turns_on_the_cpu() if device == "cpu" else relocations["turns"]
    words = [re.findall("^turn .*", it, re.M) for it in (paused, awake)]
    assert words[0] == words[1] and len(set(words[0])) == 6
    reserved = [[float(size) for size in re.findall(r" in ([\d.]+) MiB", it)] for it in (paused, awake)]
    assert reserved[0][-2] < reserved[1][-2] / 3 and reserved[0][-1] < reserved[1][-1]


def test_naming_a_model_and_its_optimizer_gives_back_nine_tenths_of_their_bytes(relocations):
    assert relocations["after a step"]["back"] >= 0.9 * relocations["after a step"]["bytes"]


def test_pauses_and_overflow_change_no_bit(relocations):
    runs = relocations
    assert len(set(runs["pytorch"]["losses"])) == 4 and runs["too_small"]["losses"] == []
    for it in (runs["paused"], runs["overflow"]):
        assert (it["losses"], it["violations"]) == (runs["pytorch"]["losses"], [])
        assert it["moved"] > 0 == it["held_in_pauses"]
        # What a page move under queued work fills. It lasts as long as the back end.
        assert it["on_host"] == 64 << 10


def test_two_jobs_whose_peaks_exceed_their_gpu_both_finish():
    options = ["--jobs", 2, "--turns", 1, "--allocators", "tallyalloc", "expandable"]
    printed = run([sys.executable, Path(__file__).with_name("sharing.py"), *options]).stdout
    assert "under tallyalloc: all finish" in printed and "under expandable: out of memory" in printed
