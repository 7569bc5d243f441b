"""A project outside the checkout builds and runs by each route, and gets nothing that it did not ask for."""

import json
import re
import shlex
import shutil
import tarfile
from pathlib import Path

import pytest
import tallyalloc
from support import ROOT, run

OWN_FLAGS = {"-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wconversion", "-Werror", "-Wold-style-cast"}
OWN_FLAGS |= {"-std=gnu++17", "-std=gnu99"}
#: The package's own variables, and those of CMake's modules that it uses.
NEW_VARIABLES = re.compile("tallyalloc_|TALLY_|FETCHCONTENT_|__cmake_|FIND_PACKAGE_MESSAGE_|CMAKE_HAVE_LIBC_PTHREAD")


@pytest.fixture
def consumer(tmp_path):
    return shutil.copytree(Path(__file__).with_name("consumer"), tmp_path / "consumer")


def configure(consumer, *options, status=0):
    return run(["cmake", "-G", "Ninja", "-S", consumer, "-B", consumer / "build", *options], status=status)


def build_and_check(consumer):
    build = consumer / "build"
    (build / "consumer").unlink(missing_ok=True)
    run(["cmake", "--build", build, "--parallel", 1])
    assert run([build / "consumer"]).stdout == f"{tallyalloc.__version__} 123\n"

    before, after = (
        dict(line.split("=", 1) for line in (build / name).read_text().splitlines()) for name in ("before", "after")
    )
    assert {name: after.get(name) for name in before} == before
    assert [name for name in after.keys() - before.keys() if not NEW_VARIABLES.match(name)] == []

    commands = json.loads((build / "compile_commands.json").read_text())
    assert sorted(Path(it["file"]).name for it in commands) == ["consumer.cpp", "from_c.c"]
    for it in commands:
        (added,) = {word for word in shlex.split(it["command"]) if word.startswith("-")} - OWN_FLAGS - {"-o", "-c"}
        assert [it.name for it in Path(added.removeprefix("-I")).iterdir()] == ["tallyalloc"]
    link = run(["ninja", "-C", build, "-t", "commands", "-s", "consumer"]).stdout
    assert re.findall(r"lib\w+(?=\.a|\.so)| -l\w+", link) == ["libtallyalloc"]

    run(["cmake", "--install", build, "--prefix", consumer / "prefix"])
    assert [it.name for it in consumer.glob("prefix/**/*") if it.is_file()] == ["consumer"]


def test_find_package(consumer, prefix):
    options = ["-DROUTE=find_package", f"-DCMAKE_PREFIX_PATH={prefix}"]
    configure(consumer, *options, "-DWANTED=0.1")
    build_and_check(consumer)
    assert "compatible" in configure(consumer, *options, "-DWANTED=1.0", status=1).stderr


@pytest.mark.builds_a_package
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_fetchcontent_and_add_subdirectory(consumer, tmp_path):
    with tarfile.open(tmp_path / "tallyalloc.tar", "w") as archive:
        for name in run(["git", "ls-files", "-z", "-co", "--exclude-standard"], cwd=ROOT).stdout.split("\0"):
            if (ROOT / name).is_file():
                archive.add(ROOT / name, f"tallyalloc/{name}")
    configure(consumer, "-DROUTE=FetchContent", f"-DFROM={archive.name}")
    build_and_check(consumer)
    assert (consumer / "build/libraries/libtallyalloc.so.0").exists()

    # From the same folders, so that the library's objects need not be compiled again.
    (consumer / "build/CMakeCache.txt").unlink()
    source = consumer / "build/_deps/tallyalloc-src"
    configure(consumer, "-DROUTE=add_subdirectory", f"-DFROM={source}")
    build_and_check(consumer)


def test_the_library_has_a_soname_needs_only_the_system_and_exports_only_its_api(prefix):
    (library,) = prefix.glob("lib*/**/libtallyalloc.so")
    dynamic = run(["readelf", "-d", library]).stdout
    assert "soname: [libtallyalloc.so.0]" in dynamic and "PATH)" not in dynamic
    needed = set(re.findall(r"Shared library: \[(?:lib)?([a-z_+]+)", dynamic))
    assert "c" in needed and needed <= {"stdc++", "gcc_s", "c", "m", "dl", "pthread", "rt", "ld"}

    exported = set(run(["nm", "-D", "--defined-only", "--format=just-symbols", library]).stdout.split())
    headers = "".join(it.read_text() for it in prefix.glob("include/tallyalloc/*.h"))
    declared = set(re.findall(r"^TALLY_API [^(]*?(tally_\w+)\(", headers, re.MULTILINE))
    # These two are for the Python package, which works with no other build.
    assert exported == declared | {"tally_private_bridge", "tally_private_free"}


def test_the_command_is_installed(prefix):
    assert tallyalloc.__version__ in run([prefix / "bin/tallyalloc", "info"]).stdout
