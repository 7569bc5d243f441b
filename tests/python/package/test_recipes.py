"""Runs the code in docs/recipes.md, after the setup that each recipe takes for granted."""

import json
import os
import re
import sys
import textwrap
from pathlib import Path

from support import LEAVE_GLOO, ON_A_GPU, ROOT, TALLYALLOC, TORCHRUN, python, run

RUN = [*TALLYALLOC, "run", "--cpu", "--"]
SECTIONS = dict(it.split("\n", 1) for it in (ROOT / "docs/recipes.md").read_text().split("\n## ")[1:])


def blocks(title):
    return re.findall(r"```\w+\n(.*?)```", SECTIONS[title], re.DOTALL)


def program(folder, title, before, after=""):
    (folder / "train.py").write_text("\n".join([textwrap.dedent(before), *blocks(title), textwrap.dedent(after)]))
    return folder / "train.py"


def shell(folder, command, **options):
    """Runs it with this build's `tallyalloc`, and this `python`."""
    (folder / "tallyalloc").write_text('#!/bin/sh\nexec python -m tallyalloc "$@"\n')
    (folder / "tallyalloc").chmod(0o755)
    path = os.pathsep.join([str(folder), str(Path(sys.executable).parent), os.environ["PATH"]])
    return run(["sh", "-c", command], cwd=folder, PATH=path, **options)


def test_each_recipe_has_a_test():
    source = Path(__file__).read_text()
    assert [title for title in SECTIONS if f'"{title}"' not in source] == []


def test_out_of_memory(tmp_path):
    (tmp_path / "train.py").write_text("import torch\nx = [torch.empty(8 << 20, device='cuda') for _ in range(9)]")
    [command] = blocks("My job ran out of memory")
    errors = shell(tmp_path, command, status=1, TALLYALLOC_CONF="limit=100MiB", **ON_A_GPU).stderr
    assert "Real demand" in errors and "96.00 MiB in 3 blocks from train.py:2" in errors


def test_leak(tmp_path):
    setup = """\
        import torch
        model, kept, batches = torch.nn.Linear(64, 64), [], torch.ones(10, 16, 64)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        def train_step(batch): kept.append(model(batch)); optimizer.step()
        def evaluate(): kept.append(torch.ones(2048))
    """
    printed = run([*RUN, sys.executable, program(tmp_path, "I have a leak", setup)], cwd=tmp_path).stdout
    assert re.search(r"each step\n.*train.py:4 +Linear +`kept` in `__main__` +40.00 KiB +4.00 KiB\n", printed)
    assert re.search(r"more\n.*train.py:5 .* 8.00 KiB +8.00 KiB\n", printed)


def test_watch(tmp_path):
    job = "import os, sys, torch; kept = torch.ones(1 << 20); print(os.getpid(), flush=True); os.system(sys.argv[1])"
    (tmp_path / "train.py").write_text(job)
    [command] = blocks("Watch a job")
    pid, rows = shell(tmp_path, f"tallyalloc run --cpu -- python train.py '{command}'").stdout.splitlines()
    assert [it["allocated"] for it in json.loads(rows) if it["pid"] == int(pid)] == [4 << 20]


def test_notebook(tmp_path):
    load, release = blocks("Give memory back from a notebook")
    cells = [load, "import torch\nmodel = torch.empty(16 << 20, device='cuda')", "pass"]
    cells += ["import tallyalloc; print(tallyalloc.breakdown())", release]
    code = """
        import sys
        from IPython.core.interactiveshell import InteractiveShell
        for cell in sys.argv[1:]:
            InteractiveShell.instance().run_cell(cell, store_history=True).raise_error()
    """
    printed = run(python(code, *cells), IPYTHONDIR=tmp_path, **ON_A_GPU).stdout
    assert re.findall("tallyalloc: cuda:0: (.*)", printed) == [
        "64.00 MiB allocated (+64.00 MiB), 64.00 MiB reserved (+64.00 MiB)",
        "0.00 B allocated (-64.00 MiB), 0.00 B reserved (-64.00 MiB)",
    ]
    assert re.search(r"<ipython-input-2-\w+>:2 .*64.00 MiB", printed)


def test_trainer(tmp_path):
    setup = """
        import torch, transformers
        class Model(torch.nn.Linear):
            def forward(self, x, labels):
                return {"loss": super().forward(x).square().mean()}
        class Reporter(transformers.TrainerCallback):
            def on_log(self, args, state, control, logs, **_):
                seen.append(dict(logs))
        options = transformers.TrainingArguments("out", max_steps=3, logging_steps=1, report_to=[], save_strategy="no")
        seen, data = [], [{"x": torch.ones(1024), "labels": 0}] * 32
        trainer = transformers.Trainer(Model(1024, 1024), options, train_dataset=data, callbacks=[Reporter()])
    """
    checks = """
        for log in (seen, trainer.state.log_history):
            assert len(log) == 4 and all(12 <= it["memory/allocated_mib"] <= it["memory/reserved_mib"] for it in log)
    """
    run([*RUN, sys.executable, program(tmp_path, "The transformers `Trainer`", setup, checks)], cwd=tmp_path)


