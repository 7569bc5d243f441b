"""Clang refuses code that breaks the locking rules, so the annotations are known to be in force."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
CLANG = shutil.which("clang++-19")
#: Each function's body, and a part of what the compiler must say of it.
BODIES = {
    "const DeviceLock lock(device); ++guarded; const MappingLock both(mapping.lock_in_order());": None,
    "const MappingLock first(mapping.lock()); backend.unmap(0, 0, 0, {}); const DeviceLock second(device);": None,
    "const DeviceLock lock(device); { const DeviceUnlock waiting(device); backend.wait(0, {}); } ++guarded;": None,
    "++guarded;": "requires holding mutex 'device_lock'",
    "const MappingLock lock(mapping.lock()); ++guarded;": "requires holding mutex 'device_lock'",
    "const DeviceLock lock(device); const DeviceUnlock gap(device); ++guarded;": "requires holding mutex 'device_lock'",
    "const DeviceLock lock(device); const MappingLock late(mapping.lock());": "while mutex 'device_lock' is held",
    "const DeviceLock lock(device); backend.create_page(0, 0);": "while mutex 'device_lock' is held",
    "const MappingLock lock(mapping.lock()); backend.wait(0, {});": "while mutex 'mapping_lock' is held",
    "const DeviceLock lock(mapping);": "no matching constructor",
}


@pytest.mark.skipif(CLANG is None, reason="needs clang 19: run scripts/install-deps sanitize")
@pytest.mark.parametrize(("body", "complaint"), BODIES.items())
def test_only_correct_locking_compiles(body, complaint):
    source = f"""
        #include "backends/backend.h"
        using namespace tally;
        int guarded TALLY_GUARDED_BY(device_lock);
        void step(DeviceMutex& device, MappingMutex& mapping, Backend& backend) {{ {body} }}"""
    command = [CLANG, "-x", "c++", "-std=c++20", "-fsyntax-only", "-Werror=thread-safety", f"-I{ROOT}", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == bool(complaint), done.stderr
    assert (complaint or "") in done.stderr
