"""Looks for jobs on which tallyalloc loses to the better of PyTorch's two allocators. All figures are simulated.

tallyalloc passes on a job if it is at most one point less efficient than either, runs in 1.01 times the least memory
that either can run in, and spends no longer in the driver or waiting than the faster, plus 25 ms for each GiB of the
peak and 0.5% of the job's time.
"""

import argparse
import gzip
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import catalogue
from trace_writer import GIB

#: Recordings that are judged along with the named shapes.
RECORDED = sorted(Path(__file__).resolve().parents[1].glob("traces/other/*.csv.gz"))


class Verdict(NamedTuple):
    efficiency: float
    peer_efficiency: float
    fits: bool
    spent_ms: float
    allowed_ms: float

    @property
    def losses(self) -> list[str]:
        lost = {
            "memory": self.efficiency < self.peer_efficiency - 0.01,
            "fit": not self.fits,
            "time": self.spent_ms > self.allowed_ms,
        }
        return [name for name, it in lost.items() if it]

    def __str__(self) -> str:
        figures = f"{self.efficiency:10.1%}{self.peer_efficiency:9.1%}{self.spent_ms:11.0f}{self.allowed_ms:12.0f}"
        return f"{figures}  {'LOSES on ' + ', '.join(self.losses) if self.losses else 'passes'}"


def judge(command: Path, trace: Path, seconds: float) -> Verdict:
    def compare(allocators: str, *options: str) -> Any:
        words = [str(command), "compare", str(trace), "--json", "--backend", "sim", "--allocators", allocators]
        return json.loads(subprocess.run([*words, *options], stdout=subprocess.PIPE, check=True).stdout)

    def spent(record: Any) -> float:
        return float(record["driver_ms"] + record["host_wait_ms"])

    peers = compare("torch-native,torch-expandable", "--least-cap")
    ours, limited = compare(f"tallyalloc,tallyalloc:limit={int(1.01 * min(it['least_cap_bytes'] for it in peers))}")
    return Verdict(
        ours["efficiency"],
        max(it["efficiency"] for it in peers if not it["out_of_memory"]),
        not (ours["out_of_memory"] or limited["out_of_memory"]),
        spent(ours),
        min(map(spent, peers)) + 25 * ours["peak_live_bytes"] / GIB + 5 * seconds,
    )


def seconds_of(recording: Path) -> float:
    with gzip.open(recording, "rt") as file:
        return float(file.readlines()[-1].partition(",")[0]) / 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default all of {', '.join(catalogue.NAMED)}")
    parser.add_argument("--search", type=int, metavar="COUNT", help="try this many random shapes instead")
    parser.add_argument("--seed", type=int, default=1, help="the first seed")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave the traces here")
    parser.add_argument("--command", type=Path, default=Path("build/release/bin/tallyalloc"))
    arguments = parser.parse_args()
    if unknown := set(arguments.names).difference(catalogue.NAMED):
        parser.error(f"there is no shape {unknown.pop()!r}")
    if arguments.search is None:
        shapes = [(name, catalogue.NAMED[name], arguments.seed) for name in arguments.names or catalogue.NAMED]
    elif arguments.search < 1 or arguments.names:
        parser.error("--search takes a count of at least 1, and no names")
    else:
        seeds = range(arguments.seed, arguments.seed + arguments.search)
        shapes = [(f"{(it := catalogue.drawn(seed)).func.__name__}_{seed}", it, seed) for seed in seeds]

    print(f"{'simulated':24}efficiency  PyTorch  driver ms  allowed ms")
    verdicts = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for name, shape, seed in shapes:
            job, trace = catalogue.play(shape, seed), folder / f"{name if arguments.keep else 'job'}.csv"
            job.save(trace)
            verdicts.append(verdict := judge(arguments.command, trace, job.time_us / 1e6))
            print(f"{name:24}{verdict}{': ' + catalogue.describe(shape) if verdict.losses else ''}", flush=True)
    for trace in RECORDED if arguments.search is None and not arguments.names else []:
        verdicts.append(verdict := judge(arguments.command, trace, seconds_of(trace)))
        print(f"{trace.name.partition('.')[0]:24}{verdict}")
    passed = sum(not it.losses for it in verdicts)
    gap = min(it.efficiency - it.peer_efficiency for it in verdicts)
    time = max(it.spent_ms / it.allowed_ms for it in verdicts)
    print(f"{passed} of {len(verdicts)} pass. At worst: {100 * gap:+.1f} points, {time:.2f} times the time allowed.")
    return 0 if passed == len(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
