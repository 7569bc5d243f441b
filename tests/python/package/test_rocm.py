"""torch built for ROCm, which cannot be installed beside the build for CUDA and is imitated here."""

import dataclasses

import pytest
import torch
from support import ROOT, STAND_IN, python, run
from tallyalloc import InstallError, _toolchain

BUILT = _toolchain.Torch.of(torch)
STRICT = ("-Wall", "-Wextra", "-Wshadow", "-Wconversion", "-Wno-missing-field-initializers", "-Werror")


@pytest.fixture
def for_rocm(tmp_path, monkeypatch):
    """This torch's headers with c10/cuda turned into c10/hip, as its build for ROCm does, and triton's HIP headers."""
    for name in ("ROCM_PATH", "ROCM_HOME"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "triton").symlink_to(BUILT.folder.parent / "triton")
    real, made = BUILT.folder / "include", tmp_path / "torch/include"
    (made / "c10").mkdir(parents=True)
    for path in (*real.iterdir(), *(real / "c10").iterdir()):
        if path not in (real / "c10", real / "c10/cuda"):
            (made / path.relative_to(real)).symlink_to(path)
    for path in (real / "c10/cuda").rglob("*.h"):
        _toolchain.hipify(path, made / str(path.relative_to(real)).replace("cuda", "hip").replace("CUDA", "HIP"))
    return dataclasses.replace(BUILT, folder=tmp_path / "torch", cuda=None, hip="7.1.25424")


def test_the_adapter_compiles_with_no_header_of_cuda(for_rocm, tmp_path):
    used = tmp_path / "headers"
    _toolchain.compile_part(for_rocm, "cuda", tmp_path / "adapter", (*STRICT, "-fsyntax-only", "-MD", "-MF", str(used)))
    headers = used.read_text()
    assert "c10/hip/HIPCachingAllocator.h" in headers and "hip/hip_runtime_api.h" in headers
    assert "c10/cuda/" not in headers and "cuda_runtime" not in headers


def test_what_the_back_end_spells_out_of_the_abi_agrees_with_the_headers_of_hip_7(for_rocm):
    flags = ["-std=c++20", "-fsyntax-only", "-D__HIP_PLATFORM_AMD__", f"-isystem{_toolchain.hip_include(for_rocm)}"]
    run([*_toolchain._compiler(), *flags, f"-I{ROOT}", ROOT / "backends/hip/hip_backend.cpp"])


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"hip": "9.0.1"}, r"built for HIP 9\.0\.1, whose headers were not found.*are of HIP 7.*ROCM_PATH"),
        ({"version": "2.10.0+rocm7.1"}, "for ROCm it needs torch 2.11 or later"),
    ],
)
def test_what_cannot_be_built_is_named(for_rocm, tmp_path, changes, complaint):
    with pytest.raises(InstallError, match=complaint):
        _toolchain.compile_part(dataclasses.replace(for_rocm, **changes), "cuda", tmp_path / "adapter")


@pytest.mark.skipif(not (STAND_IN / "hip/libamdhip64.so.7").exists(), reason="built without HIP")
def test_the_pluggable_route_and_the_ledger_mean_hip_by_cuda(tmp_path):
    # The choice goes by this name, and torch here has loaded CUDA's libraries too.
    (tmp_path / "libc10_hip.so").symlink_to(STAND_IN / "hip/libamdhip64.so.7")
    job = """
        import ctypes as c, sys, torch, tallyalloc
        from tallyalloc import _core, device
        c.CDLL(sys.argv[1])
        torch.version.cuda, torch.version.hip = None, "7.1"
        tallyalloc.install(route="pluggable")
        assert torch.cuda.get_allocator_backend() == "pluggable"

        library, hooks = c.CDLL(_core.library_path()), dict(_core.pluggable_hooks())
        library.tally_malloc.restype = c.c_void_p
        block = c.c_void_p(library.tally_malloc(c.c_size_t(1 << 20), 0, None))
        print(*(tallyalloc.allocated(it) for it in ("hip:0", "cuda:0", 0, torch.device("cuda"))))
        torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1
        print(device.max_memory_allocated("hip"), device.max_memory_allocated("cuda:0"))
        library.tally_free(block, c.c_size_t(0), 0, None)
        c.CFUNCTYPE(None)(hooks["set_reset_fn"])()
        print(tallyalloc.reserved("hip"), tallyalloc.stats("hip")["releases"])
    """
    printed = run(python(job, tmp_path / "libc10_hip.so"), LD_LIBRARY_PATH=STAND_IN).stdout
    assert printed.split() == ["1048576"] * 6 + ["0", "1"]
