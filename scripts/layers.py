"""Checks each #include against the table of layers in docs/architecture.md, and that the library has one kind of lock.

usage: layers.py FILE...
"""

import re
import sys
from pathlib import Path

CONTRACT = r"backends/[^/]+\.h"
BELOW_ADAPTERS = "accounting/|backends/|allocator/"
#: What each layer may include besides its own files.
LAYERS = {
    "accounting": "",
    "backends": "accounting/",
    "allocator": f"accounting/|{CONTRACT}",
    "adapters": BELOW_ADAPTERS,
    "python": "adapters/",
    "bench": f"{BELOW_ADAPTERS}|adapters/|python/",
    "tests": ".",
    "examples": "adapters/include/",
}
VENDOR_HEADER = re.compile(r"cuda[._/]|cub/|thrust/|hip/|c10/|ATen/")
WITHOUT_VENDORS = re.compile(r"accounting/|allocator/|python/|backends/(cpu/|sim/|gpu/|[^/]+$)|adapters/[^/]+$")
PUBLIC = "adapters/include/"
#: tally::Mutex is held across a fork. Any other lock could stay locked for ever in the child.
OTHER_LOCK = re.compile(r"\b(std::\w*mutex|absl::Mutex|pthread_(mutex|rwlock|spinlock)_t)\b")
NEEDS_OUR_MUTEX = re.compile(r"accounting/(?!mutex|fork_guard)|backends/|allocator/|python/|adapters/(?!include/)")


def objection(file: str, header: str, quoted: bool) -> str | None:
    layer = file.partition("/")[0]
    if layer not in LAYERS:
        return f"{layer}/ is not in the table of layers"
    if header.startswith("tallyalloc/"):
        header, quoted = PUBLIC + header, True
    if not quoted:
        return (
            "no vendor's header belongs here" if VENDOR_HEADER.match(header) and WITHOUT_VENDORS.match(file) else None
        )
    if file.startswith(PUBLIC) and not header.startswith(PUBLIC):
        return "a public header may include only public ones"
    beside = "/" not in header and Path(file).with_name(header).exists()
    if beside or header.startswith(f"{layer}/") or (LAYERS[layer] and re.match(LAYERS[layer], header)):
        return None
    return f"{layer}/ may not include it"


def main() -> int:
    faults = 0
    for file in sys.argv[1:]:
        for number, line in enumerate(Path(file).read_text().splitlines(), 1):
            found = re.match(r'\s*#\s*include\s*(["<])([^">]+)', line)
            if found and (why := objection(file, found[2], found[1] == '"')):
                print(f"{file}:{number}: {found[2]}: {why}")
                faults += 1
            if NEEDS_OUR_MUTEX.match(file) and (lock := OTHER_LOCK.search(line.partition("//")[0])):
                print(f"{file}:{number}: {lock[0]}: use tally::Mutex, which a forked child finds unlocked")
                faults += 1
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
