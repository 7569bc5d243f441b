"""Turns the traces that processes have saved after running out of memory into a page and a verdict."""

import atexit
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from . import _core, _keepers

NATIVE = Path(__file__).parent / "bin" / "tallyalloc"
_PATIENCE = 120


def explain(traces: Sequence[bytes]) -> None:
    """Prints one verdict for all of them on standard error. A failure is printed too, and changes nothing else."""
    existing = sorted((Path(os.fsdecode(it)) for it in traces if os.path.exists(it)), key=os.path.getmtime)
    if not existing:
        return
    first, page = existing[0], existing[0].with_suffix(".html")
    who = "a process ran out of memory. Its" if len(existing) == 1 else f"{len(existing)} processes ran out. The first"
    print(f"tallyalloc: {who} trace is {first}", file=sys.stderr, flush=True)
    try:
        written = _write_page(existing, page)
    except (OSError, subprocess.TimeoutExpired) as error:
        print(f"tallyalloc: cannot explain it: {error}", file=sys.stderr)
    else:
        if written:
            print(f"tallyalloc: the report is {page}", file=sys.stderr, flush=True)


def _write_page(traces: Sequence[Path], page: Path) -> bool:
    """Nobody has asked for a file of this name, so a link that has it is replaced and not followed."""
    # The job's settings and preloaded libraries are not for the simulation.
    variables = {name: value for name, value in os.environ.items() if name not in ("TALLYALLOC_CONF", "LD_PRELOAD")}
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=page.parent) as folder:
        unfinished = Path(folder, page.name)
        command = [NATIVE, "explain", "--html", unfinished, *traces]
        if subprocess.run([str(it) for it in command], env=variables, stdout=2, timeout=_PATIENCE).returncode != 0:
            return False
        unfinished.replace(page)
    return True


@functools.cache
def explain_at_exit() -> None:
    """For a process whose launcher will not."""
    atexit.register(lambda: explain(_core.take_failure_traces()))
    _keepers.search_at_failures()
