"""Settings at run time, and versions."""

import contextlib
import platform
import sys
from collections.abc import Iterator

from . import _children, _core, _lines, _served, _settings


def get_flags() -> dict[str, str]:
    """Every setting, in a form that `set_flags` takes."""
    return _settings.apply("")


def set_flags(**settings: _settings.Value) -> dict[str, str]:
    """Changes all the settings given, or raises ValueError and changes none. Returns what they were before."""
    text = _settings.as_text(settings)
    before = _settings.apply(text)
    _lines.follow_setting()
    if _served.served:
        _children.pass_on(frozenset(_served.served), text)
    return {key: before[key.lower()] for key in settings}


@contextlib.contextmanager
def flags(**settings: _settings.Value) -> Iterator[None]:
    """Changes settings, for all threads, until the end of a `with` block."""
    before = set_flags(**settings)
    try:
        yield
    finally:
        # One at a time: one that can no longer change must not hold the others back.
        with contextlib.ExitStack() as restoring:
            for key, value in before.items():
                restoring.callback(set_flags, **{key: value})


def version() -> dict[str, dict[str, str | None]]:
    """The versions that tallyalloc was `"built"` with and is `"running"` with. None is absent, or not in use."""
    built_cuda, driver = _core.cuda_versions()
    torch = sys.modules.get("torch")
    running_torch = str(torch.__version__) if torch else None
    return {
        "built": {
            "tallyalloc": _core.VERSION,
            "cuda": built_cuda or None,
            "python": _core.PYTHON_VERSION,
            # An adapter is loaded only into the torch that it was built for.
            "torch": running_torch if _served.served - {"pluggable"} else None,
        },
        "running": {
            "tallyalloc": _core.library_version(),
            "cuda": driver or None,
            "python": platform.python_version(),
            "torch": running_torch,
        },
    }
