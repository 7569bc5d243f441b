"""A profile in the formats of other tools."""

import csv
import gzip
import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, TextIO

from .._text import encodable
from .events import Block, Event, History

_NO_POOL = (0, 0)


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


def _starting_blocks(history: History, live_at_end: dict[str, list[Block]]) -> list[Event]:
    """Found by undoing the events, from the last to the first."""
    blocks = {
        (device, address): Event(0, "allocate", device, address, size, size, stream, pool, tags, (), 0, 0, 0)
        for device, live in live_at_end.items()
        for address, size, stream, pool, tags, _ in live
    }
    for event in reversed(history.events):
        if event.kind == "allocate":
            blocks.pop((event.device, event.address), None)
        elif event.kind == "free":
            blocks[event.device, event.address] = event._replace(time_us=0, kind="allocate")
    return [blocks[key] for key in sorted(blocks)]


def replay_trace(history: History, live_at_end: dict[str, list[Block]], file: TextIO) -> None:
    """Format version 2, as docs/traces.md gives it."""
    ids: dict[tuple[str, int], int] = {}
    streams = {0: 0}
    steps = 0  # Each device reports each step.
    threads: dict[int, int] = {}
    pools: dict[tuple[str, tuple[int, int]], int] = {}
    file.write("# tallyalloc trace 2\n")
    rows = csv.DictWriter(
        file, ("time_us", "op", "id", "size", "stream", "device", "thread", "pool"), lineterminator="\n"
    )
    rows.writeheader()
    for number, event in enumerate([*_starting_blocks(history, live_at_end), *history.events], 1):
        block = event.device, event.address
        row: dict[str, object] = {"time_us": int(event.time_us), "device": event.device}
        row["thread"] = threads.setdefault(event.thread, len(threads)) if event.thread else 0
        stream = streams.setdefault(event.stream, len(streams))
        if event.kind == "allocate":
            if event.pool != _NO_POOL:
                is_new = (event.device, event.pool) not in pools
                row["pool"] = pools.setdefault((event.device, event.pool), len(pools) + 1)
                if is_new:
                    rows.writerow(row | {"op": "pool_create"})
            ids[block] = number
            rows.writerow(row | {"op": "alloc", "id": number, "size": event.requested, "stream": stream})
        elif event.kind == "free":
            rows.writerow(row | {"op": "free", "id": ids.pop(block)})
        elif event.kind == "record_stream":
            rows.writerow(row | {"op": "record_stream", "id": ids[block], "stream": stream})
        elif event.kind == "release":
            rows.writerow(row | {"op": "release"})
        elif event.kind == "step" and event.size > steps:
            steps = event.size
            rows.writerow(row | {"op": "step"})
