"""What a process does around its allocator stays as it is: its signals, its files and its exit."""

import os
import socket

import pytest
from support import ON_A_GPU, TALLYALLOC, python, run

RUN = [*TALLYALLOC, "run", "--"]
both = pytest.mark.parametrize("launcher", [[], RUN], ids=["pytorch", "tallyalloc"])


@both
def test_no_signal_is_handled_and_sigterm_ends_a_job_that_dumps_its_stacks_first(launcher, tmp_path):
    job = """
    import faulthandler, os, signal, threading, time, torch
    def caught():
        return next(line for line in open("/proc/self/status") if line.startswith("SigCgt"))
    # The C library handles two signals from the first thread on.
    threading.Thread(target=int).start()
    before = caught()
    x = torch.empty(1 << 20, device="cuda")
    assert caught() == before
    faulthandler.register(signal.SIGTERM, chain=True)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(60)
    """
    said = run([*launcher, *python(job)], status=-15, cwd=tmp_path, **ON_A_GPU).stderr
    assert "most recent call first" in said
    assert not launcher or "cuda:0: peak 4.00 MiB" in said


@both
def test_a_report_replaces_the_links_that_have_its_names_and_follows_none(launcher, tmp_path):
    results = tmp_path / "results"
    results.write_text("mine")
    job = f"""
    import os, torch
    os.mkdir("tallyalloc-reports")
    stem = f"tallyalloc-reports/out-of-memory-{socket.gethostname()}-{{os.getpid()}}"
    for ending in (".csv", ".csv.part", ".html"):
        os.symlink({str(results)!r}, stem + ending)
    torch.empty(1 << 40, device="cuda")
    """
    run([*launcher, *python(job)], status=1, cwd=tmp_path, **ON_A_GPU)
    assert results.read_text() == "mine"
    written = sorted(it.suffix for it in (tmp_path / "tallyalloc-reports").iterdir() if not it.is_symlink())
    assert written == ([".csv", ".html"] if launcher else [])


def test_the_adapters_cache_follows_no_link(tmp_path, monkeypatch):
    import torch
    from tallyalloc import _adapter, _toolchain

    build, cache, results = _toolchain.Torch.of(torch), tmp_path / "cache", tmp_path / "results"
    monkeypatch.setattr(_toolchain, "compile_part", lambda _torch, _part, output: output.write_bytes(b"library"))
    cache.mkdir()
    results.write_text("mine")
    os.symlink(tmp_path / "made-by-a-link", cache / ".cuda.lock")
    os.symlink(results, cache / _adapter._file_name(_adapter._target(build, "cuda")))
    assert all(it.read_bytes().startswith(b"library") for it in _adapter.build_ahead(build, cache))
    assert results.read_text() == "mine" and not (tmp_path / "made-by-a-link").exists()


def test_daemon_threads_inside_our_calls_do_not_abort_the_exit(tmp_path):
    job = """
    import threading, time, tallyalloc, torch
    tallyalloc.install(cpu=True, lines=True)
    tallyalloc.on_release(lambda _release: time.sleep(0.001))
    def again_and_again(call):
        while True:
            call()
    scoped = tallyalloc.region("daemon")(lambda: None)
    for call in (tallyalloc.release, lambda: tallyalloc.set_flags(log=False), tallyalloc.bring_back, scoped):
        threading.Thread(target=again_and_again, args=[call], daemon=True).start()
    kept = torch.empty(1 << 20)
    time.sleep(0.2)
    """
    for _ in range(2):
        run(python(job), cwd=tmp_path)


def test_a_job_that_drops_the_launchers_variables_runs_on_pytorchs_allocator(tmp_path):
    job = """
    import os
    for name in [it for it in os.environ if it.startswith("TALLYALLOC")]:
        del os.environ[name]
    import torch
    print(torch.cuda.get_allocator_backend())
    """
    assert run([*RUN, *python(job)], cwd=tmp_path, **ON_A_GPU).stdout == "native\n"
