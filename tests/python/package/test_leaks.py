"""What the first lines of the report say of real programs that leak."""

import re
import sys
from pathlib import Path

import pytest
from support import ON_A_GPU, STAND_IN, TALLYALLOC, python, run

RATE = r"[\d.]+ [KMG]iB a (step|second)"


def report_of(job, folder, *options, **variables):
    command = [*TALLYALLOC, "run", *options, "--", sys.executable, Path(__file__).with_name("leaks.py"), job]
    result = run(command, status=1, cwd=folder, **variables)
    lines = result.stderr.partition("ran out of memory. Its trace is")[2].splitlines()[1:]
    return "\n".join(lines[:5]), result.stdout


@pytest.mark.parametrize(
    ("job", "holder", "keeper"),
    [
        (
            "missing_no_grad",
            r"layer\.\*\..* via transformers/",
            "`embeddings` in `missing_no_grad`, through an autograd",
        ),
        ("total_of_losses", "via transformers/", "`total` in `total_of_losses`, through an autograd graph"),
        (
            "forgotten_hook",
            r"in Linear \(cls.predictions.decoder\) via transformers/",
            "`Probe.outputs['x']` in `model.cls",
        ),
        ("logits_in_evaluate", "via transformers/trainer_pt_utils.py", "`all_preds.tensors"),
        ("metric_never_reset", r"leaks.py:\d+", "`metric.predictions` in `metric_never_reset`"),
    ],
)
def test_the_first_five_lines_name_the_holder_its_rate_and_what_keeps_it(job, holder, keeper, tmp_path):
    lines, _ = report_of(job, tmp_path, "--cpu", "--conf", "limit=64MiB")
    assert re.match(f"Leak: .*{holder}.* at {RATE}", lines), lines
    assert keeper in lines and "To stop it" in lines, lines


def test_a_library_that_leaks_outside_the_allocator(tmp_path):
    machine = ON_A_GPU | {"STAND_IN_MEMORY_MIB": 160, "LD_LIBRARY_PATH": f"{STAND_IN}:{STAND_IN}/nvml"}
    lines, _ = report_of("library_leaks", tmp_path, **machine)
    assert re.match(
        f"Leak: the memory outside tallyalloc .* at {RATE}. It is kept by a library in this process\\.", lines
    )
    assert "cudaMalloc" in lines


@pytest.mark.parametrize("job", ["healthy", "cache_that_fills"])
def test_these_are_not_called_leaks(job, tmp_path):
    lines, printed = report_of(job, tmp_path, "--cpu", "--conf", "limit=64MiB")
    assert "a request for" in lines and "Leak" not in lines and "Growing" not in lines and "CUDA" not in lines, lines
    assert printed == "Nothing has been growing, after 60 steps.\n"


def test_a_loop_with_no_optimizer(tmp_path):
    job = """
        import torch
        model, embeddings = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4))), []
        while True:
            embeddings.append(model(torch.ones(256, 256)).mean(0))
    """
    errors = run(
        [*TALLYALLOC, "run", "--cpu", "--conf", "limit=200MiB", "--", *python(job)], status=1, cwd=tmp_path
    ).stderr
    assert re.search(r"Growing: <string>:5 in Linear \(\*\), .* kept by `embeddings` in `__main__`, through an", errors)
