"""Runs seeded programs under PyTorch's two allocators and tallyalloc, and looks for differences.

A program that is right under PyTorch's default allocator must be right under the defaults of `tallyalloc run`: the same
bytes, no error, no misuse of the driver, and no wait where PyTorch has none. A failure is shrunk, and printed.
"""

import argparse
import faulthandler
import json
import os
import pickle
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple

sys.path[1:1] = [str(Path(__file__).parents[1]), str(Path(__file__).parents[1] / "under_torch")]
import support  # noqa: E402

support.use_this_build()

import habits  # noqa: E402
import rig  # noqa: E402
import writer  # noqa: E402

MACHINE = {
    "STAND_IN_DEVICES": "2",
    "STAND_IN_MEMORY_MIB": "3072",
    "STAND_IN_GRAPHS_KEEP_PAGES": "1",
    "STAND_IN_FREE_PROTECTS_WORK": "1",
}


class Outcome(NamedTuple):
    #: What went wrong, or "".
    fault: str
    #: The steps that have blocked on unfinished work.
    waits: frozenset = frozenset()
    #: Of tallyalloc, to show what the programs reach.
    counts: dict | None = None


def execute(steps, allocator, segments):
    if allocator == "expandable" or segments:
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:{allocator == 'expandable'}"
    if allocator == "tallyalloc":
        support.install_as_run_does()
    warnings.simplefilter("ignore")
    names, waits = {}, set()
    exec("from prelude import *", names)
    for number, step in enumerate([*steps, writer.Step("synchronize()", True)]):
        before = 0 if rig.REAL_GPU else rig.driver.blocking_calls()
        try:
            exec(step.text, names)
        except Exception as error:
            return Outcome(f"error: `{step.text}` raised {traceback.format_exception_only(error)[0].strip()}")
        if rig.REAL_GPU:
            continue
        if misuse := rig.driver.take_violations().decode():
            return Outcome(f"{misuse.splitlines()[0]}, at `{step.text}`")
        if rig.driver.blocking_calls() > before:
            waits.add(number)
    if wrong := names["wrong_bytes"]():
        return Outcome(f"data: {wrong} samples have other bytes")
    ledger = rig.ledger() if allocator == "tallyalloc" else None
    counts = ledger and {"pages moved": ledger.pages_moved, "releases": ledger.releases} | names["given"]
    return Outcome("", frozenset(waits), counts)


def in_a_process(steps, allocator, segments, variables=None):
    with tempfile.TemporaryFile() as result, tempfile.TemporaryFile() as output, tempfile.NamedTemporaryFile() as gpu:
        if (child := os.fork()) == 0:
            try:
                os.dup2(output.fileno(), 2)
                faulthandler.dump_traceback_later(120, exit=True)
                os.environ.update(MACHINE | {"STAND_IN_SHARED_DEVICE": gpu.name} | (variables or {}))
                pickle.dump(execute(steps, allocator, segments), result)
                result.flush()
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        result.seek(0)
        output.seek(0)
        if status != 0:
            return Outcome(f"crash: status {status}\n{output.read().decode(errors='replace')[-2000:]}")
        return pickle.load(result)


def difference(plan, variables, tally):
    """What is wrong under tallyalloc alone, or "". `variables` are set only for it."""
    steps = writer.write(plan.wishes)
    native, expandable = (in_a_process(steps, it, plan.segments) for it in ("native", "expandable"))
    tally["programs"] += 1
    if native.fault:
        tally["wrong under PyTorch"] += 1
        return ""
    tally["right under both of PyTorch's allocators"] += not expandable.fault
    tally["with pauses"] += plan.pauses
    # A graph that held on to its physical pages could not outlive a pause.
    for_pauses = {"STAND_IN_GRAPHS_KEEP_PAGES": "0"} if plan.pauses else {}
    ours = in_a_process(steps, "tallyalloc", plan.segments, variables | for_pauses)
    tally.update(ours.counts or {})
    for number in sorted(ours.waits - native.waits - expandable.waits):
        if number < len(steps) and not steps[number].may_wait:
            return f"wait: `{steps[number].text}` waits for the device, which it does not under PyTorch"
    return ours.fault


def simpler_lists(wishes, chunk):
    for at in range(0, len(wishes), chunk):
        yield wishes[:at] + wishes[at + chunk :]
    for at, wish in enumerate(wishes if chunk == 1 else ()):
        for inner in range(len(wish.body) if len(wish.body) > 1 else 0):
            yield (*wishes[:at], wish._replace(body=wish.body[:inner] + wish.body[inner + 1 :]), *wishes[at + 1 :])


def shrink(plan, fault, variables):
    """Drops wishes for as long as a fault of the same kind is left."""
    chunk = len(plan.wishes)
    while chunk > 0:
        for wishes in simpler_lists(plan.wishes, chunk):
            found = difference(plan._replace(wishes=wishes), variables, Counter())
            if found.partition(":")[0] == fault.partition(":")[0]:
                plan, fault = plan._replace(wishes=wishes), found
                break
        else:
            chunk //= 2
    return plan, fault


def listing(seed, plan, fault):
    setting = ["# Run with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:False."] if plan.segments else []
    lines = [f"# Seed {seed}: " + fault.replace("\n", "\n# "), *setting, "from prelude import *", ""]
    return "\n".join(lines + [it.text for it in writer.write(plan.wishes)] + ["synchronize()"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=60)
    parser.add_argument("--first-seed", type=int, default=1)
    parser.add_argument("--seconds", type=float, help="begin no program after this long")
    parser.add_argument("--keep-going", action="store_true", help="name every failing seed, and shrink none")
    parser.add_argument("--broken", help="a fault of the stand-in, for tallyalloc alone: shows that the test can fail")
    parser.add_argument("--json", type=Path, help="write the counts here")
    arguments = parser.parse_args()
    variables = {"STAND_IN_BROKEN": arguments.broken} if arguments.broken else {}
    rig.load_adapter()
    tally, start = Counter(differences=0), time.monotonic()
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.programs):
        if arguments.seconds and time.monotonic() - start > arguments.seconds:
            break
        plan = habits.plan(seed)
        if not (fault := difference(plan, variables, tally)):
            continue
        tally["differences"] += 1
        if arguments.keep_going:
            print(f"Seed {seed}: {' '.join(fault.split())[:200]}", flush=True)
            continue
        # On a GPU each try starts three contexts, and a race need not come again.
        print(listing(seed, *((plan, fault) if rig.REAL_GPU else shrink(plan, fault, variables))), flush=True)
        break
    print("# " + ", ".join(f"{name}: {count}" for name, count in tally.items()))
    if arguments.json:
        arguments.json.write_text(json.dumps(tally))
    # A writer whose programs PyTorch cannot run would test nothing.
    return int(tally["differences"] > 0 or tally["wrong under PyTorch"] > tally["programs"] // 10)


if __name__ == "__main__":
    sys.exit(main())
