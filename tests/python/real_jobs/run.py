"""Runs real models on the stand-in driver, under PyTorch's allocator and under tallyalloc, and compares them.

The status is 1 unless all results are the same to the bit, the stand-in reports nothing, and pages have really moved
and been released. `make real-jobs` runs it.
"""

import argparse
import gc
import hashlib
import math
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import support  # noqa: E402
from support import MIB  # noqa: E402

if "--launched" not in sys.argv:
    support.use_this_build()


import host_kernels  # noqa: E402, I001
import jobs  # noqa: E402
import tallyalloc  # noqa: E402
import torch  # noqa: E402
from tallyalloc import _adapter, _toolchain  # noqa: E402

MODES = ("pages", "segments")
#: In place of settings: the launcher has installed tallyalloc, and was given no option.
LAUNCHED = {"mode": "tallyalloc run"}
#: This one also runs twice under the adaptive policy, and is idle in between.
IDLING_JOB = "offloaded_training"


def returned_while_idle():
    """Makes no allocator call until the timer has given memory back, or has had ample time to."""
    gc.collect()
    torch.cuda.synchronize()
    before, deadline = torch.cuda.memory_reserved(), time.monotonic() + 300
    while torch.cuda.memory_reserved() == before and time.monotonic() < deadline:
        time.sleep(0.01)
    return before - torch.cuda.memory_reserved()


def run_here(job, settings):
    """`settings` are for tallyalloc, on top of those of `tallyalloc run`, or None for PyTorch's allocator."""
    torch.set_num_threads(1)
    if settings == LAUNCHED:
        assert torch.cuda.get_allocator_backend() == "tallyalloc"
    elif settings is not None:
        support.install_as_run_does(pinned=True, **settings)
    outcome = {"job": job, "settings": settings, "values": None}
    try:
        with host_kernels.HostKernels():
            outcome["values"] = jobs.JOBS[job]()
            if settings is not None and "release_policy" in settings:
                outcome["returned_while_idle"] = returned_while_idle()
                outcome["values"] = jobs.JOBS[job]()
    except Exception:
        traceback.print_exc()
    outcome["peak"] = torch.cuda.max_memory_reserved()
    outcome["flushes"] = torch.cuda.memory_stats()["num_alloc_retries"]
    if settings is not None:
        outcome |= tallyalloc.stats("cuda:0")
    return outcome | {"violations": host_kernels.take_violations()}


def fits_under_pytorch(job, limit):
    torch.set_num_threads(1)
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.get_device_properties(0).total_memory)
    try:
        with host_kernels.HostKernels():
            jobs.JOBS[job]()
    except torch.OutOfMemoryError:
        return False
    return True


def run_apart(function, runs):
    """Each in a process of its own, forked from this one, which never starts CUDA."""
    with multiprocessing.get_context("fork").Pool(3, maxtasksperchild=1) as pool:
        # A process that has crashed would otherwise be waited for without end.
        return pool.starmap_async(function, runs, chunksize=1).get(timeout=3600)


def run_launched(names):
    with tempfile.TemporaryDirectory() as folder:
        command = [*support.TALLYALLOC, "run", "--", sys.executable, Path(__file__).resolve(), "--launched", "outcomes"]
        support.run([*command, *(f"--job={name}" for name in names)], cwd=folder)
        return pickle.loads(Path(folder, "outcomes").read_bytes())


def tight_limits(free_runs):
    """Each takes away a quarter of the job's slack, in whole pages. Segments are asked to fit in that only where
    PyTorch's do, and otherwise in what they held."""
    limits = [it["peak"] - (it["peak"] - it["peak_allocated"]) // (8 * MIB) * 2 * MIB for it in free_runs]
    asked = [at for at, it in enumerate(free_runs) if it["settings"]["mode"] == "segments"]
    answers = run_apart(fits_under_pytorch, [(free_runs[at]["job"], limits[at]) for at in asked])
    for at, fits in zip(asked, answers, strict=True):
        limits[at] = limits[at] if fits else free_runs[at]["peak"]
    return limits


def harder_settings(free_run, limit):
    """The limit, and a threshold that the job crosses."""
    threshold = free_run["freed_ever"] // 4 - MIB
    harder = [{"limit": limit}, {"release_threshold": threshold}]
    if free_run["job"] == IDLING_JOB and free_run["settings"]["mode"] == "pages":
        harder.append({"release_threshold": threshold, "release_policy": "adaptive"})
    return [free_run["settings"] | it for it in harder]


def faults_of(outcome, reference):
    settings, values = outcome["settings"] or {}, outcome["values"]
    checks = {
        "it raised an error": values is not None,
        "its results differ from PyTorch's": values is None or values == reference["values"],
        "its results mean nothing": values is None or all(map(math.isfinite, values)) and len(set(values)) > 2,
        "no page moved": settings.get("mode") in (None, "segments") or outcome["pages_moved"] > 0,
        "the timer returned nothing": outcome.get("returned_while_idle", 1) > 0,
        "it passed its limit": outcome["peak"] <= settings.get("limit", math.inf),
        "nothing was released": "release_threshold" not in settings
        or outcome["releases"] > 0 < outcome["returned_ever"],
    }
    faults = [fault for fault, holds in checks.items() if not holds]
    if violations := outcome["violations"]:
        faults.append(f"the stand-in reports {len(violations)} violations, the first of them {violations[0]}")
    return faults


def row_of(outcome):
    settings = dict(outcome["settings"] or {"mode": "PyTorch"})
    words = [settings.pop("mode")]
    if settings.pop("release_policy", None):
        words, settings = [*words, "idle between two runs"], {}
    allocator = " ".join([*words, *(f"{key}={size // MIB}MiB" for key, size in settings.items())])
    digest = hashlib.sha256(repr(outcome["values"]).encode()).hexdigest()[:8]
    returned = outcome["returned_ever"] // MIB if "returned_ever" in outcome else "-"
    figures = outcome["peak"] // MIB, outcome.get("pages_moved", "-"), outcome["flushes"], returned
    return outcome["job"], allocator, digest, *figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", action="append", choices=jobs.JOBS, help="may be repeated; by default all")
    parser.add_argument(
        "--without-fence", action="store_true", help="have every fence pass at once, to show that the run then fails"
    )
    parser.add_argument("--launched", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ.update(support.ON_A_GPU, STAND_IN_MEMORY_MIB="4096")
    if options.without_fence:
        os.environ["STAND_IN_BROKEN"] = "queries"
    _adapter.build_ahead(_toolchain.Torch.of(torch), None)

    names = options.job or list(jobs.JOBS)
    if options.launched:
        options.launched.write_bytes(pickle.dumps(run_apart(run_here, [(job, LAUNCHED) for job in names])))
        return 0
    outcomes = run_apart(run_here, [(job, it) for job in names for it in (None, *({"mode": mode} for mode in MODES))])
    if not options.without_fence:
        ours = [it for it in outcomes if it["settings"] and it["values"]]
        limited = zip(ours, tight_limits(ours), strict=True)
        harder = [(it["job"], each) for it, limit in limited for each in harder_settings(it, limit)]
        outcomes += run_apart(run_here, harder) + run_launched(names)

    columns = "{:23}{:38}{:10}{:>9}{:>13}{:>9}{:>14}"
    print(columns.format("job", "allocator", "results", "peak MiB", "pages moved", "flushes", "returned MiB"))
    failed = False
    for job in names:
        reference, *_ = runs = [it for it in outcomes if it["job"] == job]
        for outcome in runs:
            print(columns.format(*row_of(outcome)))
            for fault in faults_of(outcome, reference):
                print(f"  FAILED: {fault}")
                failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
