"""Every format, through `convert`, whose output shows all that was read."""

import gzip
import os
import pickle
import pickletools
import random
import subprocess

import pytest

from command import BUILD, HEADER, MIB, TRACES, output, refusal, run

RMM_HEADER = "Thread,Time,Action,Pointer,Size,Stream\n"


def convert(content):
    return output("convert", "-", stdin=content)


def segment(address, *blocks, **more):
    """A block is (size, requested); a free one is (size, None)."""
    return {
        "device": 0,
        "address": address,
        "total_size": sum(size for size, _ in blocks),
        "stream": 0,
        "blocks": [
            {"size": size, "requested_size": asked or 7, "state": "active_allocated" if asked else "inactive"}
            for size, asked in blocks
        ],
        **more,
    }


def entry(action, address, size, time=0, **more):
    return {"action": action, "addr": address, "size": size, "stream": 0, "time_us": time, **more}


BASE = 0x7F0000000000
# 300 bytes were live throughout and 100 at the start, and the recording begins between the two halves of a free.
SNAPSHOT = {
    "segments": [segment(BASE, (512, 200), (512, 300), (2 * MIB - 1024, None))],
    "device_traces": [
        [
            entry("free_completed", BASE, 100, 50),
            entry("snapshot", 0, 999, 51),
            entry("alloc", BASE, 200, 57, stream=2**63 + 5, future_key={"a": (1.5, None, -1, 2**80, True)}),
        ],
        [],
    ],
}
SNAPSHOT_CSV = HEADER + "0,alloc,1,100,0\n0,alloc,2,300,0\n0,free,1,,\n7,alloc,3,200,1\n"


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_snapshot_has_its_starting_state_rebuilt(protocol):
    data = pickle.dumps(SNAPSHOT, protocol)
    assert convert(data) == convert(gzip.compress(data)) == convert(pickletools.optimize(data)) == SNAPSHOT_CSV


def test_data_that_a_snapshot_has_no_need_of_is_passed_over():
    loop = []
    loop.append(loop)
    extras = [loop, {1, 2}, frozenset([3]), b"x" * 300, bytearray(b"y"), (), (1, 2, 3, 4), 2**3000, list(range(2500))]
    assert convert(pickle.dumps(SNAPSHOT | {"extras": extras}, 5)) == SNAPSHOT_CSV


@pytest.mark.parametrize("snapshot", [SNAPSHOT["segments"], {"segments": SNAPSHOT["segments"]}])
def test_segments_alone_are_their_live_blocks(snapshot):
    assert convert(pickle.dumps(snapshot)) == HEADER + "0,alloc,1,200,0\n0,alloc,2,300,0\n"


def test_devices_are_merged_by_time_and_may_share_addresses():
    snapshot = {
        "segments": [segment(BASE, (512, None), device=device) for device in (0, 2)],
        "device_traces": [
            [entry("alloc", BASE, 1, 10), entry("free_completed", BASE, 1, 30)],
            [],
            [entry("alloc", BASE, 2, 20), entry("free_completed", BASE, 2, 40)],
        ],
    }
    assert convert(pickle.dumps(snapshot)).splitlines()[2:] == [
        "0,alloc,1,1,0,cuda:0,0,",
        "10,alloc,2,2,0,cuda:2,0,",
        "20,free,1,,,cuda:0,0,",
        "30,free,2,,,cuda:2,0,",
    ]


def test_a_recording_that_skipped_completed_frees_uses_the_requested_ones():
    entries = [entry(action, BASE, 9) for action in ("alloc", "free_requested") * 2]
    snapshot = {"segments": [segment(BASE, (512, None))], "device_traces": [entries]}
    assert convert(pickle.dumps(snapshot)) == HEADER + "0,alloc,1,9,0\n0,free,1,,\n0,alloc,2,9,0\n0,free,2,,\n"


