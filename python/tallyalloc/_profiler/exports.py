"""A profile in the formats of other tools."""

import gzip
import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, TextIO

from .._text import encodable
from .events import History


def open_for_writing(path: str | os.PathLike[str]) -> TextIO:
    if os.fspath(path).endswith(".gz"):
        return gzip.open(path, "wt", encoding="utf-8", newline="")
    return open(path, "w", encoding="utf-8", newline="")


def _chrome_events(history: History) -> Iterator[dict[str, Any]]:
    process = os.getpid()
    yield {"ph": "M", "pid": process, "name": "process_name", "args": {"name": "tallyalloc"}}
    for event in history.events:
        where = {"ts": event.time_us, "pid": process, "tid": event.thread}
        details: dict[str, Any] = {"device": event.device, "bytes": event.size, "tag": event.tag}
        if event.address:
            details |= {"address": hex(event.address), "requested": event.requested, "stream": hex(event.stream)}
        if event.stack:
            details["stack"] = [encodable(str(frame)) for frame in event.stack]
        yield {"ph": "i", "s": "t", "cat": "memory", "name": event.kind, **where, "args": details}
        if event.kind in ("allocate", "free", "grow", "return"):
            levels = {"allocated": event.allocated, "reserved": event.reserved}
            yield {"ph": "C", "name": event.device, **where, "args": levels}


def chrome_trace(history: History, file: TextIO) -> None:
    file.write(f'{{"otherData": {json.dumps({"dropped_events": history.dropped})}, "traceEvents": [')
    for number, event in enumerate(_chrome_events(history)):
        file.write(f"{',' if number else ''}\n{json.dumps(event)}")
    file.write("\n]}\n")


def _folded(name: str) -> str:
    """The format has no quoting, so what would end a frame or a line is spelled out."""
    special = r"[;\x00-\x1f\x7f-\x9f\u2028\u2029]"
    return re.sub(special, lambda found: f"\\u{ord(found[0]):04x}", encodable(name))


def folded_stacks(history: History, metric: str, file: TextIO) -> None:
    sums: Counter[tuple[Any, ...]] = Counter()
    allocations = [event for event in history.events if event.kind == "allocate"]
    if metric == "live_bytes":
        latest = {(it.device, it.address): it for it in history.events if it.kind in ("allocate", "free")}
        allocations = [event for event in latest.values() if event.kind == "allocate"]
    for event in allocations:
        sums[(event.device, *event.tags, *event.stack[::-1])] += 1 if metric == "count" else event.size
    for names, value in sums.items():
        file.write(f"{';'.join(_folded(str(name)) for name in names)} {value}\n")
