"""Compiling the adapter on first use, keeping it, and saying so when it does not fit."""

import dataclasses
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import BUILD, ON_A_GPU, TALLYALLOC, python, run
from tallyalloc import InstallError, _adapter, _core, _toolchain

INSTALL = """
    import tallyalloc, torch
    tallyalloc.install(cpu=True)
    print(torch.cuda.get_allocator_backend())
"""
BUILT = _toolchain.Torch.of(torch)


@pytest.fixture(scope="module")
def image_cache():
    """Built as for an image: by the command, with no GPU, and with no toolkit in sight."""
    return run([*TALLYALLOC, "build-adapter"], CUDA_HOME=None).stdout.splitlines()


@pytest.fixture
def cache(image_cache, tmp_path, monkeypatch):
    """A copy of it in another place, on a machine with no compiler and nowhere else to write."""
    folder = tmp_path / "moved cache"
    folder.mkdir()
    for path in image_cache:
        shutil.copy(path, folder)
    (tmp_path / "file").touch()
    for name, value in (("TALLYALLOC_CACHE", folder), ("XDG_CACHE_HOME", tmp_path / "file"), ("CXX", "no-such-c++")):
        monkeypatch.setenv(name, str(value))
    _adapter._load.cache_clear()
    return folder


def test_a_cache_can_be_moved_and_is_only_read(cache):
    before = {path: path.stat().st_mtime_ns for path in (cache, *cache.iterdir())}
    result = run(python(INSTALL))
    assert (result.stdout, result.stderr) == ("tallyalloc\n", "")
    assert {path: path.stat().st_mtime_ns for path in (cache, *cache.iterdir())} == before
    for path in cache.iterdir():
        assert "PATH" not in subprocess.run(["readelf", "-d", path], capture_output=True, text=True, check=True).stdout


def test_eight_ranks_that_start_at_once_compile_once(tmp_path):
    rank = f"""
        from pathlib import Path
        from tallyalloc._adapter import build_ahead
        from tallyalloc._toolchain import Torch
        print(*build_ahead(Torch(Path({str(BUILT.folder)!r}), {BUILT.version!r}, None), None))
    """
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: run(python(rank), TALLYALLOC_CACHE=tmp_path), range(8)))
    assert sum("compiling" in result.stderr for result in results) == 1
    (built,) = tmp_path.glob("[!.]*")
    assert {result.stdout for result in results} == {f"{built}\n"}


def test_a_torch_without_cuda_gets_the_cpu_served_even_with_nowhere_to_keep_the_adapter(cache):
    code = """
        import ctypes, tallyalloc, torch
        torch.version.cuda = None
        tallyalloc.install(pinned=True)
        tensor, figures = torch.ones(1000), (ctypes.c_uint64 * 1)()
        ctypes.CDLL("libtallyalloc.so.0").tally_get_figures(-1, -1, figures, ctypes.c_size_t(8))
        print(figures[0], torch.cuda.get_allocator_backend())
    """
    assert run(python(code), CXX=None, TALLYALLOC_CACHE=None, **ON_A_GPU).stdout == "4000 native\n"


@pytest.mark.parametrize(
    ("change", "running"),
    [({"version": "2.12.0+cu130"}, "torch 2.12.0+cu130"), ({"cuda": "12.8"}, "CUDA 12.8"), ({}, "tallyalloc 9.9.9")],
)
def test_another_version_is_named_beside_the_built_one_with_the_cure(cache, monkeypatch, change, running):
    built = f"torch {BUILT.version} (commit {BUILT.commit[:8]}), CUDA {BUILT.cuda} and tallyalloc {_core.STAMP}"
    if not change:
        monkeypatch.setattr(_core, "STAMP", "9.9.9")
    with pytest.raises(InstallError) as failure:
        _adapter.entry_point(dataclasses.replace(BUILT, **change), "cuda", "cuda")
    first, second, cure, other_route = str(failure.value).splitlines()
    assert running in first and "'no-such-c++', was not found" in first
    assert f"was built for {built}" in second
    assert "tallyalloc build-adapter" in cure and 'install(route="pluggable")' in other_route


def test_a_cut_off_or_renamed_file_is_never_loaded(cache):
    cpu, cuda = sorted(cache.iterdir())
    whole = cuda.read_bytes()
    for content, complaint in (
        (whole[:5000], "is damaged"),
        (whole[1:], "is damaged"),
        (cpu.read_bytes(), "was built"),
    ):
        cuda.write_bytes(content)
        with pytest.raises(InstallError, match=complaint):
            _adapter.entry_point(BUILT, "cuda", "cuda")


def test_with_no_compiler_nothing_is_installed_and_the_offered_route_works(cache):
    shutil.rmtree(cache)
    code = """
        import tallyalloc, torch
        try:
            tallyalloc.install()
        except tallyalloc.InstallError as error:
            print(error)
        tallyalloc.install(route="pluggable")
        print(torch.arange(3).cuda().tolist(), torch.cuda.get_allocator_backend())
    """
    printed = run(python(code), CXX=None, PATH=cache, **ON_A_GPU).stdout
    assert "there is no C++ compiler" in printed and 'install(route="pluggable")' in printed
    assert printed.endswith("[0, 1, 2] pluggable\n")


def test_headers_of_another_cuda_are_refused():
    with pytest.raises(
        InstallError, match=r"built for CUDA 14\.1, whose headers were not found.*are of CUDA 13.*pip install"
    ):
        _toolchain.cuda_includes(dataclasses.replace(BUILT, cuda="14.1"))


@pytest.mark.parametrize(
    ("owner", "name", "value", "complaint"),
    [
        (torch, "__version__", "2.8.0", "needs torch 2.9 or later, and this is 2.8.0"),
        (torch.version, "cuda", "11.8", "CUDA 12 or later, and this is for 11.8"),
    ],
    ids=["old", "old CUDA"],
)
def test_an_unsupported_torch_is_named(monkeypatch, owner, name, value, complaint):
    monkeypatch.setattr(owner, name, value)
    with pytest.raises(InstallError, match=complaint):
        _toolchain.Torch.of(torch)


def test_another_build_of_the_library_in_the_process_is_named(tmp_path):
    library = (BUILD / "package/tallyalloc/lib/libtallyalloc.so.0").read_bytes()
    other = tmp_path / "libtallyalloc.so.0"
    other.write_bytes(library.replace(_core.VERSION.encode(), b"9" * len(_core.VERSION)))
    errors = run([*TALLYALLOC, "run", "--env"], status=3, LD_PRELOAD=other).stderr
    assert f"package is build {_core.STAMP}" in errors and f"version 99999 at {other}" in errors
