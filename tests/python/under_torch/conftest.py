"""Runs each test in a process of its own, forked from one that has imported torch and never starts CUDA.

A test marked `everywhere` or `ours` finds its allocator installed, with the settings of `tallyalloc run`: as they are
for "pages", and with mode=segments for "segments". `setup` gives arguments for
install(), and with `env` variables for the stand-in.
"""

import faulthandler
import inspect
import os
import pickle
import sys
import tempfile
import traceback

import pytest

pytest.register_assert_rewrite("rig")

import rig  # noqa: E402
from support import ON_A_GPU, REAL_GPU, install_as_run_does  # noqa: E402


def pytest_configure(config):
    config.addinivalue_line("markers", "setup(env, **arguments): the machine, and arguments for install()")


@pytest.fixture(autouse=True)
def allocator(request):
    return getattr(request, "param", None)


@pytest.fixture(scope="session", autouse=True)
def adapter():
    rig.load_adapter()


@pytest.fixture(scope="session")
def probe(tmp_path_factory):
    return rig.build_probe(tmp_path_factory.mktemp("probe"))


def _run_here(item):
    arguments = {name: value for marker in item.iter_markers("setup") for name, value in marker.kwargs.items()}
    os.environ.update(ON_A_GPU | {"STAND_IN_DEVICES": "2"} | arguments.pop("env", {}))
    chosen = item.funcargs["allocator"]
    if chosen in ("pages", "segments"):
        install_as_run_does(**({"mode": "segments"} if chosen == "segments" else {}) | arguments)
    item.obj(**{name: item.funcargs[name] for name in inspect.signature(item.obj).parameters})
    if not REAL_GPU:
        assert rig.driver.take_violations() == b""


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    with tempfile.TemporaryFile() as outcome:
        child = os.fork()
        if child == 0:
            faulthandler.dump_traceback_later(300, exit=True, file=sys.__stderr__)
            result = None
            try:
                _run_here(pyfuncitem)
            except pytest.skip.Exception as reason:
                result = ("skip", str(reason))
            except BaseException:
                result = ("fail", traceback.format_exc())
            pickle.dump(result, outcome)
            outcome.flush()
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        outcome.seek(0)
        result = pickle.load(outcome) if status == 0 else ("fail", f"the test's process ended with status {status}")
    if result is not None:
        if result[0] == "skip":
            pytest.skip(result[1])
        pytest.fail(result[1], pytrace=False)
    return True
