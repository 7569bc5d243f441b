"""PyTorch's own allocator settings, in the environment and at run time."""

import re
import warnings
from pathlib import Path

import pytest
import tallyalloc
from receiver import Receiver
from rig import RELEASE, block, everywhere, pattern, segment_of, since, torch
from support import KIB, MIB, ON_A_GPU, REAL_GPU, python, run

#: Every key of the supported releases, with a value for it.
VALUES = {
    "backend": "native",
    "expandable_segments": "True",
    "expandable_segments_reserve": "0.5",
    "expandable_segments_reserve_by_class": "[serving:0.25]",
    "garbage_collection_threshold": "0.6",
    "graph_capture_record_stream_reuse": "True",
    "large_segment_size_mb": "64",
    "max_non_split_rounding_mb": "128",
    "max_split_size_mb": "256",
    "per_process_memory_fraction": "0.5",
    "pinned_free_catch_all": "True",
    "pinned_max_cached_size_mb": "64",
    "pinned_max_round_threshold_mb": "32",
    "pinned_num_register_threads": "2",
    "pinned_reserve_segment_size_mb": "8",
    "pinned_use_background_threads": "False",
    "pinned_use_cuda_host_register": "False",
    "pinned_use_hip_host_register": "False",
    "release_lock_on_cudamalloc": "True",
    "release_lock_on_hipmalloc": "True",
    "roundup_power2_divisions": "[256:1,>:4]",
    "throw_on_cudamalloc_oom": "True",
}


def keys_of_this_torch():
    """Those that its libraries name, and any in the lists in its headers, which split some into two literals."""
    folder = Path(torch.__file__).parent
    binaries = b"".join((folder / f"lib/lib{it}.so").read_bytes() for it in ("c10", "c10_cuda"))
    text = "".join(it.read_text() for it in folder.glob("include/c10/*/*AllocatorConfig.h"))
    lists = ",".join(re.findall(r"unordered_set<std::string> keys\{(.*?)\};", text, re.DOTALL))
    listed = re.findall(r'"(\w+)"', re.sub(r'"\s+"', "", lists))
    return sorted({*listed, *(key for key in VALUES if key.encode() in binaries)})


def need_pytorchs_expandable_segments():
    if RELEASE > (2, 11) and not REAL_GPU:
        pytest.skip("they call NVML, which has no stand-in")


def change(text):
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.memory._set_allocator_settings(text)


def use_the_allocator():
    tensor = pattern(3 * MIB).pin_memory().to("cuda", non_blocking=True)
    pool = torch.cuda.MemPool()
    assert torch._C._cuda_checkPoolLiveAllocations(0, pool.id, set())
    assert torch.cuda.memory_stats()["active_bytes.all.current"] >= tensor.nbytes
    assert torch.equal(tensor.cpu(), pattern(3 * MIB))
    assert segment_of(tensor)["active_size"] >= tensor.nbytes


@everywhere
@since(2, 10)
@pytest.mark.setup(pinned=True)
def test_every_key_may_be_set_at_run_time():
    keys = keys_of_this_torch()
    assert len(keys) > 10
    for key in keys:
        # Expandable segments have tests of their own below.
        change(f"{key}:{'False' if key == 'expandable_segments' else VALUES[key]}")
        use_the_allocator()


@since(2, 10)
@pytest.mark.parametrize("allocator", ["native", "segments"], indirect=True)
def test_max_split_size_keeps_large_segments_whole_until_the_next_change():
    change("max_split_size_mb:64")
    large = block(100 * MIB).data_ptr()
    first = block(40 * MIB)
    assert first.data_ptr() != large
    change("release_lock_on_cudamalloc:False")
    assert block(40 * MIB).data_ptr() == large


@since(2, 10)
@pytest.mark.parametrize(
    ("route", "variable", "backend"),
    [
        ("adapter", "PYTORCH_CUDA_ALLOC_CONF", "native"),
        ("adapter", "PYTORCH_ALLOC_CONF", "native"),
        ("adapter", "PYTORCH_CUDA_ALLOC_CONF", "cudaMallocAsync"),
        ("pluggable", "PYTORCH_CUDA_ALLOC_CONF", "native"),
        ("pluggable", "PYTORCH_CUDA_ALLOC_CONF", "cudaMallocAsync"),
    ],
)
def test_every_key_may_be_in_the_environment_and_backend_has_no_effect(route, variable, backend):
    code = f"""
        import tallyalloc, torch
        tallyalloc.install(route={route!r})
        tensor = torch.ones(1 << 20).pin_memory().cuda()
        torch._C._accelerator_setAllocatorSettings("backend:{backend},max_split_size_mb:512")
        print(tensor.cpu().sum().item(), tallyalloc.allocated("cuda"))
    """
    settings = ",".join(f"{key}:{(VALUES | {'backend': backend})[key]}" for key in keys_of_this_torch())
    assert run(python(code), **ON_A_GPU, **{variable: settings}).stdout == f"{float(MIB)} {4 * MIB}\n"


