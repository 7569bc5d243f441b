"""Trains a real model on the stand-in with pauses between its steps, and with one batch too large for the device.
It also runs examples/taking_turns.py, with its pauses and without.

It prints each run's losses and figures as JSON, for test_real_jobs.py.
"""

import contextlib
import io
import json
import os
import runpy

import run  # isort: skip  # It puts this build on the path.
import host_kernels
import jobs
import support
import tallyalloc
import torch


def train(how, memory_mib):
    os.environ.update(support.ON_A_GPU, STAND_IN_MEMORY_MIB=str(memory_mib))
    torch.set_num_threads(1)
    if how != "pytorch":
        support.install_as_run_does(overflow="1GiB" if how == "overflow" else "off")
    region = tallyalloc.region if how == "paused" else contextlib.nullcontext
    outcome = {"losses": [], "moved": 0, "held_in_pauses": 0}
    with host_kernels.HostKernels(), contextlib.suppress(torch.OutOfMemoryError):
        with region("model"):
            model = jobs.language_model().cuda().train()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        # The long batch comes first, so that the optimizer's state is made while the device is full.
        for tokens in jobs.batches([160, 16, 24, 16]):
            with region("steps"):
                loss = model(input_ids=tokens.cuda(), labels=tokens.cuda(), use_cache=False).loss
                loss.backward(retain_graph=True)
                optimizer.step()
                optimizer.zero_grad()
            outcome["losses"].append(loss.item())
            del loss
            if how == "paused":
                outcome["moved"] += tallyalloc.pause("model") + tallyalloc.pause()
                outcome["held_in_pauses"] += memory_mib * support.MIB - torch.cuda.mem_get_info()[0]
                tallyalloc.resume()
            elif how == "overflow":
                outcome["moved"] += tallyalloc.bring_back()
    outcome["on_host"] = host_kernels.pinned_bytes()
    return outcome | {"violations": host_kernels.take_violations()}


def take_turns(pauses):
    os.environ.update(support.ON_A_GPU, STAND_IN_MEMORY_MIB="4096")
    torch.set_num_threads(1)
    support.install_as_run_does()
    if not pauses:
        tallyalloc.pause = tallyalloc.resume = lambda *_, **__: 0
    with host_kernels.HostKernels(), contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(support.ROOT / "examples/taking_turns.py"), run_name="__main__")
    assert host_kernels.take_violations() == []
    return printed.getvalue()


def pause_after_a_step():
    os.environ.update(support.ON_A_GPU, STAND_IN_MEMORY_MIB="4096")
    torch.set_num_threads(1)
    support.install_as_run_does()
    with host_kernels.HostKernels():
        model = jobs.language_model(hidden_size=512, intermediate_size=2048).cuda().train()
        optimizer = torch.optim.AdamW(model.parameters())
        (tokens,) = jobs.batches([32])
        # The logits and the cache stay, among the gradients.
        output = model(input_ids=tokens.cuda(), labels=tokens.cuda())
        output.loss.backward()
        optimizer.step()
    # What was idle anyway does not count as given back.
    torch.cuda.empty_cache()
    before = torch.cuda.mem_get_info()[0]
    tallyalloc.pause(model, optimizer)
    return {"bytes": 4 * sum(it.nbytes for it in model.parameters()), "back": torch.cuda.mem_get_info()[0] - before}


if __name__ == "__main__":
    runs = {"pytorch": 4096, "paused": 4096, "overflow": 64, "too_small": 64}
    run._adapter.build_ahead(run._toolchain.Torch.of(torch), None)
    found = dict(zip(runs, run.run_apart(train, runs.items()), strict=True))
    found["turns"] = list(run.run_apart(take_turns, [(True,), (False,)]))
    (found["after a step"],) = run.run_apart(pause_after_a_step, [()])
    print(json.dumps(found))
