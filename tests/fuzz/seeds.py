"""Writes the inputs that each fuzzer starts from, and a dictionary of the words in them.

usage: seeds.py FOLDER
"""

import gzip
import pickle
import pickletools
import re
import sys
from pathlib import Path

MIB = 1 << 20

TRACE = """# tallyalloc trace 2
time_us,op,id,size,stream,device,thread,pool
0,pool_create,,,,cuda:1,0,4
1,alloc,1,512,0,cuda:1,0,4
2,record_stream,1,,2,cuda:1,1,
3,alloc,2,1048576,7,cpu:0,0,
4,free,1,,,cuda:1,0,
5,step,,,,,,
6,release,,,,cpu:0,0,
7,pool_release,,,,cuda:1,0,4
"""
THIRD_TRACE = """# tallyalloc trace 3
# recorded under tallyalloc with pages
time_us,op,id,size,stream,device,thread,pool,region,tag,line
0,alloc,1,512,0,cuda:0,0,,weights,a%2Cb,train.py:8 in Linear
0,begin,,,,cuda:0,0,,,,
1,pause,,512,,cuda:0,0,,weights,,
2,resume,,512,,cuda:0,0,,,,
3,drop,,512,,cuda:0,0,,,,
3,resume,1,,,cuda:0,0,,,,
3,pause,1,,,cuda:0,0,,,,
3,bring_back,,0,,cuda:0,0,,,,
4,growth,,64,,cuda:0,0,,,,train.py:9
5,limit,,4096,,cuda:0,0,,,,
5,fail,,8192,0,cuda:0,0,,,%FF,
"""
CHROME = """{"schemaVersion": 1, "traceEvents": [
{"name": "[memory]", "ts": 2.5,
 "args": {"Device Type": 1, "Device Id": 0, "Addr": 8, "Bytes": -4, "Total Allocated": 9}},
{"name": "[memory]", "ts": 3, "args": {"Device Type": 1, "Device Id": 0, "Addr": 8, "Bytes": 512}},
{"name": "[memory]", "ts": "1", "args": {"Device Type": 0, "Device Id": -1, "Addr": 16, "Bytes": 64.0}},
{"name": "[OutOfMemory]", "ts": 4, "args": {"Device Type": 1, "Device Id": 1, "Bytes": 1024, "Dims": [[1, null]]}},
{"name": "ProfilerStep#1", "cat": "gpu_user_annotation", "ts": 0, "dur": 5}, {"name": "ProfilerStep#1", "dur": 5}]}
"""
PLAIN_TRACE = 'time_us,op,id,size,stream,note\n5,alloc,7,"1024.0",3,"a ""b""\nc"\n6,free,7,,\n9,step,,,\n'
MINIMALLOC = "id,lower,upper,size,alignment,gaps\nb1,0,3,4,1,\nb2,3,9,4096,256,\nb3,2,2,8,,\n"
RMM_LOG = """Thread,Time,Action,Pointer,Size,Stream
42,23:59:59.123456,allocate,0x7f3a40000000,1024,0
43,23:59:59:999999,allocate,0x7f3a40000400,8,0x2
42,00:00:00.000100,allocate failure,(nil),99999999999,0x1
43,00:00:01.5,free,0x7f3a40000000,1024,0x55aa
"""
SETTINGS = [
    "mode=pages,release_threshold=4GiB,release_policy=strict,moves=completed,trim=on,streams=durable",
    "mode:segments, limit:90%, log:1, trace:run-%p-%r.csv, release_policy:adaptive",
    "limit=1.5 gb,release_threshold=auto,moves=off,streams=transient,trace=off,cache_limit=64MiB",
    "limit=0.25,release_threshold=off,trim=false,overflow=2GiB,lines=on,top=1,oom_reports=reports",
    "roundup_power2_divisions:[256:1,>:4],max_split_size_mb:64, expandable_segments:True",
]


def as_people_save(text: str) -> list[bytes]:
    spreadsheet = "A title\r\n" + text.replace(",", ";").replace("\n", "\r\n")
    return [text.encode(), spreadsheet.encode("utf-8-sig"), text.replace(",", "\t").encode("utf-16")]


def snapshots() -> list[bytes]:
    frames = [
        {"filename": "/job/train.py", "line": 7, "name": "step"},
        {"filename": "??", "line": 0, "name": "MmBackward0::apply(list)"},
    ]

    def entry(action: str, at: int, size: int) -> dict[str, object]:
        return {"action": action, "addr": at * MIB, "size": size, "stream": 0, "time_us": at, "frames": frames}

    blocks = [
        {"size": 512, "requested_size": 100, "state": "active_allocated", "frames": frames},
        {"size": 512, "state": "active_pending_free", "history": [{"real_size": 8, "frames": frames[1:]}]},
        {"size": 2 * MIB - 1024, "state": "inactive"},
    ]
    segment = {"device": 0, "address": 2 * MIB, "total_size": 2 * MIB, "stream": 0, "blocks": blocks}
    expandable = segment | {"device": 1, "segment_pool_id": (0, 1), "is_expandable": True, "segment_type": "small"}
    first = [entry("segment_alloc", 2, 2 * MIB), entry("alloc", 2, 100), entry("alloc", 3, 9)]
    first += [entry("free_requested", 3, 9), entry("free_completed", 3, 9), entry("segment_free", 8, 2 * MIB)]
    second = [entry("segment_map", 2, 2 * MIB), entry("segment_unmap", 40, 20 * MIB)]
    second += [{"action": "oom", "size": 1 << 63, "device_free": 5, "stream": 1 << 47}, {"action": "snapshot"}]
    whole = {"segments": [segment, expandable], "device_traces": [first, second], "other": (None, 0.5, -1, b"x")}
    return [
        pickletools.optimize(pickle.dumps(whole, 3)),
        pickle.dumps(whole, 5),
        pickletools.optimize(pickle.dumps({"segments": [], "device_traces": [first[:2]]}, 4)),
        pickle.dumps([segment], 2),
    ]


def main(folder: Path) -> None:
    traces = as_people_save(TRACE) + as_people_save(PLAIN_TRACE) + [THIRD_TRACE.encode()]
    others = [MINIMALLOC.encode(), RMM_LOG.encode(), snapshots()[2]]
    for target, seeds in {
        "trace": traces + others + [gzip.compress(it, level, mtime=0) for it in traces[::3] for level in (0, 9)],
        "minimalloc": as_people_save(MINIMALLOC),
        "rmm_log": as_people_save(RMM_LOG),
        "snapshot": snapshots(),
        "chrome": [CHROME.encode(), CHROME[CHROME.index("[") : -2].encode()],
        "settings": [it.encode() for it in SETTINGS],
    }.items():
        (folder / target).mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(seeds):
            (folder / target / f"seed-{number}").write_bytes(seed)
        words = {word.decode() for seed in seeds for word in re.findall(rb"[A-Za-z_]{3,}", seed)}
        words |= {str((1 << bits) + offset) for bits in (32, 52, 56, 63, 64) for offset in (-1, 0)}
        (folder / f"{target}.dict").write_text("".join(f'"{word}"\n' for word in sorted(words)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
