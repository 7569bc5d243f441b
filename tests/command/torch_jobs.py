"""Jobs for real PyTorch on the stand-in runtime. Each gets a process of its own, forked before CUDA starts.

usage: torch_jobs.py FOLDER
"""

import contextlib
import ctypes
import json
import os
import random
import sys
import traceback
from pathlib import Path

import torch
from torch_cases import AGREEMENTS, MIB

PROCESS = ctypes.CDLL(None)


def configure(settings):
    torch._C._accelerator_setAllocatorSettings(settings)


def block(size, device=0):
    return torch.empty(size, dtype=torch.uint8, device=f"cuda:{device}")


def lend(tensor, stream):
    """Leaves work on another stream that the tensor's memory has to wait for."""
    tensor.record_stream(stream)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(1)


def random_requests(path, seed, settings):
    """Writes a trace, and beside it the bytes that PyTorch had reserved after each event."""
    ctypes.c_int.in_dll(PROCESS, "top_down_on").value = 1
    configure(settings)
    chance = random.Random(seed)
    streams = [torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream()]
    rows, reserved, live, failed = ["time_us,op,id,size,stream"], [], {}, False

    def note(row):
        rows.append(f"0,{row}")
        reserved.append(torch.cuda.memory_stats_as_nested_dict()["reserved_bytes"]["all"]["current"])

    # Few distinct sizes make ties, which PyTorch settles by address.
    common = [chance.randrange(1, 2 ** chance.randrange(10, 27)) for _ in range(12)] + [MIB, MIB + 1, 10 * MIB]
    for number in range(2500):
        draw = chance.random()
        if draw < 0.002:
            torch.cuda.empty_cache()
            note("release,,,")
        elif draw < 0.02:
            torch.cuda.synchronize()
            note("step,,,")
        elif chance.random() < len(live) / (60 + number / 20):
            victim = chance.choice(list(live))
            if draw > 0.85:
                stream = chance.randrange(3)
                lend(live[victim], streams[stream])
                note(f"record_stream,{victim},,{stream}")
            del live[victim]
            note(f"free,{victim},,")
        else:
            size = chance.choice(common) if draw > 0.6 else chance.randrange(1, 2 ** chance.randrange(8, 28))
            stream = chance.choice([0, 0, 0, 1, 2])
            try:
                with torch.cuda.stream(streams[stream]):
                    live[number] = block(size)
            except torch.OutOfMemoryError:
                rows.append(f"0,alloc,{number},{size},{stream}")
                failed = True
                break
            note(f"alloc,{number},{size},{stream}")
    path.with_suffix(".csv").write_text("\n".join(rows) + "\n")
    retries = torch.cuda.memory_stats()["num_alloc_retries"]
    path.with_suffix(".json").write_text(json.dumps({"reserved": reserved, "failed": failed, "retries": retries}))


@contextlib.contextmanager
def recording(path, **options):
    """Leaves a snapshot, and beside it PyTorch's own statistics for each device."""
    torch.cuda.memory._record_memory_history(stacks="python", **options)
    with contextlib.suppress(torch.OutOfMemoryError):
        yield
    torch.cuda.memory._dump_snapshot(path.with_suffix(".pickle"))
    path.with_suffix(".json").write_text(json.dumps([torch.cuda.memory_stats(device) for device in range(2)]))


def churn(live, steps, devices=1):
    chance = random.Random(steps)
    streams = [[torch.cuda.default_stream(device), torch.cuda.Stream(device)] for device in range(devices)]
    for step in range(steps):
        device = chance.randrange(devices)
        with torch.cuda.stream(chance.choice(streams[device])):
            live.append(block(chance.randrange(1, 2 ** chance.randrange(10, 26)), device))
        if len(live) > 25:
            victim = live.pop(chance.randrange(25))
            if step % 5 == 0:
                lend(victim, streams[victim.device.index][1])
            del victim
        if step % 40 == 20:
            PROCESS.stand_in_finish_all()
        if step % 150 == 100:
            torch.cuda.empty_cache()


def busy(path, settings, **options):
    configure(settings)
    live = []
    with recording(path, **options):
        churn(live, 500, devices=2)


def starts_mid_run(path):
    live = []
    churn(live, 200)
    for device in range(2):
        torch.cuda.reset_peak_memory_stats(device)
    with recording(path):
        churn(live, 90)


def delayed_free(path):
    with recording(path):
        first = block(30 * MIB)
        lend(first, torch.cuda.Stream())
        del first
        second = block(40 * MIB)
        torch.cuda.synchronize()
        del second
        block(50 * MIB)


def private_pool(path):
    pool, live = torch.cuda.MemPool(), []
    with recording(path):
        with torch.cuda.use_mem_pool(pool):
            block(64 * MIB)
        live.append(block(60 * MIB))


def pin_the_segments(live):
    """Leaves 24 segments of 128 MiB on device 1, each with 2 MiB live."""
    large = [block(128 * MIB, 1) for _ in range(24)]
    fillers = []
    while large:
        large.pop()
        fillers.append(block(126 * MIB, 1))
        live.append(block(2 * MIB, 1))


def runs_out(path, request, fraction=1.0):
    torch.cuda.set_per_process_memory_fraction(fraction, 1)
    live = [block(MIB)]
    with recording(path):
        pin_the_segments(live)
        block(request, 1)


JOBS = {
    **{f"agreement-{seed}": (random_requests, seed, settings) for seed, settings in enumerate(AGREEMENTS)},
    "busy": (busy, ""),
    "busy-expandable": (busy, "expandable_segments:True"),
    "ring": (lambda path: busy(path, "", max_entries=301),),
    "ring-expandable": (lambda path: busy(path, "expandable_segments:True", max_entries=302),),
    "skipped": (lambda path: busy(path, "", skip_actions=["free_requested"]),),
    "mid-run": (starts_mid_run,),
    "delayed": (delayed_free,),
    "pool": (private_pool,),
    "fragmented": (runs_out, 2048 * MIB),
    "too-large": (runs_out, 4090 * MIB),
    "limited": (runs_out, 500 * MIB, 0.8),
}


def main():
    for name, (job, *arguments) in JOBS.items():
        if os.fork() == 0:
            try:
                job(Path(sys.argv[1], name), *arguments)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        if os.wait()[1] != 0:
            sys.exit(f"the job {name} failed")


if __name__ == "__main__":
    main()
