"""Installs tallyalloc when a process imports torch, and until then imports nothing.

Every Python under `tallyalloc run` executes this at start-up, whatever its version or environment.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_FOLDER = os.path.dirname(os.path.abspath(__file__))


class _TorchWatcher:
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    # Libraries look torch up without importing it, so being asked is not yet the moment.
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "torch":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == "torch" and self in sys.meta_path:
                sys.meta_path.remove(self)
                self._action()

        vars(spec.loader)["exec_module"] = execute_and_act
        return spec


def after_importing_torch(action: Callable[[], None]) -> None:
    if "torch" in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _TorchWatcher(action))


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
        after_importing_torch(_install)
    _run_the_hidden_sitecustomize()