def test_entries_that_disagree_with_the_segments_give_a_warning():
    snapshot = {"segments": [segment(BASE, (512, None))], "device_traces": [[entry("alloc", BASE, 9)]]}
    done = run("convert", "-", stdin=pickle.dumps(snapshot))
    assert (done.returncode, done.stdout) == (0, HEADER + "0,alloc,1,9,0\n")
    assert "disagree on 1 of the blocks" in done.stderr


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_pickle_that_calls_something_is_refused_and_not_run(tmp_path, protocol):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    data = pickle.dumps(SNAPSHOT | {"extra": Payload()}, protocol)
    assert "refused: the pickle imports or calls something" in refusal("replay", "-", stdin=data)
    assert not (tmp_path / "ran").exists()


def test_every_opcode_that_reaches_outside_the_file_is_refused():
    names = "GLOBAL STACK_GLOBAL REDUCE BUILD INST OBJ NEWOBJ NEWOBJ_EX EXT1 EXT2 EXT4 PERSID BINPERSID NEXT_BUFFER"
    codes = {opcode.name: opcode.code.encode("latin-1") for opcode in pickletools.opcodes}
    for name in names.split():
        assert f"byte 3: refused: the pickle imports or calls something ({name})" in refusal(
            "replay", "-", stdin=b"\x80\x05N" + codes[name] + b"."
        )


def with_entries(*entries):
    return pickle.dumps(SNAPSHOT | {"device_traces": [list(entries)]})


