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


def test_the_calls_that_sglang_makes_are_served_though_the_package_is_the_first_to_import_torch():
    body = """
        assert saver.enabled
        with saver.region("weights", enable_cpu_backup=True):
            weights = pattern(8 * MIB, 1).cuda()
            with saver.disable():
                target = pattern(8 * MIB, 2).cuda()
        with saver.region("weights"):
            scratch = pattern(4 * MIB, 3).cuda()
        with saver.region(tag="kv_cache"):
            cache = pattern(16 * MIB, 4).cuda()
        graph = torch.cuda.CUDAGraph()
        with saver.cuda_graph(graph, tag="cuda_graph"):
            target.copy_(torch.empty_like(weights).copy_(weights))
        assert saver.get_cpu_backup(weights) is None

        start = used()
        saver.pause("kv_cache")
        assert start - used() == 16
        saver.pause()
        saver.pause("never_used")
        assert start - used() == 16 + 8 + 4 + 8
        assert torch.equal(target.cpu(), pattern(8 * MIB, 2)) and saver.get_cpu_backup(scratch) is None
        part = weights.view(torch.int16).view(4, -1)[1:]
        for zero_copy in (False, True):
            backup = saver.get_cpu_backup(part, zero_copy=zero_copy)
            assert torch.equal(backup, pattern(8 * MIB, 1).view(torch.int16).view(4, -1)[1:])
        saver.resume("weights")
        saver.resume()
        graph.replay()
        assert used() == start and torch.equal(target.cpu(), pattern(8 * MIB, 1))

        for unserved in ("saver.memory_margin_bytes = 1", "saver.region(enable_disk_backup=True).__enter__()"):
            try:
                exec(unserved)
            except NotImplementedError as error:
                print(error)
    """
    printed = unchanged_job("from torch_memory_saver import torch_memory_saver as saver; import torch", body).stdout
    assert re.findall(r"cannot serve (\w+)", printed) == ["memory_margin_bytes", "enable_disk_backup"]


def test_a_child_of_configure_subprocess_can_start_inside_a_region(tmp_path):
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
