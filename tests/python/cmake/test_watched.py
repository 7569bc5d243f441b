"""A C++ program that is built with pkg-config, in `top` and in a report."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest
from support import MIB, run

SOURCE = Path(__file__).with_name("watched.cpp")


def line_of(comment):
    return next(at for at, it in enumerate(SOURCE.read_text().splitlines(), 1) if it.endswith(f"// {comment}"))


@pytest.mark.parametrize("debug", ["-g", "-g0"])
def test_every_instance_is_shown_and_reported_with_its_callers(debug, prefix, tmp_path):
    (folder,) = prefix.glob("lib*/**/pkgconfig")
    flags = shlex.split(run(["pkg-config", "--cflags", "--libs", "tallyalloc"], PKG_CONFIG_PATH=folder).stdout)
    run(["c++", "-std=c++17", "-O2", debug, SOURCE, *flags, f"-Wl,-rpath,{folder.parent}", "-o", tmp_path / "watched"])
    variables = os.environ | {"TALLYALLOC_CONF": f"lines=on,top=on,oom_reports={tmp_path}/reports"}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(tmp_path / "watched", env=variables, text=True, **pipes) as process:
        assert process.stdout.readline() == "ready\n"
        rows = json.loads(run([prefix / "bin/tallyalloc", "top", "--once", "--json"]).stdout)
        errors = process.communicate()[1]

    def place(comment):
        return f"watched.cpp:{line_of(comment)} in " if debug == "-g" else ""

    holder = {"name": f"{place('weights')}engine::load_weights", "bytes": 8 * MIB, "blocks": 1}
    assert sorted((it["allocator"], it["holders"]) for it in rows if it["pid"] == process.pid) == [
        (201, [holder]),
        (202, [holder]),
    ]
    [trace] = (tmp_path / "reports").iterdir()
    assert errors.count("\n") == 1 and str(trace) in errors
    assert run([prefix / "bin/tallyalloc", "explain", trace]).stdout.startswith(f"Leak: {place('leak')}main has gained")