SHARED = segment(0, *[(512, None)] * 3000)
BAD_FILES = {
    "the pickle is cut off": pickle.dumps(SNAPSHOT)[:-9],
    "the gzip data is cut off": gzip.compress(pickle.dumps(SNAPSHOT))[:-3],
    "more data follows the end": pickle.dumps(SNAPSHOT) * 2,
    "protocol 6 is not one of 2 to 5": b"\x80\x06N.",
    "a pickle of protocol 0": pickle.dumps(SNAPSHOT, 0),
    "a pickle of protocol 1": pickle.dumps(SNAPSHOT, 1),
    "byte 102: the pickle is nested more than 100 deep": b"\x80\x04" + b"(" * MIB,
    "nested more than 100 deep": b"\x80\x04" + b"]" * MIB + b"a" * (MIB - 1) + b".",
    "longer than 64 MiB": b"\x80\x04\x8d" + b"\xff" * 8,
    "a memo number is far ahead": b"\x80\x04Nr\xff\xff\xff\xff.",
    "memo 5 was never set": b"\x80\x04h\x05.",
    "listed again and again": pickle.dumps([SHARED | {"address": i * 2 * MIB} for i in range(3000)]),
    "no PyTorch memory snapshot": pickle.dumps({"weights": [1.0]}),
    "segment 0: 'total_size' is not a whole number": pickle.dumps([segment(0) | {"total_size": -1}]),
    "segment 0: its blocks do not add up": pickle.dumps([segment(0, (512, 1)) | {"total_size": 1024}]),
    "two segments overlap": pickle.dumps([segment(0, (1024, None)), segment(512, (512, None))]),
    "more than 64 devices": pickle.dumps([segment(0, device=device) for device in range(65)]),
    "device 0, entry 0: 'addr' is missing": with_entries({"action": "alloc", "size": 1}),
    "entry 1: the address 64 is allocated again": with_entries(entry("alloc", 64, 1), entry("alloc", 64, 1)),
    "entry 1: the address 64 is freed twice": with_entries(*[entry("free_completed", 64, 1)] * 2),
    "the file is empty": "",
    "it is JSON": '{"segments": []}',
    "a zip archive or a workbook": b"PK\x03\x04" + bytes(2 * MIB),
    "has no header time_us,op,id,size,stream": "[I] rmm debug log\n" * 200,
    ":4: the file is cut off": HEADER + "0,alloc,1,8,0\n0,alloc,12,8,0\n0,free,1",
    ":2: size is '1.05E+06', which may have lost digits": HEADER + "0,alloc,1,1.05E+06,0\n",
    ":3: a request of 72057594037927936 bytes": HEADER + f"0,alloc,1,1,0\n0,alloc,2,{2**56},0\n",
    ":65537: more than 65536 streams": HEADER + "".join(f"0,alloc,{i},1,{i + 1}\n" for i in range(65536)),
    ":2: pointer is '0x10', which was never allocated": RMM_HEADER + "1,00:00:00.0,free,0x10,8,0\n",
    ":3: pointer is '0x10', which is allocated again": RMM_HEADER + "1,00:00:00.0,allocate,0x10,8,0\n" * 2,
    ":3: size is '9', which is not the 8 bytes": RMM_HEADER + "1,0:0:0,allocate,0x10,8,0\n1,0:0:0,free,0x10,9,0\n",
    ":2: time is '05:09.1', which is not a time of day": RMM_HEADER + "1,05:09.1,allocate,0x10,8,0\n",
    ":2: action is 'grow'": RMM_HEADER + "1,00:00:00.0,grow,0x10,8,0\n",
    ":3: id is 'a', which is in an earlier row": "id,lower,upper,size\na,0,1,8\na,1,2,8\n",
    ":3: id is 'Total', which looks like": "id,lower,upper,size\na,0,1,8\nTotal,0,1,8\n",
    ":2: upper is '1', which is before lower": "id,lower,upper,size\na,2,1,8\n",
    ":2: gaps is '2-3', which a trace cannot express": "id,lower,upper,size,gaps\na,0,9,8,2-3\n",
    ":2: alignment is '4096'": "id,lower,upper,size,alignment\na,0,9,8,4096\n",
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_with_the_place_and_the_cause(cause):
    message = refusal("replay", "-", stdin=BAD_FILES[cause])
    assert message.startswith("tallyalloc: standard input") and cause in message


def test_a_file_that_unpacks_without_end_is_refused_early(tmp_path):
    (tmp_path / "endless.gz").write_bytes(gzip.compress(b"\x80\x04") + gzip.compress(b"N0" * MIB) * 2000)
    assert "unpacks to over 500 times its size" in refusal("replay", tmp_path / "endless.gz")


def test_a_damaged_pickle_is_read_or_refused_and_never_crashes():
    chance, whole = random.Random(0), pickle.dumps(SNAPSHOT)
    statuses = set()
    for _ in range(150):
        data = bytearray(whole)
        data[chance.randrange(2, len(data))] = chance.randrange(256)
        statuses.add(run("explain", "-", stdin=bytes(data)).returncode)
    assert statuses == {0, 2}


RMM = RMM_HEADER + (
    "42,23:59:59.999990,allocate,0x7f3a40000000,1024,0\n"
    "42,23:59:59.999995,allocate,(nil),0,0\n"
    "43,00:00:00.000010,allocate,0x7f3a40000400,2048,0x55d0\n"
    "42,23:59:59.999999,free,0x7f3a40000000,1024,0x1\n"
    "43,00:00:01:000000,free,0x7F3A40000400,2048,0x55d0\n"
)
CLEAN = {
    RMM: HEADER + "0,alloc,1,1024,0\n20,alloc,2,2048,1\n20,free,1,,\n1000010,free,2,,\n",
    "id,lower,upper,size\nlate,5,9,2048\nnever,7,7,64\nearly,0,5,1024\n": (
        HEADER + "0,alloc,1,1024,0\n1,free,1,,\n2,alloc,2,2048,0\n3,free,2,,\n"
    ),
    HEADER + "5,alloc,9,1024,7\n6,step,,,\n8,free,9,,\n": HEADER + "0,alloc,1,1024,1\n1,step,,,\n3,free,1,,\n",
}


def each_row(change):
    return lambda text: "".join(change(line.split(",")) + "\n" for line in text.splitlines())


SAVED_AS = {
    "it is": lambda text: text,
    "gzip": lambda text: gzip.compress(text.encode()),
    "CRLF with a mark": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "UTF-16": lambda text: text.replace(",", "\t").encode("utf-16"),
    "UTF-16 with pairs across the reads": lambda text: (" \U0001f600" * 50_000 + "\n" + text).encode("utf-16"),
    "semicolons": lambda text: "sep=;\n" + text.replace(",", ";").replace("1024", "1024,00"),
    "a data frame": lambda text: text.replace("1024", "1024.0").replace("2048", "2048.000000"),
    "a title and blank rows": lambda text: "Größe, by id\n\n" + text.replace("\n", "\n,,,\n"),
    "quotes and spaces": each_row(lambda fields: ", ".join(f'"{field}\u00a0" ' for field in fields)),
    "other columns, in capitals": each_row(lambda fields: ",".join(['"a,\nb"', *fields[::-1]]).upper()),
}


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize("clean", CLEAN, ids=["rmm", "minimalloc", "ours"])
def test_a_csv_as_people_save_it_gives_the_same(clean, form):
    assert convert(SAVED_AS[form](clean)) == CLEAN[clean]


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (RMM.encode("utf-16-be"), "UTF-16 with a byte-order mark"),
        (("\ud83d job\n" + RMM).encode("utf-16", "surrogatepass"), "input:1: the UTF-16 text is damaged"),
        (RMM.encode("utf-16")[:-1], "damaged or cut off"),
    ],
    ids=["no mark", "half a pair", "half a character"],
)
def test_utf_16_that_cannot_be_decoded_is_refused_with_the_cause(saved, cause):
    assert cause in refusal("convert", "-", stdin=saved)


