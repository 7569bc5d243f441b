"""The reports and figures of a job of many ranks."""

import json
import re
import socket

from prometheus_client.parser import text_string_to_metric_families
from support import BUILD, LEAVE_GLOO, MIB, TALLYALLOC, TORCHRUN, run
from test_watching import HOSTILE, PROGRAM, Chromium, c_program, started

COMMAND = BUILD / "bin/tallyalloc"


def fail(folder, live=0, **variables):
    program = c_program(f"allocate({live}); assert allocate(64) != 0")
    return run(
        [program[0], "-S", *program[1:]], TALLYALLOC_CONF=f"limit=48MiB,oom_reports={folder}", **variables
    ).stderr


def test_the_first_rank_to_fail_keeps_its_report_and_gives_the_verdict(tmp_path):
    fail(tmp_path, SLURM_PROCID=1, SLURM_JOB_ID=4)
    said = fail(tmp_path, 30, SLURM_PROCID=137, SLURM_JOB_ID=5)
    assert said.endswith(f"[rank 137 on {socket.gethostname()}]\n")
    for rank in [*range(138, 164), *range(100, 137)]:
        fail(tmp_path, SLURM_PROCID=rank, SLURM_JOB_ID=5)
    assert len(list(tmp_path.glob("*-rank137-*"))) == 1 and len(list(tmp_path.iterdir())) == 65

    (tmp_path / "notes.csv").write_text("not a trace\n")
    result = run([COMMAND, "explain", tmp_path, "--html", tmp_path / "job.html"])
    assert "leaving out 1 report of earlier jobs" in result.stderr and "notes.csv" in result.stderr
    lines = "\n".join(result.stdout.splitlines()[:5])
    assert lines.startswith("Real demand: a request for 64.00 MiB failed with 36.00 MiB live")
    assert re.search(r"rank 137 on \S+, which failed first of 64, .* before rank 138.*to 36.00 MiB on rank 137", lines)
    if PROGRAM:
        with Chromium() as tab:
            tab.open(tmp_path / "job.html", 360)
            assert tab.evaluate("document.querySelectorAll('#ranks tr').length") == 65
            assert tab.evaluate("document.documentElement.scrollWidth") <= 360
            titles = tab.evaluate("[...document.querySelectorAll('section:not([hidden]) h2')].map(it => it.innerText)")
            assert titles[1].startswith("Largest holders") and titles[-1].startswith("Allocators compared")
            assert tab.reported("Runtime.exceptionThrown", "Runtime.consoleAPICalled", "Log.entryAdded") == []


def test_a_rank_that_is_tried_again_and_again_does_not_fill_the_folder(tmp_path):
    fail(tmp_path, OMPI_COMM_WORLD_RANK=0)
    [first] = tmp_path.iterdir()
    for _ in range(40):
        fail(tmp_path, 2, OMPI_COMM_WORLD_RANK=0)
    assert first.exists() and len(list(tmp_path.iterdir())) == 34
    assert "with 8.00 MiB live" in run([COMMAND, "explain", tmp_path]).stdout


def test_a_report_keeps_its_notes_when_it_is_converted(tmp_path):
    fail(tmp_path, RANK=3)
    [trace] = tmp_path.iterdir()
    run([COMMAND, "convert", trace, tmp_path / "copy.csv.gz"])
    said = run([COMMAND, "explain", tmp_path / "copy.csv.gz"]).stdout
    assert said == run([COMMAND, "explain", trace]).stdout and "This is rank 3" in said


def test_a_folder_with_no_trace_is_refused(tmp_path):
    assert "has no report" in run([COMMAND, "explain", tmp_path], status=2).stderr


def test_prometheus_reads_the_figures_and_a_hostile_name_stays_text():
    name = HOSTILE + '\\"}\n'
    program = c_program(
        f"library.tally_push_tag({name.encode()!r}); allocate(8); print('ready', flush=True); sys.stdin.read()"
    )
    with started(program, TALLYALLOC_CONF="top=on", PMI_RANK="7") as process:
        families = list(text_string_to_metric_families(run([COMMAND, "top", "--prometheus"]).stdout))
    samples = [it for family in families for it in family.samples if it.labels["pid"] == str(process.pid)]
    assert {(it.labels["rank"], it.labels["host"]) for it in samples} == {("7", socket.gethostname())}
    assert [it.value for it in samples if it.name == "tallyalloc_allocated_bytes"] == [14 * MIB]
    assert [it.value for it in samples if '\\"}' in it.labels.get("holder", "")] == [8 * MIB]
    assert {it.type for it in families} == {"gauge", "counter"}


def test_rank_0_logs_the_fullest_rank_and_the_launcher_gives_one_verdict(tmp_path):
    (tmp_path / "job.py").write_text(
        f"""
import contextlib, json, torch
from tallyalloc._logged import figures
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
kept = torch.ones(1 + rank << 22)
logged = figures(1)
if rank == 0:
    print(json.dumps(logged))
for turn in (1, 0):
    with contextlib.suppress(RuntimeError):
        torch.ones((turn == rank) << 26)
    torch.distributed.barrier()
{LEAVE_GLOO}
"""
    )
    command = [*TALLYALLOC, "run", "--cpu", "--conf", "limit=100MiB", "--", *TORCHRUN, "job.py"]
    result = run(command, cwd=tmp_path, GLOO_SOCKET_IFNAME="lo")
    logged = json.loads(result.stdout)
    assert (logged["memory/rank"], logged["memory/allocated_mib"]) == (1, 32)
    assert result.stderr.count("Real demand") == 1 and re.search("This is rank 1 .* first of 2", result.stderr)
    assert len(list(tmp_path.glob("*/*.html"))) == 1 and f"[on {socket.gethostname()}]" in result.stderr
