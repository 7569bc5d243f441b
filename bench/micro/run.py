"""Runs the speed benchmarks, prints their ratios, and writes them with the times behind them as JSON."""

import argparse
import ctypes.util
import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any

Rows = dict[str, dict[str, Any]]
#: Each one's library, and the variables that tell it to keep freed memory, as tallyalloc does.
MALLOCS = {
    "glibc": ("c", {"GLIBC_TUNABLES": f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={1 << 40}"}),
    "mimalloc": ("mimalloc", {"MIMALLOC_RESERVE_OS_MEMORY": "16GiB", "MIMALLOC_ALLOW_DECOMMIT": "0"}),
    "jemalloc": (
        "jemalloc",
        {"MALLOC_CONF": "dirty_decay_ms:-1,muzzy_decay_ms:-1,oversize_threshold:0,lg_extent_max_active_fit:64"},
    ),
}
PARTS = ("hits", "scaling", "least-cap", "host", "host-defaults")


class Bench:
    def __init__(self, build: Path, traces: list[str]) -> None:
        self.build, self.traces = build, traces
        self.environment = {key: value for key, value in os.environ.items() if not key.endswith("ALLOC_CONF")}
        self.environment["PYTHONPATH"] = str(build / "package")
        built = self.output(sys.executable, "-m", "tallyalloc", "build-adapter", "--cache", build / "adapter-cache")
        self.adapter = built.splitlines()[0]
        self.environment["LD_LIBRARY_PATH"] = str(Path(sysconfig.get_path("platlib"), "torch/lib"))

    def output(self, *command: str | Path, **variables: str) -> str:
        done = subprocess.run(command, env=self.environment | variables, capture_output=True, text=True)
        if done.returncode != 0:
            sys.exit(f"{Path(command[0]).name} failed with status {done.returncode}:\n{done.stderr}")
        return done.stdout

    def group(self, name: str, **variables: str) -> Rows:
        """One process for a group, so that none inherits another's heap. The rows go by the rest of their names."""
        flags = [f"--benchmark_filter=^{name}/", "--benchmark_format=json"]
        # Pages would not be chosen beside a second GPU, as nothing here reports peer access.
        variables["TALLYALLOC_CONF"] = "mode=pages"
        text = self.output(self.build / "bin/tallyalloc_bench", *flags, self.adapter, *self.traces, **variables)
        return {row["name"].split("/")[1]: row for row in json.loads(text)["benchmarks"]} if text else {}


def show(title: str, columns: dict[str, dict[str, float]], digits: int = 2) -> None:
    print(f"\n{title}\n{'':22}" + "".join(f"{name:>18}" for name in columns))
    for trace in next(iter(columns.values())):
        print(f"{trace:22}" + "".join(f"{it[trace]:18.{digits}f}" for it in columns.values()))
    print(f"{'geometric mean':22}" + "".join(f"{geometric_mean(it.values()):18.{digits}f}" for it in columns.values()))


def hits(bench: Bench) -> dict[str, Any]:
    peers = {peer: bench.group(peer) for peer in ("torch-native", "cub", "rmm")}
    crowds = {route: bench.group(f"million-{route}") for route in ("torch", "cub")}

    def ratios(groups: dict[str, Rows], above: str, below: str) -> dict[str, dict[str, float]]:
        return {name: {trace: it[above] / it[below] for trace, it in rows.items()} for name, rows in groups.items()}

    nanos = {
        peer: {trace: {key: it[key] for key in ("peer", "tallyalloc")} for trace, it in rows.items()}
        for peer, rows in peers.items()
    }
    speedup, crowded = ratios(peers, "peer", "tallyalloc"), ratios(crowds, "crowded", "alone")
    ours = {f"our ns as {peer[:5]}": {t: it["tallyalloc"] for t, it in rows.items()} for peer, rows in peers.items()}
    show("Warm calls: times as fast as the peer, through its own interface", speedup | ours)
    show("The same with a million other blocks live: times as long", crowded)
    return {"speedup": speedup, "million_blocks_time": crowded, "ns_per_call": nanos}


def scaling(bench: Bench) -> dict[str, Any]:
    pairs = bench.group("threads")
    threads, control = ({trace: it[key] for trace, it in pairs.items()} for key in ("rate", "control"))
    show("Two threads on two devices: times one thread's rate", {"tallyalloc": threads, "sharing nothing": control})
    rows = bench.group("scaling")
    beside = {what: rows[f"beside-{what}"]["time"] for what in ("mapping", "release")}
    print(f"\nHost memory for each live block: {rows['block']['bytes']:.1f} B")
    for what, ratio in beside.items():
        print(f"A hit while another thread is held up in a {what}: {ratio:.2f} times as long")
    fairness = rows["fairness"]["share"]
    print(f"Sixteen threads on one device, the slowest one's share over the fastest's: {fairness:.2f}")
    locks = {name: rows["locks"][name] for name in ("ours", "standard")}
    print(f"Locking and unlocking: {locks['ours']:.1f} ns, and {locks['standard']:.1f} ns for std::mutex")
    growth = {name: it["time"] for name, it in bench.group("growth").items()}
    print("A call among ten times as many, times as long:", ", ".join(f"{key} {it:.2f}" for key, it in growth.items()))
    misses = {f"{size} MiB": {"us": it["us"], "pages": it["pages"]} for size, it in bench.group("miss").items()}
    for size, it in misses.items():
        print(f"A miss of {size} with 140 GiB mapped: {it['us']:.1f} us for {it['pages']:.1f} pages")
    (row,) = bench.group("attribution").values()
    attribution = {key: row[key] for key in ("tagged", "profiler_on", "profiler_off")}
    print("A hit, times as long:", ", ".join(f"{key.replace('_', ' ')} {it:.2f}" for key, it in attribution.items()))
    return {
        "two_threads_rate": threads,
        "two_threads_control": control,
        "host_bytes_per_block": rows["block"]["bytes"],
        "hit_time_beside": beside,
        "sixteen_threads_share": fairness,
        "lock_ns": locks,
        "ten_times_as_many_time": growth,
        "miss": misses,
        "attribution_time": attribution,
    }


def least_cap(bench: Bench) -> dict[str, Any]:
    caps: dict[str, dict[str, float]] = {"tallyalloc": {}, "torch-expandable": {}}
    flags = ["--allocators", ",".join(caps), "--least-cap", "--json"]
    for row in json.loads(bench.output(bench.build / "bin/tallyalloc", "compare", *bench.traces, *flags)):
        caps[row["allocator"]][row["trace"]] = row["least_cap"]
    show("Minimum limit (simulated)", caps, 4)
    print(f"{'mean':22}" + "".join(f"{fmean(it.values()):18.4f}" for it in caps.values()))
    plugin = f"plugin:{bench.build}/peers/librmm_pool.so"
    flags = ["--allocators", f"tallyalloc,{plugin}", "--backend", "sim", "--json"]
    efficiency: dict[str, dict[str, float]] = {"tallyalloc": {}, "rmm": {}}
    for row in json.loads(bench.output(bench.build / "bin/tallyalloc", "compare", *bench.traces, *flags)):
        efficiency["tallyalloc" if row["allocator"] == "tallyalloc" else "rmm"][row["trace"]] = row["efficiency"]
    show("Efficiency (simulated)", efficiency, 4)
    print(f"{'mean':22}" + "".join(f"{fmean(it.values()):18.4f}" for it in efficiency.values()))
    return {"least_cap": caps, "efficiency": efficiency}


def against_mallocs(bench: Bench, keeping: bool) -> dict[str, dict[str, float]]:
    ours = bench.group("host-tallyalloc")
    if not ours:
        return {}
    speedup = {}
    for name, (stem, variables) in MALLOCS.items():
        library = ctypes.util.find_library(stem) or sys.exit(f"{name} is not installed")
        rows = bench.group("host-malloc", LD_PRELOAD=library, **(variables if keeping else {}))
        if not all(it["label"].endswith(library) for it in rows.values()):
            sys.exit(f"{library} did not take malloc's place")
        speedup[name] = {trace: it["time"] / ours[trace]["time"] for trace, it in rows.items()}
    peers = "that keeps its memory" if keeping else "with its default settings"
    show(f"Host memory, writing to each page: times as fast as a malloc {peers}", speedup)
    return speedup


def host(bench: Bench) -> dict[str, Any]:
    return {"host_speedup_keeping": against_mallocs(bench, keeping=True)}


def host_defaults(bench: Bench) -> dict[str, Any]:
    return {"host_speedup": against_mallocs(bench, keeping=False)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+")
    parser.add_argument("--build", type=Path, default=Path("build/release"))
    parser.add_argument("--json", type=Path, default=Path("build/bench.json"))
    parser.add_argument("--only", choices=PARTS, action="append", help="run this part; may be repeated")
    arguments = parser.parse_args()
    bench = Bench(arguments.build.absolute(), arguments.traces)
    results: dict[str, Any] = {}
    for name, part in zip(PARTS, (hits, scaling, least_cap, host, host_defaults), strict=True):
        if name in (arguments.only or PARTS):
            results |= part(bench)
            sys.stdout.flush()
    arguments.json.write_text(json.dumps(results, indent=2) + "\n")
    print(f"\nThe figures are in {arguments.json}")


if __name__ == "__main__":
    main()
