"""Times the command on the ten traces and on long ones, and gives its peak memory.

usage: scale.py [BUILD_FOLDER]
"""

import gzip
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import count, islice
from pathlib import Path

TRACES = sorted((Path(__file__).parent / "traces").glob("*.csv.gz"))
RUNS = 5

Event = tuple[int, str, int, int, int]  # time_us, op, id, size, stream


def endless(path: Path) -> Iterator[Event]:
    """A job run again and again, with what each run leaves behind freed at its end."""
    with gzip.open(path, "rt") as file:
        rows = [line.rstrip().split(",") for line in islice(file, 1, None)]
    events = [(int(at), op, int(block or 0), int(size or 0), int(stream or 0)) for at, op, block, size, stream in rows]
    end = events[-1][0]
    left = {event[2] for event in events if event[1] == "alloc"} - {event[2] for event in events if event[1] == "free"}
    events += [(end, "free", block, 0, 0) for block in sorted(left)]
    for run in count():
        for at, op, block, size, stream in events:
            yield at + run * end, op, block + run * len(events), size, stream


def write_csv(source: Path, events: int, path: Path) -> None:
    with path.open("w") as file:
        file.write("time_us,op,id,size,stream\n")
        for at, op, block, size, stream in islice(endless(source), events):
            fields = f"{block},{size},{stream}" if op == "alloc" else f"{block},," if op == "free" else ",,"
            file.write(f"{at},{op},{fields}\n")


def write_snapshot(source: Path, events: int, path: Path) -> None:
    """Each block has a segment of its own, and a stack of 20 frames."""
    frames = [{"filename": "job.py", "line": line, "name": "forward"} for line in range(20)]
    live: dict[int, dict[str, int]] = {}
    entries = []
    for at, op, block, size, stream in islice(endless(source), events):
        if op == "alloc":
            live[block] = {"addr": block << 35, "size": size, "stream": stream}
            entries.append({"action": "alloc", **live[block], "time_us": at, "frames": list(frames)})
        elif op == "free":
            entries.append({"action": "free_completed", **live.pop(block), "time_us": at, "frames": list(frames)})
    segments = [
        {"address": it["addr"], "total_size": it["size"], "blocks": [{"size": it["size"], "state": "active_allocated"}]}
        for it in live.values()
    ]
    path.write_bytes(pickle.dumps({"segments": segments, "device_traces": [entries]}))


def measure(label: str, *command: str | Path) -> float:
    """Prints the least time and the most memory of a few runs, and gives the time."""
    seconds, memory = [], 0
    for _ in range(RUNS):
        start = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        seconds.append(time.perf_counter() - start)
        memory = max(memory, usage.ru_maxrss // 1024)
        if status != 0:
            sys.exit(f"{label} failed")
    print(f"{label:58}{min(seconds):6.2f} s {memory:5} MiB", flush=True)
    return min(seconds)


def main() -> None:
    program = Path(sys.argv[1] if len(sys.argv) > 1 else "build/release", "bin", "tallyalloc")
    measure("compare, ten traces", program, "compare", "--backend=sim", *TRACES)
    measure("compare --least-cap, ten traces", program, "compare", "--backend=sim", "--least-cap", *TRACES)
    # Another process writes the files, since a child's peak memory starts at its parent's.
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1) as writer:
        path = Path(folder, "trace")
        for name in ("sft_varlen", "small_ops", "streams_serving"):
            source = TRACES[0].with_name(f"{name}.csv.gz")
            times = []
            for millions in (1, 10):
                writer.submit(write_csv, source, millions * 10**6, path).result()
                times.append(measure(f"replay, {millions} million events of {name}", program, "replay", path))
            print(f"  ten times the events took {times[1] / times[0]:.1f} times as long")
        writer.submit(write_snapshot, TRACES[0].with_name("sft_varlen.csv.gz"), 10**6, path).result()
        measure(f"replay, a snapshot of 1 million entries ({path.stat().st_size >> 20} MiB)", program, "replay", path)


if __name__ == "__main__":
    main()
