"""Installs tallyalloc when a process imports torch, and until then imports nothing.

Every Python under `tallyalloc run` executes this at start-up, whatever its version or environment.
"""

import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _install() -> None:
    import importlib.util

    # A Python of another environment can use the launcher's package, if it is of the same version.
    if "tallyalloc" not in sys.modules and importlib.util.find_spec("tallyalloc") is None:
        source = os.path.join(os.path.dirname(_FOLDER), "__init__.py")
        spec = importlib.util.spec_from_file_location("tallyalloc", source)
        assert spec is not None and spec.loader is not None
        sys.modules["tallyalloc"] = package = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(package)
        except (ImportError, SyntaxError) as error:
            del sys.modules["tallyalloc"]
            raise RuntimeError(f"tallyalloc is not installed for {sys.executable}; pip install it there") from error
    importlib.import_module("tallyalloc._launcher").install_in_this_process()


def _run_the_hidden_sitecustomize() -> None:
    ours = sys.modules.pop(__name__)
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    if "TALLYALLOC_INSTALL" in os.environ:
        # The program finds sys.modules as it would without us.
        watcher = __import__("tallyalloc_import_watcher")
        del sys.modules[watcher.__name__]
        watcher.after_importing("torch", _install)
    _run_the_hidden_sitecustomize()
