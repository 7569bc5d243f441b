"""Statistics, snapshots, history, and those who listen to the allocator."""

import ctypes
import json
import pickle
import random
import threading
import time
from collections import Counter

import pytest
import rig
from rig import block, block_of, everywhere, keep_busy, ours, pages, segment_of, since, torch, trace
from support import GIB, KIB, MIB
from torch.cuda import _memory_viz

memory = torch.cuda.memory
FIELDS = ("allocation", "segment", "active", "inactive_split")
FIELDS += ("allocated_bytes", "reserved_bytes", "active_bytes", "inactive_split_bytes", "requested_bytes")


def levels_in_snapshot():
    levels = Counter()
    for segment in torch.cuda.memory_snapshot():
        blocks, plain = segment["blocks"], not segment["is_expandable"]
        assert sum(it["size"] for it in blocks) == segment["total_size"]
        active = [it for it in blocks if it["state"] != "inactive"]
        live = [it for it in blocks if it["state"] == "active_allocated"]
        gaps = [it for it in blocks if it["state"] == "inactive"] if plain and len(blocks) > 1 else []
        assert sum(it["size"] for it in live) == segment["allocated_size"]
        own = (len(live), plain, len(active), len(gaps), segment["allocated_size"], segment["total_size"])
        own += (segment["active_size"], sum(it["size"] for it in gaps), segment["requested_size"])
        for field, value in zip(FIELDS, own, strict=True):
            levels.update({f"{field}.all": value, f"{field}.{segment['segment_type']}_pool": value})
    return levels


def churn(seed, steps, after_each=lambda: None):
    chance, live, side = random.Random(seed), [], torch.cuda.Stream()
    for _ in range(steps):
        roll = chance.random()
        if roll < 0.5 and len(live) < 14:
            with torch.cuda.stream(side if roll < 0.1 else None):
                live.append(block(int(2 ** chance.uniform(3, 25))))
        elif roll < 0.95 and live:
            tensor = live.pop(chance.randrange(len(live)))
            if roll > 0.85:
                tensor.record_stream(side)
            del tensor
        elif roll > 0.98:
            torch.cuda.empty_cache()
        after_each()
    return live


@everywhere
def test_statistics_agree_with_snapshots_at_every_step():
    highest = Counter()

    def check():
        stats, levels = torch.cuda.memory_stats(), levels_in_snapshot()
        for key in (f"{field}.{band}" for field in FIELDS for band in ("all", "small_pool", "large_pool")):
            highest[key] = max(highest[key], levels[key])
            assert stats[f"{key}.current"] == levels[key] == stats[f"{key}.allocated"] - stats[f"{key}.freed"], key
            assert stats[f"{key}.peak"] >= highest[key], key
        assert torch.cuda.max_memory_allocated() == highest["allocated_bytes.all"]

    churn(3, 400, check)
    assert highest["active_bytes.large_pool"] > 30 * MIB and highest["allocation.small_pool"] > 3


@everywhere
def test_peaks_and_totals_reset_apart():
    kept = block(KIB)
    block(30 * MIB)
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (kept.nbytes, 30 * MIB + KIB)
    torch.cuda.reset_peak_memory_stats()
    stats = torch.cuda.memory_stats()
    assert (stats["allocated_bytes.all.peak"], stats["allocated_bytes.all.freed"]) == (KIB, 30 * MIB)
    assert stats["num_device_alloc"] == 2
    torch.cuda.reset_accumulated_memory_stats()
    del kept
    stats = torch.cuda.memory_stats()
    assert [stats[f"allocated_bytes.all.{it}"] for it in ("current", "peak", "allocated", "freed")] == [0, KIB, 0, KIB]
    assert stats["num_device_alloc"] == 0
    assert "Allocated memory" in torch.cuda.memory_summary()
    with pytest.raises(RuntimeError, match="Invalid device argument"):
        torch._C._cuda_memoryStats(63)


@ours
def test_torch_and_the_ledger_read_and_reset_the_same_figures():  # H17
    def both():
        stats, tally = torch.accelerator.memory_stats(), rig.ledger()
        assert stats == {key: torch.cuda.memory_stats()[key] for key in stats}
        keys = [f"{field}_bytes.all.{it}" for field in ("allocated", "reserved") for it in ("current", "peak")]
        assert [stats[key] for key in keys] == [
            tally.allocated,
            tally.peak_allocated,
            tally.reserved,
            tally.peak_reserved,
        ]
        assert (stats["allocated_bytes.all.freed"], stats["allocation.all.allocated"]) == (
            tally.freed_ever,
            tally.allocations,
        )
        return tally

    live = churn(5, 200)
    assert both().peak_allocated > both().allocated == torch.accelerator.memory_allocated() > len(live)
    torch.accelerator.reset_peak_memory_stats()
    assert both().peak_allocated == both().allocated
    torch.accelerator.reset_accumulated_memory_stats()
    assert both().freed_ever == 0


