"""`make shapes` tells a job on which tallyalloc loses from one on which it does not."""

import sys

from support import BUILD, ROOT, run

SHAPES = [sys.executable, ROOT / "bench/shapes/judge.py", "--command", BUILD / "bin/tallyalloc"]


def test_no_named_shape_loses():
    *_, summary = run(SHAPES).stdout.splitlines()
    assert summary.startswith("24 of 24 pass")


def test_a_wasteful_allocator_loses_and_the_job_is_described(tmp_path):
    wasteful = tmp_path / "wasteful"
    wasteful.write_text(
        f"#!{sys.executable}\nimport os, sys\n"
        "words = [it.replace('tallyalloc,', 'cub,') for it in sys.argv]\n"
        f"os.execv({str(BUILD / 'bin/tallyalloc')!r}, words)\n"
    )
    wasteful.chmod(0o755)
    printed = run([*SHAPES, "--command", wasteful, "random_lifetimes"], status=1).stdout
    assert "LOSES on memory" in printed
    assert "random_lifetimes(requests=20000" in printed


def test_a_seed_draws_the_same_job_again(tmp_path):
    for folder in ("first", "second"):
        run([*SHAPES, "--search", "1", "--seed", "2", "--keep", tmp_path / folder])
    [first], [second] = (list((tmp_path / it).iterdir()) for it in ("first", "second"))
    assert first.read_bytes() == second.read_bytes()


def test_an_unknown_shape_is_named():
    assert "there is no shape 'generat'" in run([*SHAPES, "generat"], status=2).stderr