def test_an_rmm_free_on_another_stream_waits_for_that_stream():
    log = RMM_HEADER + "1,0:0:0,allocate,0x10,8,0\n1,0:0:0,free,0x10,8,0x99\n"
    assert convert(log).splitlines()[3:] == ["0,record_stream,1,,1,cuda:0,0,", "0,free,1,,,cuda:0,0,"]


def test_convert_keeps_a_failed_request():
    lines = convert(RMM_HEADER + "1,0:0:0,allocate failure,(nil),8,0\n").splitlines()
    assert (lines[0], lines[2:]) == ("# tallyalloc trace 3", ["0,fail,,8,0,cuda:0,0,,,,"])


def test_convert_gives_back_a_trace_of_either_version(tmp_path):
    output("convert", TRACES / "gnn_sampled.csv.gz", "-o", tmp_path / "gnn_sampled.csv.gz")
    assert gzip.decompress((tmp_path / "gnn_sampled.csv.gz").read_bytes()).startswith(HEADER.encode())
    assert output("replay", "--json", tmp_path / "gnn_sampled.csv.gz") == output(
        "replay", "--json", TRACES / "gnn_sampled.csv.gz"
    )
    second = (
        "# tallyalloc trace 2\ntime_us,op,id,size,stream,device,thread,pool\n0,pool_create,,,,cuda:1,0,1\n"
        "1,alloc,1,512,0,cuda:1,0,1\n2,record_stream,1,,1,cuda:1,0,\n3,release,,,,cpu:0,0,\n"
        "4,free,1,,,cuda:1,0,\n5,pool_release,,,,cuda:1,0,1\n"
    )
    assert convert(second) == second


def test_convert_loses_no_file(tmp_path):
    trace, earlier = tmp_path / "trace.csv", tmp_path / "earlier.csv"
    trace.write_text(RMM)
    earlier.write_text("precious")
    (tmp_path / "link").symlink_to(trace)
    assert "would overwrite a trace" in refusal("convert", trace, tmp_path / "link")
    assert "not a trace" in refusal("convert", "-", earlier, stdin="nonsense")
    assert "No such file" in refusal("convert", trace, tmp_path / "missing" / "out.csv")
    assert "No space left" in refusal("convert", trace, "/dev/full", status=3)
    assert (trace.read_text(), earlier.read_text(), len(list(tmp_path.iterdir()))) == (RMM, "precious", 3)


def test_a_trace_too_large_for_memory_says_so(tmp_path):
    trace = tmp_path / "long.csv"
    trace.write_text(HEADER + "0,alloc,1,512,0\n0,free,1,,\n" * 2_000_000)
    command = ["prlimit", f"--as={96 * MIB}", BUILD / "bin/tallyalloc", "replay", trace]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 3 and "long.csv is too large to read: this machine's memory has run out" in done.stderr