def test_lightning(tmp_path):
    setup = """
        import lightning, torch
        class Module(lightning.LightningModule):
            def training_step(self, batch):
                return self.layer(batch).square().mean()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)
        module, loader = Module(), torch.utils.data.DataLoader(torch.ones(3, 1024))
        module.layer = torch.nn.Linear(1024, 1024)
    """
    checks = """
        import csv
        rows = list(csv.DictReader(open("lightning_logs/version_0/metrics.csv")))
        assert len(rows) == 3 and all(8 <= float(it["memory/peak_allocated_mib"]) < 9 for it in rows), rows
    """
    run([*RUN, sys.executable, program(tmp_path, "Lightning", setup, checks)], cwd=tmp_path)


def test_data_loader(tmp_path):
    job = program(tmp_path, "`DataLoader`", "import torch; dataset = torch.ones(1024, 1024)")
    assert int(run([sys.executable, job], **ON_A_GPU).stdout) >= 1 << 20


def test_compile(tmp_path):
    # This back end traces as the default one does, and needs no compiler.
    setup = """
        import functools, torch
        torch.compile = functools.partial(torch.compile, backend="aot_eager")
        model, batch = torch.nn.Linear(64, 256), torch.ones(16, 64)
    """
    printed = run([*RUN, sys.executable, program(tmp_path, "`torch.compile`", setup)], cwd=tmp_path).stdout
    assert re.search(r"cpu:0 +forward .*train.py:\d+ .*16.00 KiB", printed)


def test_fsdp(tmp_path):
    setup = """
        import torch
        from torch.distributed.fsdp import fully_shard
        torch.distributed.init_process_group("gloo")
        model = fully_shard(torch.nn.Linear(1024, 1024, bias=False))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model(torch.ones(1024)).sum().backward()
        extra = torch.ones(torch.distributed.get_rank() << 23)
    """
    job = program(tmp_path, "FSDP", setup, LEAVE_GLOO)
    printed = run([*RUN, *TORCHRUN, job], cwd=tmp_path, GLOO_SOCKET_IFNAME="lo").stdout
    assert len(re.findall(r"parameters .* 2\.00 MiB", printed)) == 1 and "32.00 MiB" in printed


def test_regions(tmp_path):
    setup = """\
        import torch, tallyalloc
        expected = torch.arange(8 << 20)
        def load_weights(): return expected.cuda()
        def make_cache(): return torch.empty(8 << 20, device="cuda")
        def train(): print(torch.cuda.mem_get_info()[1] - torch.cuda.mem_get_info()[0])
    """
    check = "print(torch.equal(weights.cpu(), expected))"
    job = program(tmp_path, "Regions in place of torch_memory_saver", setup, check)
    assert run([*TALLYALLOC, "run", "--", sys.executable, job], cwd=tmp_path, **ON_A_GPU).stdout == "0\nTrue\n"


def fake_program(folder, name, body):
    (folder / name).write_text(f"#!/bin/sh\n{body}\n")
    (folder / name).chmod(0o755)


def test_slurm(tmp_path):
    fake_program(tmp_path, "srun", 'SLURM_PROCID=1 "$@"; SLURM_PROCID=0 "$@"')
    (tmp_path / "train.py").write_text("import torch; torch.empty(1 << 30, device='cuda')")
    [command] = blocks("SLURM")
    assert "This is rank 1" in shell(tmp_path, command, SLURM_JOB_ID=7, **ON_A_GPU).stdout
    assert (tmp_path / "job.html").exists()


def test_kubernetes(tmp_path):
    (tmp_path / "metrics").mkdir()
    (tmp_path / "train.py").write_text("import os, sys, torch; kept = torch.ones(1 << 20); os.system(sys.argv[1])")
    [command] = blocks("Kubernetes")
    shell(tmp_path, f"tallyalloc run --cpu -- python train.py '{command}'")
    assert re.search(r"tallyalloc_allocated_bytes\{.*\} 4194304", (tmp_path / "metrics/tallyalloc.prom").read_text())


def test_accelerate(tmp_path):
    (tmp_path / "train.py").write_text("import torch; torch.empty(1 << 20, device='cuda')")
    [command] = blocks("accelerate")
    assert "cuda:0: peak 4.00 MiB" in shell(tmp_path, command, HF_HOME=tmp_path, **ON_A_GPU).stderr


def test_sharing(tmp_path):
    job = "import torch; torch.empty(250 << 20, device='cuda'); print(torch.cuda.mem_get_info()[0] >> 20)"
    (tmp_path / "train.py").write_text(job)
    [command] = blocks("Sharing a GPU")
    result = shell(tmp_path, command, **ON_A_GPU)
    assert int(result.stdout) >= 256 and "given back for others" in result.stderr
