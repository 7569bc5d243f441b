"""`tallyalloc run`: the environment that installs tallyalloc in each process, and the wait for the command."""

import contextlib
import os
import resource
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from . import _children, _core, _install, _reports, _settings

_STARTUP = str(Path(__file__).with_name("_startup"))
_CHOICES = ("on", "pluggable", "cpu", "pinned")
_PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
#: Any setting of the user's overrides these.
_DEFAULTS = "lines=on,top=on,oom_reports=tallyalloc-reports"
_SI_KERNEL = 0x80


def environment(choices: Sequence[str], settings: Sequence[str], trace: str | None) -> dict[str, str]:
    """The variables to add. Raises ValueError for what every process would fail on."""
    if "pluggable" in choices and "pinned" in choices:
        raise ValueError("--pinned needs --route adapter")
    if trace is not None:
        settings = [*settings, _settings.as_text({"trace": _trace_pattern(trace)})]
    conf = ",".join(filter(None, [_DEFAULTS, os.environ.get("TALLYALLOC_CONF"), *settings]))
    _settings.apply(conf)
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")])),
        "TALLYALLOC_INSTALL": ",".join(choices) or "on",
        "TALLYALLOC_CONF": conf,
    }


def _trace_pattern(given: str) -> str:
    path = Path(given)
    if not path.name or path.is_dir():
        raise ValueError(f"--trace takes the name of a file, not {given!r}")
    if "%" not in str(path.parent) and not os.access(path.parent, os.W_OK):
        raise ValueError(f"--trace: cannot write to the folder {str(path.parent)!r}")
    if "%p" not in given.replace("%%", ""):
        path = path.with_name(f"{path.stem}.%p{path.suffix}")
    return os.path.join(os.getcwd().replace("%", "%%"), path)


def _claim_rank() -> None:
    """So that the processes which inherit the rank from this one know that they are only its workers."""
    if (number := _core.job_rank()) is not None:
        rank = f"{number} {os.environ.get('LOCAL_RANK', '')}"
        if os.environ.get("TALLYALLOC_RANK_OWNER", "").partition(" ")[2] != rank:
            os.environ["TALLYALLOC_RANK_OWNER"] = f"{os.getpid()} {rank}"


def install_in_this_process() -> None:
    choices = set(filter(None, os.environ.get("TALLYALLOC_INSTALL", "").split(",")))
    if unknown := choices.difference(_CHOICES):
        raise ValueError(f"TALLYALLOC_INSTALL takes {', '.join(_CHOICES)}, not {', '.join(sorted(unknown))}")
    if not choices:
        return
    _core.report_at_exit()
    _claim_rank()
    _children.finish_when_workers_end()
    _install.install(
        route="pluggable" if "pluggable" in choices else "adapter",
        cpu="cpu" in choices or None,
        pinned="pinned" in choices,
    )


def run(command: Sequence[str], variables: Mapping[str, str]) -> int:
    """Gives the command's exit status, or ends by the signal that it ended by."""
    folder = _begin_run()
    try:
        status = _wait_for(command, {**os.environ, **variables, "TALLYALLOC_REPORT": folder})
    except OSError as error:
        print(f"tallyalloc: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
    finally:
        lines, traces = _core.end_run() if folder else (None, [])
    if lines is not None:
        # An interrupt may cut the explanation short, but neither the closing lines nor the status.
        with contextlib.suppress(KeyboardInterrupt):
            if traces:
                signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
            _reports.explain(traces)
        print(lines or "tallyalloc: no process reported any allocation\n", end="", file=sys.stderr, flush=True)
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        _forgo_core_dump()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        signal.raise_signal(-status)
    return status if status >= 0 else 128 - status


def _begin_run() -> str:
    """Gives "" if the processes cannot publish their figures. Each then prints its own as it ends."""
    with contextlib.suppress(ValueError, RuntimeError):
        if _settings.apply("")["top"] == "on":
            return _core.begin_run()
    return ""


def _wait_for(command: Sequence[str], variables: Mapping[str, str]) -> int:
    watched = _PASSED_ON | {signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    # Python ignores these two for itself.
    restored = (signal.SIGPIPE, signal.SIGXFSZ)
    child = os.posix_spawnp(command[0], list(command), variables, setsigmask=mask, setsigdef=restored)
    while True:
        received = signal.sigwaitinfo(watched)
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
        # A key pressed at the terminal has signalled the whole process group already.
        typed = received.si_code == _SI_KERNEL and received.si_signo != signal.SIGHUP
        if received.si_signo != signal.SIGCHLD and not typed:
            os.kill(child, received.si_signo)


def _forgo_core_dump() -> None:
    """The launcher's would overwrite the command's."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
