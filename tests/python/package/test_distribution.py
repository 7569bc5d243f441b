"""pip gives a working package, outside the checkout, from a wheel, an sdist and a git URL."""

import json
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
from support import ON_A_GPU, ROOT, run

pytestmark = [
    pytest.mark.builds_a_package,
    pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout"),
]

#: It is the packaging that is under test, so the compiler may take short cuts.
QUICK = "-DCMAKE_CXX_FLAGS_RELEASE=-DNDEBUG"


@pytest.fixture(autouse=True)
def outside_the_checkout(monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    monkeypatch.setenv("CMAKE_ARGS", QUICK)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit, so that what is tested is what is here."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run(["git", "ls-files", "-z", "-co", "--exclude-standard"], cwd=ROOT).stdout.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, folder / name)
    for command in ("init", "add .", "-c user.name=tallyalloc -c user.email=tallyalloc commit -m snapshot"):
        run(["git", *command.split()], cwd=folder)
    return folder


def path_with(folder, *programs):
    folder.mkdir()
    for name in programs:
        (folder / name).symlink_to(shutil.which(name))
    return folder


def install_and_check(requirement, folder):
    environment = folder / "env"
    run([sys.executable, "-m", "venv", "--without-pip", environment])
    run([sys.executable, "-m", "pip", "--python", environment / "bin/python", "install", "--no-cache-dir", requirement])
    command = environment / "bin/tallyalloc"

    sample = run([command, "sample"], cwd=folder).stdout.strip()
    package = Path(sample).parents[1]
    assert package.is_relative_to(environment) and (package / "py.typed").exists()
    assert json.loads(run([command, "replay", "--json", sample], cwd=folder).stdout)["efficiency"] > 0.9
    assert all(word in run([command, "--help"]).stdout for word in ("replay", "run", "build-adapter"))
    assert "absl" not in run(["ldd", package / "bin/tallyalloc", *package.glob("**/*.so*")]).stdout

    assert "(RUNPATH)" not in run(["readelf", "-d", *package.glob("**/*.so*")]).stdout
    return command, package, sample


# The wheel is built from the sdist, just as pip builds one to install that.
def test_from_a_wheel_of_the_sdist_with_no_compiler(repository, tmp_path, monkeypatch):
    run([sys.executable, ROOT / "scripts/make_wheel.py", repository, tmp_path / "dist"])
    [wheel] = tmp_path.glob("dist/*manylinux*.whl")
    for name in ("TALLYALLOC_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(path_with(tmp_path / "tools", "ldd", "readelf")))
    command, package, sample = install_and_check(wheel, tmp_path)
    assert "this build has no" not in run([command, "info"]).stdout
    compared = json.loads(run([command, "compare", "--json", "--backend", "sim", sample], cwd=tmp_path).stdout)
    assert "cub" in [record["allocator"] for record in compared]

    # Only now does the environment see torch.
    (package.parent / "torch.pth").write_text(sysconfig.get_path("purelib"))
    job = "import torch; print(torch.arange(3).cuda().tolist(), torch.cuda.get_allocator_backend())"
    launcher = [command, "run", "--cpu", "--", command.with_name("python"), "-c"]
    result = run([*launcher, job], cwd=tmp_path, **ON_A_GPU)
    assert result.stdout == "[0, 1, 2] tallyalloc\n" and "cuda:0: peak 24.00 B" in result.stderr
    assert "compiling" not in result.stderr and not (tmp_path / "cache").exists()

    other = "import tallyalloc, torch; torch.version.git_version = 'another'; tallyalloc.install()"
    errors = run([command.with_name("python"), "-c", other], cwd=tmp_path, status=1, **ON_A_GPU).stderr
    assert "there is no C++ compiler" in errors and "came with adapters for PyPI's builds of torch 2." in errors


def test_from_a_git_url_and_without_the_gpu_back_ends(repository, tmp_path, monkeypatch):
    monkeypatch.setenv("CMAKE_ARGS", f"{QUICK} -DTALLY_CUDA=OFF -DTALLY_HIP=OFF -DTALLY_WERROR=ON")
    command, _, _ = install_and_check(f"git+file://{repository}", tmp_path)
    printed = run([command, "info"]).stdout
    assert "cuda: not available: this build has no CUDA back end" in printed
    assert "hip: not available: this build has no HIP back end" in printed
