"""The quick run of the differential test. `make soak` has the long one."""

import json
import sys
from pathlib import Path

import support

RUN = [sys.executable, Path(__file__).with_name("run.py")]


def test_programs_that_are_right_under_pytorch_are_right_here(tmp_path):
    support.run([*RUN, "--programs", "60", "--json", tmp_path / "counts.json"])
    counts = json.loads((tmp_path / "counts.json").read_text())
    assert counts["right under both of PyTorch's allocators"] >= 30
    assert counts["pages moved"] > 0 and counts["releases"] > 0 and counts["with pauses"] >= 10
    assert counts["MiB given to a library"] > 0 and counts["MiB given to a neighbour"] > 0


def test_a_difference_is_shrunk_and_printed_as_a_program():
    listing = support.run([*RUN, "--broken", "queries"], status=1).stdout
    program = compile(listing, "listing", "exec")
    assert listing.startswith("# Seed ") and "make" in program.co_names
    assert len(listing.splitlines()) < 25