@pytest.mark.parametrize("install", ["", "import tallyalloc; tallyalloc.install()"])
def test_expandable_segments_draw_no_warning_and_a_snapshot_records_them(install):
    if not install:
        need_pytorchs_expandable_segments()
    code = f"""
        import torch
        {install}
        tensor = torch.empty(1 << 20, device="cuda")
        snapshot = torch.cuda.memory._snapshot()
        print(snapshot["allocator_settings"]["expandable_segments"], snapshot["segments"][0]["is_expandable"])
    """
    result = run(python(code), PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True", **ON_A_GPU)
    assert (result.stdout, result.stderr) == ("True True\n", "")


@pytest.mark.parametrize("installed", [False, True])
def test_switching_expandable_segments_off_gives_memory_that_plain_pytorch_can_open(installed):
    if not installed:
        need_pytorchs_expandable_segments()
    with Receiver() as there:
        if installed:
            tallyalloc.install()
        change("expandable_segments:True")
        before = block(KIB)
        block(100 * MIB)
        change("expandable_segments:False")
        small, large = pattern(KIB).cuda(), pattern(30 * MIB).cuda()
        change("expandable_segments:True")
        after = block(200 * MIB)
        assert [segment_of(it)["is_expandable"] for it in (before, large, after)] == [True, False, True]
        assert there("answer = torch.cuda.get_allocator_backend()") == "native"
        for tensor in (small, large) if installed else (large,):
            assert there("answer = part.cpu().tolist(); del part", part=tensor[-9:]) == tensor[-9:].cpu().tolist()
    del before, small, large, after, tensor
    torch.cuda.ipc_collect()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


def test_under_mode_pages_switching_them_off_is_said_to_be_ignored(capfd):
    tallyalloc.install(mode="pages")
    for _ in range(2):
        change("expandable_segments:True")
        change("expandable_segments:False")
    assert segment_of(block(MIB))["is_expandable"]
    assert capfd.readouterr().err.count("expandable_segments:False is ignored under mode=pages") == 1


@pytest.mark.parametrize("in_bytes", [False, True])
def test_the_memory_fraction_is_the_lower_of_the_limit_and_what_was_set(in_bytes):
    tallyalloc.install()
    total = torch.cuda.mem_get_info()[1]
    tallyalloc.set_flags(limit=total // 2 if in_bytes else "50%")
    assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(0.5)
    torch.cuda.set_per_process_memory_fraction(0.25)
    assert torch.cuda.get_per_process_memory_fraction() == 0.25


def under_settings(settings, code, **variables):
    start = "import torch, tallyalloc; tallyalloc.install(log=True); kept = torch.empty(9, device='cuda')\n"
    return run(python(start + code), PYTORCH_CUDA_ALLOC_CONF=settings, **ON_A_GPU, **variables)


@since(2, 10)
def test_pytorchs_settings_are_honoured_or_named_once():
    result = under_settings(
        "roundup_power2_divisions:[256:1,>:4],max_split_size_mb:64, expandable_segments:False,"
        "per_process_memory_fraction:0.25,pinned_num_register_threads:2",
        "torch._C._accelerator_setAllocatorSettings('max_split_size_mb:32,garbage_collection_threshold:0.5')\n"
        "tensors = [torch.empty(size << 20, device='cuda') for size in (1, 9)]\n"
        "print(torch.cuda.get_per_process_memory_fraction())",
    )
    assert float(result.stdout) == 0.25
    assert (
        "uses segments: buffers may be exported or registered by a program run with expandable_segments:False"
        in result.stderr
    )
    named = [line.split()[4] for line in result.stderr.splitlines() if "no meaning" in line]
    assert named == ["roundup_power2_divisions", "garbage_collection_threshold"]


def test_expandable_segments_asks_for_pages_and_a_job_ends_cleanly_with_live_tensors():
    result = under_settings("expandable_segments:True", "", TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK=1)
    assert "cuda:0 uses pages" in result.stderr and "no meaning" not in result.stderr
