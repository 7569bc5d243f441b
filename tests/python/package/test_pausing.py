"""Pauses in whole programs: under the real torch_memory_saver, in a trace, and in the example."""

import json
import re
import sys
import textwrap

from support import MIB, ON_A_GPU, ROOT, TALLYALLOC, python, run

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
    assert "up to 30.00 MiB overflowed to host memory" in said
    (trace,) = tmp_path.iterdir()
    assert f",pause,,{40 * MIB},,cuda:0,0,,%3Da%2C%22b%22%0A,,\n" in trace.read_text()
    replayed = json.loads(run([*TALLYALLOC, "replay", "--json", *options[:2], trace]).stdout)
    assert (replayed["peak_live_bytes"], replayed["peak_host_bytes"]) == (70 * MIB, 30 * MIB)
    assert 0 < replayed["host_time_share"] < 1
    explained = run([*TALLYALLOC, "explain", "--device-memory", "64MiB", trace]).stdout
    assert "overflow setting it would have gone on, more slowly, with up to 30.00 MiB" in explained


def test_the_example_takes_turns_in_less_memory_than_both_need():
    example = [sys.executable, ROOT / "examples/taking_turns.py"]
    printed = run(example, CUDA_VISIBLE_DEVICES="", LD_LIBRARY_PATH=None).stdout
    live, reserved = map(float, re.search(r"([\d.]+) MiB was live .* ([\d.]+) MiB was reserved", printed).groups())
    losses = [float(it) for it in re.findall(r"loss ([\d.]+)", printed)]
    assert reserved < 0.7 * live and len(losses) == 3 and losses[-1] < losses[0]
