"""The live comparison: one workload under each allocator in turn, judged against the targets."""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

MEASURE = Path(__file__).parents[1] / "workloads/measure.py"
WORKLOADS = (
    *("pretrain_fixed", "sft_varlen", "lora_recompute", "moe_train", "generate_kv", "quantize_layerwise"),
    *("resnet_multiscale", "gnn_sampled", "streams_serving", "small_ops", "fsdp_sharded", "generate_long"),
)
#: These also run once by the pluggable route.
PLUGGABLE = ("resnet_multiscale", "streams_serving")
ALLOCATORS = ("torch-native", "tallyalloc", "torch-expandable")
MOST_ROUNDS = 5
MOST_LOSS_GAP = 0.001
MOST_TIME_RATIO = 1.015

Result = dict[str, Any]


def least_efficiency(workload: str) -> float:
    return 0.95 if workload == "fsdp_sharded" else 0.965


def loss_gap(run: Result, reference: Result) -> float:
    pairs = zip(run["losses"], reference["losses"], strict=True)
    gaps = [abs(ours - theirs) / max(abs(theirs), 1e-12) for ours, theirs in pairs]
    # A NaN must not pass for agreement.
    return float(max(gap if gap == gap else sys.float_info.max for gap in gaps))


def judge(workload: str, runs: list[Result]) -> Result:
    figures = {}
    for allocator in dict.fromkeys(run["allocator"] for run in runs):
        own = [run for run in runs if run["allocator"] == allocator]
        figures[allocator] = {
            "runs": len(own),
            "efficiency": min(run["peak_requested_bytes"] / max(run["peak_reserved_bytes"], 1) for run in own),
            "second_half_seconds": statistics.median(run["second_half_seconds"] for run in own),
            # For the native allocator this is how far a job differs from itself.
            "loss_gap": max(loss_gap(run, runs[0]) for run in own),
        }
    ours = figures["tallyalloc"]
    gap = max(it["loss_gap"] for name, it in figures.items() if name.startswith("tallyalloc"))
    return {
        "passed": gap <= MOST_LOSS_GAP and ours["efficiency"] >= least_efficiency(workload),
        "time_ratio": ours["second_half_seconds"] / figures["torch-native"]["second_half_seconds"],
        "allocators": figures,
        "runs": runs,
    }


def compare(workload: str, deadline: float) -> Result:
    """Alternates the allocators for as many rounds as end before `deadline`."""
    runs: list[Result] = []
    for number in range(MOST_ROUNDS):
        start = time.monotonic()
        extra = ["tallyalloc-pluggable"] if number == 0 and workload in PLUGGABLE else []
        for allocator in (*ALLOCATORS[:: -1 if number % 2 else 1], *extra):
            command = [sys.executable, str(MEASURE), allocator, workload]
            done = subprocess.run(command, capture_output=True, text=True, timeout=deadline - time.monotonic())
            if done.returncode != 0:
                last = done.stderr.strip().rpartition("\n")[2]
                if last.startswith("ModuleNotFoundError") and not runs:
                    return {"passed": None, "skipped": last}
                return {"passed": False, "error": f"{allocator}: {done.stderr[-4000:]}"}
            runs.append(json.loads(done.stdout.splitlines()[-1]))
        if time.monotonic() + 1.3 * (time.monotonic() - start) > deadline:
            break
    return judge(workload, runs)


def summary(results: dict[str, Result]) -> Result:
    """Over the workloads that have run so far."""
    ratios = {name: result["time_ratio"] for name, result in results.items() if "time_ratio" in result}
    mean = statistics.geometric_mean(ratios.values()) if ratios else None
    return {
        "passed": mean and mean <= MOST_TIME_RATIO and all(it["passed"] is not False for it in results.values()),
        "geometric_mean_time_ratio": mean,
        "time_ratios": ratios,
        "not_measured": [name for name in WORKLOADS if name not in ratios],
    }
