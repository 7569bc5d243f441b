"""Jobs that never mention tallyalloc: `tallyalloc top` while they run, and the report when they run out of memory."""

import contextlib
import json
import os
import pty
import re
import signal
import stat
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
from support import BUILD, MIB, ON_A_GPU, ROOT, TALLYALLOC, python, run

sys.path.append(str(ROOT / "tests/command"))
from chromium import PROGRAM, Chromium  # noqa: E402

RUN = [*TALLYALLOC, "run"]
BOARDS = Path(f"/dev/shm/tallyalloc-{os.geteuid()}")
HOSTILE = '=<img src=x onerror=console.error(1)>\x1b[2J,"&amp;'
LEAKY = """\
    import sys, torch
    def gpu(mib): return {"size": (mib << 20,), "dtype": torch.uint8, "device": "cuda"}
    weights = torch.empty(**gpu(40))
    optimizer, kept = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=1), []
    for step in range(1000):
        kept.append(torch.empty(**gpu(6)))
        torch.empty(**gpu(20))
        optimizer.step()
        if step == 9:
            print("ready", flush=True)
            sys.stdin.readline()
"""
#: This one needs no torch.
THROUGH_THE_C_API = """
    import ctypes, os, sys
    library, block = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p()
    def allocate(mib):
        return library.tally_allocate(ctypes.byref(block), ctypes.c_size_t(mib << 20), ctypes.c_size_t(0), 2, 0, None)
    assert allocate(6) == 0
"""


def c_program(rest=""):
    return python(textwrap.dedent(THROUGH_THE_C_API) + textwrap.dedent(rest), str(BUILD / "lib/libtallyalloc.so"))


WAITING = c_program("print('ready', flush=True); sys.stdin.readline()")


