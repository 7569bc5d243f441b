"""Several training jobs on one stand-in GPU, whose peaks come in turns and add up to 1.5 times its memory.

In each round one job takes a large step while the others take small ones. It prints whether they finish under each
allocator, and what the sharing costs. Driver times are the stand-in's, not a GPU's.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(1, str(Path(__file__).parents[1]))

import support  # noqa: E402

LAUNCHERS = {
    "tallyalloc": ([*support.TALLYALLOC, "run", "--conf", "oom_reports=off", "--"], {}),
    "native": ([], {}),
    "expandable": ([], {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}),
}
LARGE, SMALL = 512, 8


def serve():
    """Takes a step for each length that it reads."""
    import host_kernels
    import jobs
    import torch

    torch.set_num_threads(1)
    with host_kernels.HostKernels():
        model = jobs.language_model().cuda().train()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        print(os.getpid(), flush=True)
        for line in sys.stdin:
            try:
                loss = jobs.take_step(model, optimizer, jobs.batches([int(line)])[0].cuda())
            except torch.OutOfMemoryError:
                loss = None
            print(json.dumps([loss, torch.cuda.max_memory_allocated()]), flush=True)
    assert host_kernels.take_violations() == []


def play(allocator, count, rounds, mib):
    """Gives each job's losses, with None for a step that ran out, and the figures of all."""
    launcher, variables = LAUNCHERS[allocator]
    with tempfile.NamedTemporaryFile() as gpu, contextlib.ExitStack() as stack:
        variables = support.ON_A_GPU | variables | {"STAND_IN_MEMORY_MIB": str(mib), "STAND_IN_SHARED_DEVICE": gpu.name}
        options = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | variables)
        command = [*launcher, sys.executable, __file__, "--serve"]
        jobs = [stack.enter_context(subprocess.Popen(command, **options)) for _ in range(count)]
        pids, losses, start = [int(it.stdout.readline()) for it in jobs], [[] for _ in jobs], time.monotonic()
        for turn in range(rounds):
            for number, job in enumerate(jobs):
                print(LARGE if number == turn % count else SMALL, file=job.stdin, flush=True)
            answers = [json.loads(it.stdout.readline()) for it in jobs]
            for own, (loss, _) in zip(losses, answers, strict=True):
                own.append(loss)
            if any(it[-1] is None for it in losses):
                break
        figures = {"seconds": time.monotonic() - start, "peak_mib": max(peak for _, peak in answers) >> 20}
        rows = json.loads(support.run([*support.TALLYALLOC, "top", "--once", "--json"]).stdout)
        for key in ("driver_seconds", "waited_for_others_seconds", "given_to_others"):
            figures[key] = sum(it[key] for it in rows if it["pid"] in pids)
    assert not any(it.returncode for it in jobs)
    return losses, figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--turns", type=int, default=3, help="large steps of each job")
    parser.add_argument("--allocators", nargs="+", choices=LAUNCHERS, default=list(LAUNCHERS))
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve()
    support.use_this_build()
    as_expected = True
    for count in options.jobs:
        expected, roomy = play("tallyalloc", count, count * options.turns, 65536)
        mib = round(count * roomy["peak_mib"] / 1.5 / 2) * 2
        print(f"{count} jobs with peaks of {roomy['peak_mib']} MiB. On a roomy device: {roomy}")
        for allocator in options.allocators:
            losses, figures = play(allocator, count, count * options.turns, mib)
            ran_out = any(None in it for it in losses)
            outcome = f"out of memory in round {len(losses[0])}" if ran_out else f"all finish: {figures}"
            print(f"  on {mib} MiB under {allocator}: {outcome}", flush=True)
            as_expected &= losses == expected if allocator == "tallyalloc" else ran_out
    return int(not as_expected)


if __name__ == "__main__":
    sys.exit(main())
