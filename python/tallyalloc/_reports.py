"""Turns the trace that a process has saved after running out of memory into a page and a verdict."""

import atexit
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from . import _core

NATIVE = Path(__file__).parent / "bin" / "tallyalloc"
#: Each takes seconds, and the ranks of a job tend to run out for the same reason.
_MOST_PAGES = 8
_PATIENCE = 120


def explain(traces: Sequence[bytes]) -> None:
    """Prints on standard error. A failure is printed too, and changes nothing else."""
    existing = sorted((Path(os.fsdecode(it)) for it in traces if os.path.exists(it)), key=os.path.getmtime)
    for trace in existing[_MOST_PAGES:]:
        print(f"tallyalloc: another process ran out of memory; run `tallyalloc explain` on {trace}", file=sys.stderr)
    for trace in existing[:_MOST_PAGES]:
        page = trace.with_suffix(".html")
        print(f"tallyalloc: a process ran out of memory. Its trace is {trace}", file=sys.stderr, flush=True)
        try:
            written = _write_page(trace, page)
        except (OSError, subprocess.TimeoutExpired) as error:
            print(f"tallyalloc: cannot explain it: {error}", file=sys.stderr)
        else:
            if written:
                print(f"tallyalloc: the report is {page}", file=sys.stderr, flush=True)


def _write_page(trace: Path, page: Path) -> bool:
    """Nobody has asked for a file of this name, so a link that has it is replaced and not followed."""
    # The job's settings and preloaded libraries are not for the simulation.
    variables = {name: value for name, value in os.environ.items() if name not in ("TALLYALLOC_CONF", "LD_PRELOAD")}
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=page.parent) as folder:
        unfinished = Path(folder, page.name)
        command = [NATIVE, "explain", "--html", unfinished, trace]
        if subprocess.run([str(it) for it in command], env=variables, stdout=2, timeout=_PATIENCE).returncode != 0:
            return False
        unfinished.replace(page)
    return True


@functools.cache
def explain_at_exit() -> None:
    """For a process whose launcher will not."""
    atexit.register(lambda: explain([_core.take_failure_trace()]))
