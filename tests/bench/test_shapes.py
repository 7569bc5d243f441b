"""`make shapes` tells a job on which tallyalloc loses from one on which it does not."""

import sys

from support import BUILD, ROOT, run

SHAPES = [sys.executable, ROOT / "bench/shapes/judge.py", "--command", BUILD / "bin/tallyalloc"]


def test_only_the_documented_shapes_lose():
    rows = run(SHAPES, status=1).stdout.splitlines()[1:-1]
    losses = {row.split()[0]: row.partition("LOSES on ")[2].partition(":")[0] for row in rows if "LOSES" in row}
    assert len(rows) == 24
    assert losses == {"tiles": "memory, time", "stream_per_request": "time", "leaking_finetune": "memory, fit"}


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
