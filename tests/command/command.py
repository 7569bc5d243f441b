"""The tallyalloc command, for the test_*.py files."""

import csv
import json
import os
import subprocess
from pathlib import Path

BUILD = Path(os.environ["TALLY_BUILD"]).resolve()
TRACES = Path(__file__).resolve().parents[2] / "bench" / "traces"
HEADER = "time_us,op,id,size,stream\n"
MIB = 1 << 20

# No test is to find a real GPU, or the settings of whoever runs it.
ENVIRONMENT = {k: v for k, v in os.environ.items() if k not in ("TALLYALLOC_CONF", "LD_PRELOAD", "LD_LIBRARY_PATH")}
ENVIRONMENT["CUDA_VISIBLE_DEVICES"] = ""


def run(*arguments, stdin=b"", cwd=None, **environment):
    done = subprocess.run(
        [BUILD / "bin" / "tallyalloc", *arguments],
        input=stdin.encode() if isinstance(stdin, str) else stdin,
        capture_output=True,
        cwd=cwd,
        env=ENVIRONMENT | {key: str(value) for key, value in environment.items()},
        check=False,
    )
    done.stdout, done.stderr = done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")
    return done


def output(*arguments, **options):
    done = run(*arguments, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def refusal(*arguments, status=2, **options):
    done = run(*arguments, **options)
    assert (done.returncode, done.stdout) == (status, "")
    return done.stderr


def compare(trace, allocators, *arguments, **options):
    return json.loads(output("compare", trace, "--allocators", allocators, "--json", *arguments, **options))


def rows(text):
    return list(csv.DictReader(line for line in text.splitlines() if not line.startswith("#")))


def requests(*events):
    """A trace from sizes in MiB, which allocate, and "-N", which frees the Nth allocation. (size, stream) is a size."""
    lines, count = [], 0
    for event in events:
        if isinstance(event, str):
            lines.append(f"0,free,{event[1:]},,\n")
        else:
            size, stream = event if isinstance(event, tuple) else (event, 0)
            count += 1
            lines.append(f"0,alloc,{count},{int(size * MIB)},{stream}\n")
    return HEADER + "".join(lines)


def page_data(path):
    return json.loads(path.read_text().split('<script id="data" type="application/json">')[1].split("</script>")[0])
