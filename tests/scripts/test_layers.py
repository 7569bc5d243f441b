"""scripts/layers.py, which holds the code to the tables of layers and ownership."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[2] / "scripts/layers.py"


def check(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return subprocess.run([sys.executable, SCRIPT, *files], cwd=folder, capture_output=True, text=True)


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
        ("command/a.cpp", '"traces/readers/trace.h"', None),
        ("allocator/a.cpp", '"traces/recorder.h"', "allocator/ may not include it"),
        ("process/a.cpp", '"adapters/bridge.h"', "process/ may not include it"),
        ("command/a.cpp", '"bench/micro/script.h"', "command/ may not include it"),
        ("examples/a.cpp", '"allocator/allocator.h"', "examples/ may not include it"),
        ("base/a.h", '"accounting/tally.h"', "base/ may not include it"),
        ("allocator/device/a.h", '"allocator/sharing/exports.h"', None),
        ("allocator/a.h", '"allocator/device/request.h"', None),
        ("allocator/heap/a.h", '"allocator/streams/fences.h"', "allocator/heap/ may not include it"),
        ("allocator/sharing/a.h", '"allocator/device/request.h"', "allocator/sharing/ may not include it"),
        ("allocator/device/a.h", '"allocator/settings.h"', "allocator/device/ may not include it"),
        ("allocator/misc/a.h", '"allocator/heap/heap.h"', "allocator/misc/ is not in the table of layers"),
        ("extras/a.cpp", "<vector>", "extras/ is not in the table of layers"),
    ],
)
def test_an_include_against_the_table_is_named(tmp_path, file, header, objection):
    done = check(tmp_path, {file: f"// A file.\n#include {header}\n"})
    if objection:
        assert done.returncode == 1
        assert done.stdout.startswith(f"{file}:2: ") and done.stdout.endswith(f": {objection}\n")
    else:
        assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.parametrize("lock", ["std::mutex", "std::shared_mutex", "pthread_mutex_t"])
@pytest.mark.parametrize(("file", "status"), [("allocator/a.h", 1), ("adapters/torch/a.h", 1), ("tests/a.h", 0)])
def test_a_lock_that_a_fork_would_miss_is_named(tmp_path, lock, file, status):
    done = check(tmp_path, {file: f"// Not a {lock}.\n{lock} lock;\n"})
    assert done.returncode == status
    assert [line.partition(": use")[0] for line in done.stdout.splitlines()] == [f"{file}:2: {lock}"] * status


@pytest.mark.parametrize(
    ("line", "owner", "other"),
    [
        ("const DeviceLock lock(mutex_);", "allocator/device", "allocator/reclaim"),
        ("MappingMutex mutex_;", "allocator/driver", "allocator/memory"),
        ("const DeviceUnlock calling(mutex);", "allocator/driver", "allocator/device"),
        ("backend_.unmap(device, address, size, page);", "allocator/memory", "allocator/reclaim"),
        ("cache.backend().free_segment(device, base);", "allocator/memory", "allocator"),
        ("backend_.record(device, event, stream);", "allocator/streams", "allocator/memory"),
        ("Tally& tally_;", "accounting", "allocator/device"),
        ("++account.tally.releases;", "accounting", "allocator/reclaim"),
        ('read("PYTORCH_CUDA_ALLOC_CONF");', "process/host", "allocator"),
    ],
)
def test_what_one_folder_owns_is_refused_in_another(tmp_path, line, owner, other):
    done = check(tmp_path, {f"{owner}/a.h": line, f"{other}/a.h": line})
    assert done.returncode == 1
    assert [it.partition(":")[0] for it in done.stdout.splitlines()] == [f"{other}/a.h"]


def test_an_import_circle_is_named_even_through_a_function(tmp_path):
    files = {"p/a.py": "from . import b", "p/b.py": "from .sub.c import f", "p/sub/c.py": "def f(): pass"}
    assert check(tmp_path, files).returncode == 0
    done = check(tmp_path, {**files, "p/sub/c.py": "def f():\n    from .. import a"})
    assert (done.returncode, done.stdout) == (1, "these modules import each other: p/a.py, p/b.py, p/sub/c.py\n")
