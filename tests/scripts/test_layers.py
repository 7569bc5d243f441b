"""scripts/layers.py, which holds the includes to the table of layers."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[2] / "scripts/layers.py"


@pytest.mark.parametrize(
    ("file", "header", "objection"),
    [
        ("allocator/a.cpp", '"backends/backend.h"', None),
        ("backends/cuda/a.cpp", "<cuda.h>", None),
        ("python/a.cpp", "<tallyalloc/tag.h>", None),
        ("accounting/a.cpp", '"allocator/heap/heap.h"', "accounting/ may not include it"),
        ("allocator/a.cpp", '"backends/sim/sim_backend.h"', "allocator/ may not include it"),
        ("allocator/a.cpp", "<tallyalloc/tag.h>", "allocator/ may not include it"),
        ("allocator/a.cpp", "<cuda.h>", "no vendor's header belongs here"),
        ("adapters/include/a.h", '"adapters/bridge.h"', "a public header may include only public ones"),
        ("extras/a.cpp", "<vector>", "extras/ is not in the table of layers"),
    ],
)
def test_an_include_against_the_table_is_named(tmp_path, file, header, objection):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(f"// A file.\n#include {header}\n")
    done = subprocess.run([sys.executable, SCRIPT, file], cwd=tmp_path, capture_output=True, text=True)
    if objection:
        assert done.returncode == 1
        assert done.stdout.startswith(f"{file}:2: ") and done.stdout.endswith(f": {objection}\n")
    else:
        assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.parametrize("lock", ["std::mutex", "std::shared_mutex", "pthread_mutex_t"])
@pytest.mark.parametrize(("file", "status"), [("allocator/a.h", 1), ("adapters/torch/a.h", 1), ("tests/a.h", 0)])
def test_a_lock_that_a_fork_would_miss_is_named(tmp_path, lock, file, status):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(f"// Not a {lock}.\n{lock} lock;\n")
    done = subprocess.run([sys.executable, SCRIPT, file], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == status
    assert [line.partition(": use")[0] for line in done.stdout.splitlines()] == [f"{file}:2: {lock}"] * status
