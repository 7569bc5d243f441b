"""Pauses in whole programs: under the real torch_memory_saver, in a trace, and in what a job leaves."""

import json
import sys
import textwrap

import pytest
from support import MIB, ON_A_GPU, TALLYALLOC, python, run

PRELUDE = """
MIB = 1 << 20
def pattern(size, seed):
    return torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
def used():
    free, total = torch.cuda.mem_get_info()
    return (total - free) // MIB
"""


def unchanged_job(imports, body):
    code = imports + PRELUDE + textwrap.dedent(body)
    return run(
        [*TALLYALLOC, "run", "--", sys.executable, "-c", code], **ON_A_GPU | {"STAND_IN_GRAPHS_KEEP_PAGES": None}
    )


def test_a_child_of_configure_subprocess_is_paused_by_the_package_itself(tmp_path):
    child = """
        import threading
        from torch_memory_saver import torch_memory_saver as saver
        made = [pattern(8 * MIB, 1).cuda()]
        thread = threading.Thread(target=lambda: made.append(pattern(8 * MIB, 2).cuda()))
        thread.start(), thread.join()
        saver.pause()
        print(used(), "torch_memory_saver_hook" in open("/proc/self/maps").read())
        saver.resume()
        assert all(torch.equal(it.cpu(), pattern(8 * MIB, seed)) for seed, it in enumerate(made, 1))
    """
    (tmp_path / "child.py").write_text("import torch" + PRELUDE + textwrap.dedent(child))
    body = f"""
        with torch_memory_saver.configure_subprocess():
            extra = dict(TMS_INIT_ENABLE="1", TMS_INIT_ENABLE_CPU_BACKUP="1")
            subprocess.run([sys.executable, {str(tmp_path / "child.py")!r}], env=os.environ | extra, check=True)
    """
    assert unchanged_job("import os, subprocess, sys, torch_memory_saver", body).stdout == "0 True\n"


def test_its_torch_mode_is_left_to_itself():
    body = """
        saver.hook_mode = "torch"
        with saver.region():
            weights = torch.empty(20 * MIB, dtype=torch.uint8, device="cuda")
        saver.pause()
        print(used(), sys.modules["tallyalloc"].stats()["paused"])
        saver.resume()
    """
    imports = "import sys, torch; from torch_memory_saver import torch_memory_saver as saver"
    assert unchanged_job(imports, body).stdout == "0 0\n"


def test_a_trace_has_the_pauses_and_the_closing_line_has_the_overflow(tmp_path):
    code = """
        import tallyalloc, torch
        make = lambda size: torch.empty(size << 20, dtype=torch.uint8, device="cuda")
        with tallyalloc.region('=a,"b"\\n'):
            weights = make(40)
        tallyalloc.pause('=a,"b"\\n')
        make(50)
        tallyalloc.resume()
        spike = make(30)
        del weights
        tallyalloc.bring_back()
    """
    options = ["--conf", "limit=64MiB,overflow=1GiB", "--trace", tmp_path / "job.csv"]
    said = run([*TALLYALLOC, "run", *options, "--", *python(code)], **ON_A_GPU).stderr
    assert "up to 30.00 MiB overflowed to host memory" in said and 'flags(overflow="off")' in said
    (trace,) = tmp_path.iterdir()
    assert ",cuda:0,0,,%3Da%2C%22b%22%0A," in trace.read_text() and ",pause,1,,,cuda:0," in trace.read_text()
    replayed = json.loads(run([*TALLYALLOC, "replay", "--json", *options[:2], trace]).stdout)
    assert (replayed["peak_live_bytes"], replayed["peak_host_bytes"]) == (70 * MIB, 30 * MIB)
    assert 0 < replayed["host_time_share"] < 1
    explained = run([*TALLYALLOC, "explain", "--device-memory", "64MiB", trace]).stdout
    assert "overflow setting it would have gone on, more slowly, with up to 30.00 MiB" in explained


# The stand-in ends a process that has touched unmapped memory with the status 86.
@pytest.mark.parametrize(("end", "status"), [("torch.save(model, io.BytesIO())", 86), ("os.kill(os.getpid(), 9)", -9)])
def test_the_closing_line_names_what_was_paused(end, status, tmp_path):
    code = f"""
        import io, os, tallyalloc, torch
        with tallyalloc.region("trainer"):
            model = torch.nn.Linear(2048, 2048).cuda()
        with tallyalloc.region("awake"):
            cache = torch.empty(8, device="cuda")
        critic = torch.nn.Embedding(2048, 2048).cuda()
        tallyalloc.pause("trainer", "awake", critic)
        tallyalloc.resume("awake")
        {end}
    """
    done = run([*TALLYALLOC, "run", "--", *python(code)], status=status, cwd=tmp_path, **ON_A_GPU)
    assert "Still paused, and so not to be touched: 'trainer', Embedding\n" in done.stderr


def test_a_resume_that_runs_out_leaves_a_report(tmp_path):
    code = """
        import tallyalloc, torch
        weights = torch.empty(40 << 20, dtype=torch.uint8, device="cuda")
        tallyalloc.pause(weights)
        with tallyalloc.tag("forgotten"):
            cache = torch.empty(50 << 20, dtype=torch.uint8, device="cuda")
        tallyalloc.resume(weights)
    """
    options = ["--conf", f"limit=64MiB,oom_reports={tmp_path}"]
    run([*TALLYALLOC, "run", *options, "--", *python(code)], status=1, **ON_A_GPU)
    (trace,) = tmp_path.glob("*.csv")
    explained = run([*TALLYALLOC, "explain", trace]).stdout
    assert "40.00 MiB" in explained and "forgotten" in explained


def test_cublas_s_workspace_is_neither_in_a_region_nor_dropped(tmp_path):
    """The stand-in cannot start cuBLAS, so a library that agrees to everything takes its place."""
    names = ("Create_v2", "Destroy_v2", "SetStream_v2", "SetWorkspace_v2", "SetMathMode")
    (tmp_path / "blas.c").write_text("".join(f"int cublas{it}() {{ return 0; }}\n" for it in names))
    run(["cc", "-shared", "-fPIC", tmp_path / "blas.c", "-o", tmp_path / "blas.so"])
    code = """
        import ctypes, tallyalloc, torch
        with tallyalloc.region("weights"):
            weights = torch.empty(6 << 20, dtype=torch.uint8, device="cuda")
            torch.cuda.current_blas_handle()
        workspace = torch.cuda.memory_allocated() - weights.nbytes
        assert workspace > 1 << 20 and tallyalloc.pause("weights") == weights.nbytes
        tallyalloc.resume()
        tallyalloc.pause(keep=False)
        assert ctypes.CDLL("libcuda.so.1").stand_in_pinned_bytes() == workspace
    """
    preloaded = {"LD_PRELOAD": f"{tmp_path / 'blas.so'}:{ON_A_GPU['LD_PRELOAD']}"}
    run([*TALLYALLOC, "run", "--", *python(code)], **ON_A_GPU | preloaded)