@contextlib.contextmanager
def started(command, cwd=None, **variables):
    """Gives the process once it has printed "ready". It goes on when its input is closed."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=cwd, env=os.environ | variables, text=True, **pipes) as process:
        assert process.stdout.readline() == "ready\n", process.stderr.read()
        yield process


def top(pid):
    return [it for it in json.loads(run([*TALLYALLOC, "top", "--once", "--json"]).stdout) if it["pid"] == pid]


def child_of(process):
    return int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text())


def first_screen_of_top():
    pid, terminal = pty.fork()
    if pid == 0:
        os.execv(sys.executable, [*TALLYALLOC, "top"])
    screen = b""
    while not screen.endswith(b"\x1b[?7h"):
        screen += os.read(terminal, 4096)
    os.write(terminal, b"\x03")
    os.waitpid(pid, 0)
    return screen.decode()


@pytest.fixture(scope="module")
def leaky(tmp_path_factory):
    run([*TALLYALLOC, "build-adapter"])
    folder = tmp_path_factory.mktemp("leaky")
    (folder / f"{HOSTILE}.py").write_text(textwrap.dedent(LEAKY))
    command = [*RUN, "--conf", "limit=200MiB", "--", sys.executable, f"{HOSTILE}.py"]
    with started(command, folder, RANK="3", **ON_A_GPU) as launcher:
        seen = {"top": top(child_of(launcher)), "screen": first_screen_of_top()}
        errors = launcher.communicate()[1]
    return seen | {"errors": errors, "status": launcher.returncode, "reports": folder / "tallyalloc-reports"}


def test_top_has_the_right_bytes_and_holders(leaky):
    [row] = leaky["top"]
    assert (row["rank"], row["worker"], row["device"]) == (3, False, "cuda:0")
    assert (row["allocated"], row["peak_allocated"]) == (100 * MIB, 120 * MIB) and row["reserved"] >= 120 * MIB
    holders = [(it["name"].rpartition(".py")[2], it["bytes"], it["blocks"]) for it in row["holders"]]
    assert holders == [(":6", 60 * MIB, 10), (":3", 40 * MIB, 1)]


def test_a_hostile_name_sends_nothing_to_the_terminal(leaky):
    assert re.search(r"60\.00 MiB  .*onerror.*\.py:6", leaky["screen"])
    assert "\x1b[2J" not in leaky["screen"]
    ours = [line for line in leaky["errors"].splitlines() if not line.startswith("  File")]
    assert "\x1b" not in "".join(ours)


def test_the_message_and_the_verdict_name_the_guilty_line(leaky):
    errors = leaky["errors"]
    assert leaky["status"] == 1
    assert re.search(r"OutOfMemoryError.*The largest holders: .*?\.py:6'? 144.00 MiB in 24 blocks", errors)
    assert "Then a request for 20.00 MiB failed, with 184.00 MiB live" in errors
    assert re.search(r"Leak: .*\.py:6 has gained 144.00 MiB of the 184.00 MiB that is live, at 6.00 MiB a step", errors)
    assert re.search(r"Growing at each step: .*\.py:6, by 6\.00 MiB", errors)
    assert "To stop it, empty or bound `kept` in `__main__`" in errors
    files = sorted(leaky["reports"].iterdir())
    assert [it.suffix for it in files] == [".csv", ".html"] and all(str(it) in errors for it in files)


@pytest.mark.skipif(not PROGRAM and not os.environ.get("CI"), reason="Chromium is not installed")
def test_the_page_names_it_too_and_keeps_the_name_as_text(leaky):
    with Chromium() as tab:
        tab.open(next(leaky["reports"].glob("*.html")))
        text = tab.evaluate("document.body.innerText").replace("\u00a0", " ")
        assert tab.evaluate("document.images.length") == 0
        assert tab.reported("Runtime.exceptionThrown", "Runtime.consoleAPICalled", "Log.entryAdded") == []
    assert (
        "Leak: " in text
        and "kept by `kept`" in text
        and re.search(r"144\.00 MiB.*\n.*<img src=x onerror.*\.py:6", text)
    )


def test_a_program_without_the_package_is_shown_only_by_the_setting():
    with started(WAITING) as unseen, started(WAITING, TALLYALLOC_CONF="top=on") as seen:
        assert top(unseen.pid) == []
        assert [(it["device"], it["allocated"], it["rank"]) for it in top(seen.pid)] == [("cpu:0", 6 * MIB, None)]
        assert stat.S_IMODE(BOARDS.stat().st_mode) == 0o700
        assert not any("socket" in os.readlink(it) for it in Path(f"/proc/{seen.pid}/fd").iterdir())


def test_a_stopped_process_is_still_shown_and_a_dead_one_leaves_nothing():
    with started(WAITING, TALLYALLOC_CONF="top=on") as process:
        [board] = set(re.findall(f"{BOARDS}/.*", Path(f"/proc/{process.pid}/maps").read_text()))
        process.send_signal(signal.SIGSTOP)
        assert len(top(process.pid)) == 1
        process.kill()
    assert top(process.pid) == [] and not os.path.exists(board)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGABRT])
def test_the_closing_line_survives_a_sudden_end(number, tmp_path):
    errors = run([*RUN, "--", *c_program(f"os.kill(os.getpid(), {number})")], status=-number, cwd=tmp_path).stderr
    assert re.fullmatch(r"tallyalloc: process \d+, cpu:0: peak 6.00 MiB of .*\n", errors)


def test_workers_are_told_from_ranks():
    code = """
        import torch
        kept = torch.empty(1 << 20)
        list(torch.utils.data.DataLoader(torch.ones(4, 1000), num_workers=1, multiprocessing_context="spawn"))
    """
    errors = run([*RUN, "--cpu", "--", *python(code)], RANK=5).stderr
    assert re.findall(r"process \d+ \((.*?)\)", errors) == ["rank 5", "worker of rank 5"]


def test_a_killed_job_has_all_but_its_last_second_in_its_trace(tmp_path):
    with started(WAITING, TALLYALLOC_CONF=f"trace={tmp_path}/job.csv") as process:
        deadline = time.monotonic() + 60
        while ",alloc," not in (tmp_path / "job.csv").read_text() and time.monotonic() < deadline:
            time.sleep(0.05)
        process.kill()
    assert json.loads(run([*TALLYALLOC, "replay", "--json", tmp_path / "job.csv"]).stdout)["peak_live_bytes"] == 6 * MIB


SEARCH = c_program("assert all(allocate(size) != 0 for size in range(3000, 999, -1)); sys.exit(5)")


def test_a_job_that_catches_many_errors_leaves_one_report_of_the_last(tmp_path):
    errors = run([*RUN, "--conf", "limit=100MiB,oom_reports=a/b", "--", *SEARCH], cwd=tmp_path, status=5).stderr
    assert errors.count("a request for 1000.00 MiB failed with 6.00 MiB live") == 1
    assert sorted(it.suffix for it in (tmp_path / "a/b").iterdir()) == [".csv", ".html"]


def test_only_the_newest_reports_are_kept(tmp_path):
    for number in range(40):
        for suffix in ("csv", "html"):
            (tmp_path / f"out-of-memory-old-{number}.{suffix}").touch()
            os.utime(tmp_path / f"out-of-memory-old-{number}.{suffix}", (number, number))
    (tmp_path / "mine.csv").touch()
    run(SEARCH, status=5, TALLYALLOC_CONF=f"limit=100MiB,oom_reports={tmp_path}")
    assert {int(it.stem.split("-")[-1]) for it in tmp_path.glob("*-old-*")} == set(range(9, 40))
    assert (tmp_path / "mine.csv").exists()


def test_reports_can_be_switched_off(tmp_path):
    errors = run([*RUN, "--conf", "limit=100MiB,oom_reports=off", "--", *SEARCH], cwd=tmp_path, status=5).stderr
    assert errors.endswith("2001 out-of-memory errors\n") and list(tmp_path.iterdir()) == []


def test_a_report_that_cannot_be_written_is_said_once_and_changes_nothing_else(tmp_path):
    (tmp_path / "tallyalloc-reports").touch()
    errors = run([*RUN, "--conf", "limit=100MiB", "--", *SEARCH], cwd=tmp_path, status=5).stderr
    assert errors.count("cannot save a report") == 1 and errors.endswith("2001 out-of-memory errors\n")


def test_the_benchmark_runs():
    printed = run([sys.executable, ROOT / "bench/watching.py", "--rounds=1", "--turns=2"]).stdout
    assert float(re.search(r"time_over_unwatched (\S+)", printed)[1]) > 0
