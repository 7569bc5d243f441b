"""Checks the layers and the ownership table of docs/architecture.md.

In C and C++ files it checks each #include, and that certain calls and types appear only where they belong. Among Python
files it looks for modules that import each other.

usage: layers.py FILE...
"""

import ast
import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

#: Each may include only its own files and those of the layers before it.
LAYERS = [
    "base",
    "accounting",
    "backends",
    "allocator",
    "traces",
    "process",
    "adapters",
    "python",
    "command",
    "bench",
    "tests",
]
#: The folders of allocator/, lowest first. "" stands for its own files.
CORE = ("driver", "heap", "streams", "memory", "reclaim", "sharing", "device", "")
CONTRACT = re.compile(r"backends/[^/]+\.h")
VENDOR_HEADER = re.compile(r"cuda[._/]|cub/|thrust/|hip/|c10/|ATen/")
WITHOUT_VENDORS = re.compile(
    r"base/|accounting/|allocator/|traces/|process/|python/|backends/(cpu/|sim/|gpu/|[^/]+$)|adapters/[^/]+$"
)
PUBLIC = "adapters/include/"
BELOW_PROCESS = "base/|accounting/|backends/|allocator/|traces/"
LIBRARY = f"{BELOW_PROCESS}|process/|python/|adapters/(?!include/)"


class Rule(NamedTuple):
    """Among the files that match `scope`, only those that match `owners` may contain `code`."""

    code: str
    scope: str
    owners: str
    why: str


OWNERSHIP = (
    Rule(
        r"\b(std::\w*mutex|absl::Mutex|QuickLock|pthread_(mutex|rwlock|spinlock)_t)\b",
        LIBRARY,
        r"base/(mutex|fork_guard|quick_lock)\.h",
        "use tally::Mutex, which a forked child finds unlocked",
    ),
    Rule(
        r"\b(DeviceUnlock|(Device|Mapping)Mutex \w+)",
        LIBRARY,
        r"allocator/driver/|base/device_locks\.h",
        "only allocator/driver/ owns the two locks and lets the device lock go: use DeviceDriver::transact()",
    ),
    Rule(
        r"\bDeviceLock\b",
        LIBRARY,
        r"allocator/device/|base/device_locks\.h",
        "only allocator/device/ takes the device lock",
    ),
    Rule(
        r"\b((allocate|free)_(segment|pinned)|(create|release)_page)(?=\()|backend_?(\.|->)((un)?(map|reserve)|grant)\b",
        "allocator/",
        "allocator/(driver|memory)/|allocator/sharing/imports",
        "only allocator/memory/ and the imports make memory calls to a back end",
    ),
    Rule(
        r"\b(describe_stream|(create|destroy)_event|record_device)(?=\()|backend_?(\.|->)(record|is_done|is_idle|wait)\b",
        "allocator/",
        "allocator/streams/",
        "only allocator/streams/ makes stream and event calls to a back end",
    ),
    Rule(
        r"(?<!const )\b(Tally|Statistics|EventRing)[&*]|\baccount\w*(\.|->)(tally|statistics|events)\b",
        "allocator/|traces/|process/|adapters/|python/",
        "$",
        "only the journal writes counts and events",
    ),
    Rule(
        r"\bgetenv\b.*(PYTORCH|VLLM|NCCL)|\"PYTORCH_\w+",
        BELOW_PROCESS,
        "$",
        "what concerns the host program belongs in process/host/",
    ),
)


def core_folder(path: str) -> str:
    return "/".join(Path(path).parts[1:-1])


def objection_to_include(file: str, header: str, quoted: bool) -> str | None:
    layer = file.partition("/")[0]
    if layer not in (*LAYERS, "examples"):
        return f"{layer}/ is not in the table of layers"
    if header.startswith("tallyalloc/"):
        header, quoted = PUBLIC + header, True
    if not quoted:
        return (
            "no vendor's header belongs here" if VENDOR_HEADER.match(header) and WITHOUT_VENDORS.match(file) else None
        )
    if file.startswith(PUBLIC) and not header.startswith(PUBLIC):
        return "a public header may include only public ones"
    if layer == "allocator" and header.startswith("allocator/"):
        own, other = core_folder(file), core_folder(header)
        if unknown := {own, other}.difference(CORE):
            return f"allocator/{unknown.pop()}/ is not in the table of layers"
        return f"allocator/{own}/ may not include it" if CORE.index(other) > CORE.index(own) else None
    if "/" not in header and Path(file).with_name(header).exists():
        return None
    if layer == "examples":
        allowed = header.startswith((PUBLIC, "examples/"))
    elif layer == "allocator" and header.startswith("backends/"):
        allowed = CONTRACT.match(header) is not None
    else:
        allowed = header.partition("/")[0] in LAYERS[: LAYERS.index(layer) + 1]
    return None if allowed else f"{layer}/ may not include it"


def faults_in(file: str) -> Iterator[str]:
    rules = [it for it in OWNERSHIP if re.match(it.scope, file) and not re.match(it.owners, file)]
    for number, line in enumerate(Path(file).read_text().splitlines(), 1):
        found = re.match(r'\s*#\s*include\s*(["<])([^">]+)', line)
        if found and (why := objection_to_include(file, found[2], found[1] == '"')):
            yield f"{file}:{number}: {found[2]}: {why}"
        for rule in rules:
            if found := re.search(rule.code, line.partition("//")[0]):
                yield f"{file}:{number}: {found[0]}: {rule.why}"


def relative_imports(file: Path) -> Iterator[Path]:
    """Includes those inside functions, which is where a circle usually hides."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level > 0:
            source = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for module in [source] if node.module else [source / it.name for it in node.names]:
                yield module / "__init__.py" if module.is_dir() else module.with_suffix(".py")


def import_circles(files: list[Path]) -> Iterator[str]:
    try:
        graphlib.TopologicalSorter({file: set(relative_imports(file)) for file in files}).prepare()
    except graphlib.CycleError as error:
        yield f"these modules import each other: {', '.join(sorted(map(str, error.args[1][1:])))}"


def main() -> int:
    faults = [fault for file in sys.argv[1:] if not file.endswith(".py") for fault in faults_in(file)]
    faults += import_circles([Path(file) for file in sys.argv[1:] if file.endswith(".py")])
    for fault in faults:
        print(fault)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
