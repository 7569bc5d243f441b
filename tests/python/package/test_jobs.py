"""Whole programs that use the accounting."""

import re
import sys
import textwrap

from support import LEAVE_GLOO, ROOT, TORCHRUN, python, run


def test_the_example_shows_memory_going_back():
    printed = run(
        [sys.executable, ROOT / "examples/layer_by_layer.py"], CUDA_VISIBLE_DEVICES="", LD_LIBRARY_PATH=None
    ).stdout
    held = [float(size) for size in re.findall(r"([\d.]+) MiB held", printed)]
    assert printed.count("release on cpu:0") == 3 and len(held) == 12 and held[-1] < held[0] / 2
    assert re.search(r"cpu:0 +results +other +48.00 MiB", printed)


def test_two_ranks_on_gloo_learn_which_is_fullest(tmp_path):
    job = """
        import tallyalloc, torch, torch.distributed as dist
        tallyalloc.install(cpu=True)
        alone = tallyalloc.gather_stats()
        assert (alone.ranks, alone.fullest) == ({0: {}}, 0)
        dist.init_process_group("gloo")
        torch.empty(90 << 20, dtype=torch.uint8) if dist.get_rank() == 0 else None
        kept = torch.empty((1 + 4 * dist.get_rank()) << 20, dtype=torch.uint8)
        gathered = tallyalloc.gather_stats()
        assert [gathered.ranks[rank]["cpu:0"]["allocated"] for rank in (0, 1)] == [1 << 20, 5 << 20]
        assert gathered.fullest == 1
        group = dist.new_group([1])
        if dist.get_rank() == 1:
            assert list(tallyalloc.gather_stats(group).ranks) == [1]
            print(gathered)
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(job) + LEAVE_GLOO)
    lines = run([*TORCHRUN, tmp_path / "job.py"], GLOO_SOCKET_IFNAME="lo").stdout.splitlines()
    assert lines[2].split()[:4] == ["1", "cpu:0", "5.00", "MiB"] and lines[3] == "The fullest is rank 1."


def test_the_ledger_answers_without_torch():
    code = """
        import sys, tallyalloc
        with tallyalloc.profile() as recorded, tallyalloc.tag("idle"):
            print(tallyalloc.allocated(), tallyalloc.release(), tallyalloc.breakdown().rows, recorded.events())
        print(tallyalloc.MemTracker().allocated("cuda"), tallyalloc.version()["running"]["torch"])
        assert "torch" not in sys.modules
    """
    assert run(python(code)).stdout == "0 0 () []\n(0, '0.00 B') None\n"


def test_a_job_ends_cleanly_with_everything_still_switched_on():
    code = """
        import tallyalloc, torch
        tallyalloc.install(cpu=True, release_threshold="1KiB")
        tallyalloc.on_release(lambda release: None)
        tracker, recorded = tallyalloc.MemTracker(), tallyalloc.profile(with_stack=True)
        recorded.start()
        tallyalloc.tag("never closed").__enter__()
        tensors = [torch.ones(1000) for _ in range(9)]
    """
    assert run(python(code)).stderr == ""
