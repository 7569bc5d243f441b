"""Runs a function as soon as the process has imported a module.

`sitecustomize` imports this on its own, before the package, so it may use nothing of the package.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType


class _Watcher:
    def __init__(self, name: str, action: Callable[[], None], before: Callable[[], None] | None) -> None:
        self._name = name
        self._action = action
        self._before = before

    # Libraries look a module up without importing it, so being asked is not yet the moment.
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            if self._before is not None:
                self._before()
            execute(module)
            if module.__name__ == self._name and self in sys.meta_path:
                sys.meta_path.remove(self)
                self._action()

        vars(spec.loader)["exec_module"] = execute_and_act
        return spec


def after_importing(name: str, action: Callable[[], None], before: Callable[[], None] | None = None) -> None:
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Watcher(name, action, before))