@everywhere
def test_history_follows_a_block_and_names_its_makers():
    def maker():
        return block(3000)

    def dropper(tensors):
        tensors.clear()

    def functions(entry):
        return [frame["name"] for frame in entry["frames"]]

    memory._record_memory_history("all", context="all", stacks="python")
    tensors = [maker()]
    address = tensors[0].data_ptr()
    assert "maker" in functions(block_of(tensors[0]))
    assert block_of(tensors[0])["requested_size"] == 3000
    dropper(tensors)
    entries = [it for it in trace() if it["action"].startswith(("alloc", "free"))]
    assert [(it["action"], it["addr"], it["size"]) for it in entries] == [
        (action, address, 3000) for action in ("alloc", "free_requested", "free_completed")
    ]
    assert "maker" in functions(entries[0]) and "dropper" in functions(entries[1])
    assert abs(entries[0]["time_us"] / 1e6 - time.time()) < 60
    assert entries[0]["compile_context"] == "N/A"


@everywhere
def test_history_is_bounded_and_keeps_only_the_stacks_asked_for():
    memory._record_memory_history("all", context="state", stacks="python", max_entries=5)
    assert torch._C._cuda_isHistoryEnabled()
    tensors = [block(size) for size in range(1, 21)]
    entries = trace()
    assert [it["size"] for it in entries] == [16, 17, 18, 19, 20]
    assert not entries[0].get("frames") and block_of(tensors[0])["frames"]
    memory._record_memory_history(None)
    block(1)
    assert trace() == [] and not torch._C._cuda_isHistoryEnabled()


@everywhere
@since(2, 11)
def test_history_skips_actions_and_carries_metadata():
    memory._record_memory_history(stacks="python", skip_actions=["free_requested"])
    memory._set_memory_metadata("layer 3")
    assert memory._get_memory_metadata() == "layer 3"
    block(KIB)
    other = threading.Thread(target=block, args=(2 * KIB,))
    other.start()
    other.join()
    entries = [(it["action"], it["user_metadata"]) for it in trace() if it["size"] < MIB]
    assert entries == [("alloc", "layer 3"), ("free_completed", "layer 3"), ("alloc", ""), ("free_completed", "")]


@everywhere
def test_history_has_annotations_compile_contexts_and_out_of_memory(probe):
    memory._record_memory_history(stacks="python", global_record_annotations=True)
    with torch.profiler.record_function("## forward ##"):
        probe.probe_compile_context(b"Torch-Compiled Region: 0/0")
        block(KIB)
        probe.probe_compile_context(None)
        block(2 * KIB)
    with pytest.raises(torch.OutOfMemoryError):
        block(1024 * GIB)
    snapshot = memory._snapshot()
    assert [(it["name"], it["stage"]) for it in snapshot["external_annotations"]] == [
        ("## forward ##", "START"),
        ("## forward ##", "END"),
    ]
    entries = snapshot["device_traces"][0]
    assert [it["compile_context"] for it in entries if it["action"] == "alloc"] == ["Torch-Compiled Region: 0/0", "N/A"]
    assert (entries[-1]["action"], entries[-1]["size"]) == ("oom", 1024 * GIB) and entries[-1]["device_free"] > 0
    assert len(snapshot["device_traces"]) == torch.cuda.device_count()


def rewind(snapshot):
    """Undoes the entries from the last to the first, as PyTorch's viewer does, with its demands on them."""
    spans = {(it["address"], it["address"] + it["total_size"], it["stream"]) for it in snapshot["segments"]}
    blocks = {
        it["address"] for segment in snapshot["segments"] for it in segment["blocks"] if it["state"] != "inactive"
    }
    for entry in reversed(snapshot["device_traces"][0]):
        action, start, stream = entry["action"], entry.get("addr"), entry["stream"]
        end = start + entry["size"]
        if action in ("segment_alloc", "segment_map"):
            (around,) = [span for span in spans if span[0] <= start and end <= span[1]]
            spans.remove(around)
            spans |= {span for span in ((around[0], start, around[2]), (end, *around[1:])) if span[0] < span[1]}
        elif action in ("segment_free", "segment_unmap"):
            beside = {
                it for it in spans if action == "segment_unmap" and it[2] == stream and {start, end} & set(it[:2])
            }
            ends = [start, end, *(edge for span in beside for edge in span[:2])]
            spans = spans - beside | {(min(ends), max(ends), stream)}
        elif action == "alloc":
            assert any(span[0] <= start and end <= span[1] for span in spans)
            blocks.remove(start)
        elif action == "free_completed":
            blocks.add(start)
    return spans, blocks


