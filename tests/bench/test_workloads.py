"""Real training on the CPU gives the same bits with tallyalloc as without it."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ROOT, python, run

sys.path.insert(0, str(ROOT / "bench/gpu"))
import live  # noqa: E402


def both(command_for, **variables):
    def one(allocator):
        return run(command_for(allocator), OMP_NUM_THREADS=2, OMP_WAIT_POLICY="passive", **variables).stdout

    with ThreadPoolExecutor(2) as pool:
        return pool.map(one, ("torch-native", "tallyalloc"))


@pytest.fixture(scope="module")
def runs():
    # Frequent releases make pages come and go under the job.
    printed = both(
        lambda allocator: [sys.executable, live.MEASURE, allocator, *live.WORKLOADS],
        TINY=1,
        TALLYALLOC_CONF="release_threshold=64MiB",
    )
    lines = [json.loads(line) for text in printed for line in text.splitlines()]
    return {name: [line for line in lines if line["workload"] == name] for name in live.WORKLOADS}


@pytest.mark.parametrize("name", live.WORKLOADS)
def test_losses_are_identical(runs, name):
    native, ours = runs[name]
    assert native["losses"] == ours["losses"] and len(set(ours["losses"])) > 1
    assert ours["peak_requested_bytes"] > 0


def test_losses_are_identical_with_forked_workers():
    code = """
        import sys, tallyalloc, torch
        if sys.argv[1] == "tallyalloc":
            tallyalloc.install(cpu=True, release_threshold="8MiB")

        class Images(torch.utils.data.Dataset):
            def __init__(self):
                self.scratch = torch.zeros(3, 64, 64)

            def __len__(self):
                return 96

            # Each worker writes to memory that it inherited.
            def __getitem__(self, index):
                return self.scratch.add_(torch.randn(3, 64, 64)).clone()

        torch.manual_seed(0)
        images = Images()
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 16, 3), torch.nn.ReLU(), torch.nn.Conv2d(16, 1, 3))
        optimizer = torch.optim.Adam(model.parameters())
        for epoch in range(2):
            for batch in torch.utils.data.DataLoader(images, 16, num_workers=2, multiprocessing_context="fork"):
                loss = model(batch).square().mean()
                loss.backward()
                optimizer.step()
                print(loss.item())
        assert not images.scratch.any()
    """
    native, ours = both(lambda allocator: python(code, allocator))
    assert native == ours and len(set(ours.split())) == 12


def test_the_live_comparison_holds_runs_to_the_targets():
    def judged(workload="sft_varlen", **ours):
        native = {"allocator": "torch-native", "losses": [2.0, 1.0], "second_half_seconds": 10.0}
        native |= {"peak_requested_bytes": 970, "peak_reserved_bytes": 1000}
        return live.judge(workload, [native, native | {"allocator": "tallyalloc"} | ours])

    assert judged(losses=[2.0, 1.0009])["passed"] and judged("fsdp_sharded", peak_reserved_bytes=1010)["passed"]
    for worse in ({"losses": [2.0, 1.002]}, {"losses": [2.0, float("nan")]}, {"peak_reserved_bytes": 1010}):
        assert not judged(**worse)["passed"]
    assert live.summary({"a": judged(second_half_seconds=10.2), "b": judged()})["passed"]
    assert not live.summary({"a": judged(second_half_seconds=10.4), "b": judged()})["passed"]
