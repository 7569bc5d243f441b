"""Tells the library where each torch module is in its model, as the model is put together."""

import functools
import gc
import sys
import weakref
from typing import Any

from . import _core
from ._objects import instances
from ._text import encodable

_watched: dict[int, "weakref.ref[Any]"] = {}


def _watch(module: object) -> None:
    key = id(module)

    # The module's globals may be gone by the time of the last models.
    def forget(_: object, watched: Any = _watched, remove: Any = _core.remove_module) -> None:
        del watched[key]
        remove(key)

    if key not in _watched:
        _watched[key] = weakref.ref(module, forget)


def _add(parent: object, name: str, child: object) -> None:
    if child is not None and not sys.modules["torch"].compiler.is_dynamo_compiling():
        _watch(parent)
        _watch(child)
        _core.add_module(id(parent), encodable(str(name)), id(child))


def _add_children(module: object) -> None:
    children = vars(module).get("_modules")
    for name, child in list(children.items()) if isinstance(children, dict) else ():
        _add(module, name, child)


def follow(torch: Any) -> None:
    torch.nn.modules.module.register_module_module_registration_hook(_add)
    original = torch.nn.Module.__setstate__

    # A model that is copied or unpickled registers nothing.
    @functools.wraps(original)
    def set_state(self: object, state: object) -> None:
        original(self, state)
        _add_children(self)

    torch.nn.Module.__setstate__ = set_state
    for module in instances(gc.get_objects(), torch.nn.Module):
        _add_children(module)