@everywhere
def test_a_dumped_snapshot_suits_pytorchs_viewers(allocator, tmp_path):
    memory._record_memory_history(stacks="python")
    live = churn(7, 500)
    memory._dump_snapshot(str(tmp_path / "snapshot.pickle"))
    snapshot = pickle.loads((tmp_path / "snapshot.pickle").read_bytes())
    assert allocator != "pages" or rig.ledger().pages_moved > 0
    assert rewind(snapshot) == (set(), set())
    addresses = [segment["address"] for segment in snapshot["segments"]]
    assert addresses == sorted(addresses) and segment_of(live[0], snapshot["segments"])
    assert "max_split_size" in snapshot["allocator_settings"]
    assert f"segments: {len(addresses)}" in _memory_viz.segsum(snapshot)
    assert "TOTAL MEM" in _memory_viz.trace(snapshot)
    assert "<html" in _memory_viz.trace_plot(snapshot) and "<html" in _memory_viz.segment_plot(snapshot)


@ours
def test_a_snapshot_is_one_instant_while_another_thread_allocates():
    memory._record_memory_history(context=None)
    worker = threading.Thread(target=churn, args=(9, 600))
    worker.start()
    snapshots = []
    while worker.is_alive() and len(snapshots) < 30:
        snapshots.append(memory._snapshot())
    worker.join()
    assert [rewind(it) for it in snapshots] == [(set(), set())] * len(snapshots) != []


@everywhere
def test_a_pending_block_shows_as_such():
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        tensor = block(30 * MIB)
    assert segment_of(tensor)["stream"] == side.cuda_stream
    keep_busy(torch.cuda.default_stream(), tensor)
    tensor.record_stream(torch.cuda.default_stream())
    del tensor
    assert torch.cuda.memory_snapshot()[0]["blocks"][0]["state"] == "active_pending_free"


@everywhere
def test_the_profiler_sees_allocations_frees_and_out_of_memory(tmp_path):
    kept = block(KIB)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        block(4 * KIB)
        with pytest.raises(torch.OutOfMemoryError):
            block(1024 * GIB)
    profile.export_chrome_trace(str(tmp_path / "profile.json"))
    events = json.loads((tmp_path / "profile.json").read_text())["traceEvents"]
    assert [
        (it["name"], it["args"]["Bytes"], it["args"]["Total Allocated"], it["args"]["Total Reserved"])
        for it in events
        if "Total Reserved" in it.get("args", ())
    ] == [
        ("[memory]", 4 * KIB, 5 * KIB, 2 * MIB),
        ("[memory]", -4 * KIB, kept.nbytes, 2 * MIB),
        ("[OutOfMemory]", 1024 * GIB, kept.nbytes, 2 * MIB),
    ]


@everywhere
def test_the_sanitizer_hears_of_each_block():
    from torch.cuda import _gpu_trace

    heard = []
    torch._C._activate_gpu_trace()
    _gpu_trace.register_callback_for_memory_allocation(lambda address: heard.append(("allocated", address)))
    _gpu_trace.register_callback_for_memory_deallocation(lambda address: heard.append(("freed", address)))
    address = block(KIB).data_ptr()
    assert heard == [("allocated", address), ("freed", address)]


@everywhere
def test_a_tracker_sees_a_pools_segments_come_and_go_with_history_off(probe):
    torch.cuda.init()
    probe.probe_track()
    pool = torch.cuda.MemPool()
    number = pool.id[1]
    with torch.cuda.use_mem_pool(pool):
        address = block(30 * MIB).data_ptr()
    del pool
    alloc, free_requested, free_completed, segment_alloc, segment_free = range(5)
    assert [tuple(map(int, line.split())) for line in probe.probe_tracked().splitlines()] == [
        (action, address, 30 * MIB, number)
        for action in (segment_alloc, alloc, free_requested, free_completed, segment_free)
    ]


@everywhere
def test_cudnn_is_offered_the_free_or_the_cached_memory(probe):
    block(64 * MIB)
    assert probe.probe_largest(ctypes.c_size_t(1)) == 64 * MIB
    assert probe.probe_largest(ctypes.c_size_t(0)) == pytest.approx(torch.cuda.mem_get_info()[0], rel=0.01)


@pages
def test_cudnn_is_offered_idle_pages_that_lie_apart(probe):
    tensors = [block(16 * MIB) for _ in range(6)]
    del tensors[::2]
    assert probe.probe_largest(ctypes.c_size_t(1)) == 48 * MIB
    assert rig.RELEASE < (2, 10) or probe.probe_expandable_bytes() == 96 * MIB


@everywhere
def test_a_base_allocation_exists_with_segments_and_is_refused_with_pages(allocator, probe):  # H14
    first, second = block(KIB), block(KIB)
    answer = probe.probe_base(ctypes.c_void_p(second.data_ptr())).decode()
    assert "set mode=segments" in answer if allocator == "pages" else answer == f"{first.data_ptr()} {2 * MIB}"
