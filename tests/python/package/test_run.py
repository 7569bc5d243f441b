"""`tallyalloc run`."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import textwrap

import pytest
from support import LEAVE_GLOO, MIB, ON_A_GPU, TALLYALLOC, TORCHRUN, python, run

RUN = [*TALLYALLOC, "run"]
LINE = re.compile(r"tallyalloc: process (\d+)(?: \(rank (\d+)\))?, (\S+): (.*)")


@pytest.fixture(scope="module", autouse=True)
def adapter():
    run([*TALLYALLOC, "build-adapter"])


def script(folder, code):
    (folder / "job.py").write_text(textwrap.dedent(code))
    return folder / "job.py"


def replayed(trace):
    return json.loads(run([*TALLYALLOC, "replay", "--json", trace]).stdout)


def start(command, **variables):
    """Gives a running launcher, once its command has printed a line."""
    process = subprocess.Popen(
        command,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    assert process.stdout.readline() == "ready\n", process.stderr.read()
    return process


def test_importing_the_package_loads_neither_torch_nor_a_driver():
    code = "import sys, tallyalloc; print('torch' in sys.modules, 'libcuda' in open('/proc/self/maps').read())"
    assert run(python(code), LD_LIBRARY_PATH=ON_A_GPU["LD_LIBRARY_PATH"]).stdout == "False False\n"


def test_a_process_without_torch_imports_nothing_and_keeps_its_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = True\n")
    code = "import sys, sitecustomize; print(sitecustomize.MINE, sorted(sys.modules), sys.path)"
    path = os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])
    alone = run(python(code), PYTHONPATH=path).stdout
    result = run([*RUN, "--", *python(code)], PYTHONPATH=path)
    assert result.stdout.replace("'__future__', ", "") == alone.replace("'__future__', ", "") and alone.startswith(
        "True"
    )
    assert result.stderr == "tallyalloc: no process reported any allocation\n"


def test_arguments_and_the_status_pass_unchanged():
    words = ["--conf", "a b", "$HOME;", "--", ""]
    result = run([*RUN, "--", *python("import sys; print(sys.argv[1:]); sys.exit(7)", *words)], status=7)
    assert result.stdout == f"{words}\n"
    run([*RUN, "sh", "-c", "kill -KILL $$"], status=-signal.SIGKILL)
    assert "cannot run 'no-such-program': No such file" in run([*RUN, "--", "no-such-program"], status=127).stderr


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "takes either a command"),
        (["--env", "true"], "takes either a command"),
        (["--conf", "mod=pages", "true"], "did you mean 'mode'"),
        (["--trace", "no/such/folder.csv", "true"], "cannot write to the folder 'no/such'"),
        (["--trace", "a,b.csv", "true"], "cannot contain a comma"),
        (["--trace", ".", "true"], "takes the name of a file"),
        (["--route", "pluggable", "--pinned", "true"], "--pinned needs --route adapter"),
    ],
)
def test_bad_usage_is_named_before_anything_runs(arguments, complaint):
    assert complaint in run([*RUN, *arguments], status=2).stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
def test_a_signal_is_passed_on(number):
    code = f"""
        import signal, sys
        signal.pthread_sigmask(signal.SIG_BLOCK, {{{number}}})
        print("ready", flush=True)
        sys.exit(40 + signal.sigwait({{{number}}}))
    """
    launcher = start([*RUN, "--", *python(code)])
    launcher.send_signal(number)
    assert launcher.wait() == 40 + number


def test_a_typed_interrupt_arrives_once():
    code = """
        import signal, sys
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        print("ready", flush=True)
        signal.sigwait({signal.SIGINT})
        sys.exit(2 if signal.sigtimedwait({signal.SIGINT}, 0.5) else 1)
    """
    launcher, terminal = pty.fork()
    if launcher == 0:
        os.execv(sys.executable, [*RUN, "--", *python(code)])
    assert os.read(terminal, 5) == b"ready"
    os.write(terminal, b"\x03")
    assert os.waitstatus_to_exitcode(os.waitpid(launcher, 0)[1]) == 1


def test_the_report_survives_out_of_memory_and_the_jobs_own_resets(tmp_path):
    code = """
        import importlib.util
        importlib.util.find_spec("torch")
        import torch
        torch.empty(39 << 20, dtype=torch.uint8, device="cuda")
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.reset_accumulated_memory_stats()
        torch.empty(1 << 30, device="cuda")
    """
    errors = run([*RUN, "--", *python(code)], status=1, cwd=tmp_path, **ON_A_GPU).stderr
    assert "torch.OutOfMemoryError" in errors
    assert LINE.fullmatch(errors.splitlines()[-1]).group(3, 4) == (
        "cuda:0",
        "peak 39.00 MiB of 40.00 MiB reserved, efficiency 97.5%, 1 release, 1 out-of-memory error",
    )


def test_the_report_and_the_trace_survive_sigterm_in_a_busy_job(tmp_path):
    code = """
        import torch
        kept = torch.empty(8 << 20, dtype=torch.uint8, device="cuda")
        print("ready", flush=True)
        while True:
            torch.empty(1, device="cuda")
    """
    launcher = start([*RUN, "--trace", str(tmp_path / "job.csv"), "--", *python(code)], **ON_A_GPU)
    # As under a scheduler, which signals every process: the job gets it more than once.
    for _ in range(20):
        os.killpg(launcher.pid, signal.SIGTERM)
    assert launcher.wait() == -signal.SIGTERM
    pid, _, device, figures = LINE.fullmatch(launcher.stderr.read().strip()).groups()
    assert device == "cuda:0" and figures.startswith("peak 8.00 MiB")
    assert replayed(tmp_path / f"job.{pid}.csv")["peak_live_bytes"] >= 8 * MIB


def test_two_ranks_of_torchrun_train_on_gloo(tmp_path):
    job = f"""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512, bias=False))
        model(torch.full((1, 512), float(dist.get_rank() + 1))).sum().backward()
        assert torch.equal(model.module.weight.grad, torch.full((512, 512), 1.5))
        {LEAVE_GLOO}
    """
    command = [*RUN, "--cpu", "--trace", "rank%r-%p.csv", "--", *TORCHRUN, script(tmp_path, job)]
    lines = LINE.findall(run(command, cwd=tmp_path, GLOO_SOCKET_IFNAME="lo").stderr)
    assert sorted((rank, device) for _, rank, device, _ in lines) == [("0", "cpu:0"), ("1", "cpu:0")]
    for pid, rank, _, figures in lines:
        peak = replayed(tmp_path / f"rank{rank}-{pid}.csv")["peak_live_bytes"]
        assert peak > 2 * MIB and figures.startswith(f"peak {peak / MIB:.2f} MiB")


def test_variables_alone_reach_workers_of_every_start_method(tmp_path):
    job = """
        import multiprocessing

        def work(size):
            import torch
            torch.empty(size << 20, dtype=torch.uint8, device="cuda")

        if __name__ == "__main__":
            import torch
            for size, method in ((2, "fork"), (4, "spawn"), (6, "forkserver")):
                worker = multiprocessing.get_context(method).Process(target=work, args=(size,))
                worker.start()
                worker.join()
    """
    exports = run([*RUN, "--env", "--conf", f"trace={tmp_path}/it's $HOME.%p"]).stdout
    errors = run(["sh", "-c", f'{exports}exec "$@"', "sh", sys.executable, script(tmp_path, job)], **ON_A_GPU).stderr
    lines = LINE.findall(errors)
    assert [figures.split()[1] for *_, figures in lines] == ["2.00", "4.00", "6.00"]
    assert [replayed(tmp_path / f"it's $HOME.{pid}")["frees"] for pid, *_ in lines] == [1, 1, 1]
