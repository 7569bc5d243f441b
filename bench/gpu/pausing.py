"""Times a pause and a resume beside torch_memory_saver if that is installed, and a training step that overflows.

Each measurement runs this file in a process of its own, which prints its figures as JSON.
"""

import functools
import importlib.util
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

TENSORS = 64
TENSOR_BYTES = 256 << 20


def seconds(action: Callable[[], object]) -> float:
    import torch

    torch.cuda.synchronize()
    start = time.perf_counter()
    action()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def time_pauses(ours: bool) -> dict[str, Any]:
    import torch

    pauser = importlib.import_module("tallyalloc" if ours else "torch_memory_saver")
    pauser = pauser if ours else pauser.torch_memory_saver
    figures: dict[str, Any] = {"bytes": TENSORS * TENSOR_BYTES}
    for tag, keep in (("kept", True), ("dropped", False)):
        with pauser.region(tag, **{} if ours else {"enable_cpu_backup": keep}):
            tensors = [torch.full([TENSOR_BYTES], it, dtype=torch.uint8, device="cuda") for it in range(TENSORS)]
        pause = functools.partial(pauser.pause, tag, **{"keep": keep} if ours else {})
        rounds, freed = [], []
        for _ in range(3):
            free = torch.cuda.mem_get_info()[0]
            paused = seconds(pause)
            freed.append(torch.cuda.mem_get_info()[0] - free)
            rounds.append([paused, seconds(functools.partial(pauser.resume, tag))])
        figures[f"{tag}_freed_bytes"] = max(freed)
        figures[f"{tag}_pause_s"], figures[f"{tag}_resume_s"] = map(statistics.median, zip(*rounds, strict=True))
        if keep:
            figures["right"] = all(int(it.min()) == int(it.max()) == value for value, it in enumerate(tensors))
        figures["right"] &= max(freed) >= 0.99 * figures["bytes"]
    return figures


def time_overflow() -> dict[str, Any]:
    import tallyalloc
    import torch

    torch.manual_seed(0)
    layers = (it for _ in range(16) for it in (torch.nn.Linear(4096, 4096), torch.nn.GELU()))
    model, batch = torch.nn.Sequential(*layers).cuda(), torch.randn(8192, 4096, device="cuda")
    gradients = []

    def step() -> None:
        model.zero_grad()
        model(batch).square().mean().backward()
        gradients.append(sum(float(it.grad.sum()) for it in model.parameters() if it.grad is not None))

    figures: dict[str, Any] = {"step_s": min(seconds(step) for _ in range(3))}
    tallyalloc.set_flags(limit=int(0.9 * tallyalloc.stats("cuda")["peak_allocated"]), overflow="8GiB")
    tallyalloc.release()
    figures |= {"overflowing_step_s": seconds(step), "bring_back_s": seconds(tallyalloc.bring_back)}
    peak = tallyalloc.stats("cuda")["peak_overflowed"]
    return figures | {"peak_overflowed": peak, "right": peak > 0 and gradients[-1] == gradients[0]}


def measure(deadline: float) -> dict[str, Any]:
    def apart(*words: str) -> Any:
        command = [sys.executable, __file__, *words]
        done = subprocess.run(command, capture_output=True, text=True, timeout=deadline - time.monotonic())
        return json.loads(done.stdout) if done.returncode == 0 else {"right": False, "error": done.stderr[-4000:]}

    runs = {"overflow": apart("overflow", "ours"), "tallyalloc": apart("pauses", "ours")}
    if importlib.util.find_spec("torch_memory_saver") is not None:
        with importlib.import_module("torch_memory_saver").configure_subprocess():
            runs["torch_memory_saver"] = apart("pauses")
    return {"passed": all(it["right"] for it in runs.values()), **runs}


if __name__ == "__main__":
    if "ours" in sys.argv:
        importlib.import_module("tallyalloc").install()
    print(json.dumps(time_pauses("ours" in sys.argv) if sys.argv[1] == "pauses" else time_overflow()))
