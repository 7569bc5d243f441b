"""Clang refuses code that breaks the rules of the locks or the gate, so they are known to be in force."""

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
    "const DeviceLock lock(device); { const DeviceUnlock gap(device); backend.wait(pass, 0, {}); } ++guarded;": None,
    "++guarded;": "requires holding mutex 'device_lock'",
    "const MappingLock lock(mapping.lock()); ++guarded;": "requires holding mutex 'device_lock'",
    "const DeviceLock lock(device); const DeviceUnlock gap(device); ++guarded;": "requires holding mutex 'device_lock'",
    "const DeviceLock lock(device); const MappingLock late(mapping.lock());": "while mutex 'device_lock' is held",
    "const DeviceLock lock(device); backend.create_page(0, 0);": "while mutex 'device_lock' is held",
    "const MappingLock lock(mapping.lock()); backend.wait(pass, 0, {});": "while mutex 'mapping_lock' is held",
    "const DeviceLock lock(mapping);": "no matching constructor",
    "backend.wait(0, {});": "too few arguments",
    "const WaitPass forged(*backend.gate(), count);": "protected constructor",
    "const DeviceLock lock(device); backend.gate()->wait_for_device(backend, 0);": "'device_lock' is held",
}


@pytest.mark.skipif(CLANG is None, reason="needs clang 19: run scripts/install-deps sanitize")
@pytest.mark.parametrize(("body", "complaint"), BODIES.items())
def test_only_correct_locking_compiles(body, complaint):
    source = f"""
        #include "backends/backend.h"
        using namespace tally;
        std::atomic<int> count;
        int guarded TALLY_GUARDED_BY(device_lock);
        void step(DeviceMutex& device, MappingMutex& mapping, Backend& backend, const WaitPass& pass) {{ {body} }}"""
    command = [CLANG, "-x", "c++", "-std=c++20", "-fsyntax-only", "-Werror=thread-safety", f"-I{ROOT}", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == bool(complaint), done.stderr
    assert (complaint or "") in done.stderr
