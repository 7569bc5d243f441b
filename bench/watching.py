"""Measures what `tallyalloc run` adds to a real CPU training step of many small operators: time, and host memory.

The same job runs in three processes that take turns: under PyTorch's allocator, under `tallyalloc run` with its
watching switched off, and under `tallyalloc run` as it comes. That is repeated with fresh processes.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import time
from pathlib import Path

RUN = [sys.executable, "-m", "tallyalloc", "run", "--cpu"]
LAUNCHERS = {
    "pytorch": [],
    "unwatched": [*RUN, "--conf", "lines=off,top=off,oom_reports=off", "--"],
    "watched": [*RUN, "--"],
}
STEPS_PER_TURN = 5


def serve(width: int) -> None:
    """For each line that it reads, takes a turn and prints its seconds and the process's resident bytes."""
    import torch

    torch.set_num_threads(1)
    layer = torch.nn.TransformerEncoderLayer(width, 2, 2 * width, batch_first=True)
    model, batch = torch.nn.TransformerEncoder(layer, 8), torch.randn(2, width // 2, width)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    for _ in sys.stdin:
        start = time.perf_counter()
        for _step in range(STEPS_PER_TURN):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        seconds = time.perf_counter() - start
        status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
        print(seconds, int(status["VmRSS"].split()[0]) << 10, flush=True)


def one_round(turns: int, width: int) -> dict[str, float]:
    results: dict[str, list[list[float]]] = {name: [] for name in LAUNCHERS}
    with contextlib.ExitStack() as stack:
        pipe, jobs = subprocess.PIPE, {}
        for name, launcher in LAUNCHERS.items():
            command = [*launcher, sys.executable, __file__, "--serve", f"--width={width}"]
            jobs[name] = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0))
        for turn in range(turns):
            for name in list(jobs)[:: -1 if turn % 2 else 1]:
                job = jobs[name]
                assert job.stdin and job.stdout
                job.stdin.write(b"\n")
                results[name].append([float(it) for it in job.stdout.readline().split()])

    def time_ratio(other: str) -> float:
        return statistics.median(a[0] / b[0] for a, b in zip(results["watched"], results[other], strict=True))

    def more_mib(turn: int) -> float:
        return (results["watched"][turn][1] - results["unwatched"][turn][1]) / 2**20

    return {
        "step_ms": 1000 * statistics.median(it[0] for it in results["pytorch"]) / STEPS_PER_TURN,
        "time_over_unwatched": time_ratio("unwatched"),
        "time_over_pytorch": time_ratio("pytorch"),
        "more_mib_half_way": more_mib(turns // 2),
        "more_mib_at_end": more_mib(-1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--turns", type=int, default=100, help=f"in each round, of {STEPS_PER_TURN} steps each")
    parser.add_argument(
        "--width", type=int, default=16, help="of the model; from 128 on, most tensors have 64 KiB or more"
    )
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.width)
    rounds = [one_round(options.turns, options.width) for _ in range(options.rounds)]
    for key in rounds[0]:
        values = [it[key] for it in rounds]
        print(key, f"{statistics.median(values):.3f} (from {min(values):.3f} to {max(values):.3f})")


if __name__ == "__main__":
    main()
