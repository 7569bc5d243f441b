"""Names the way by which one object refers to another, and runs no code of either's."""

import sys
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

#: A module's attributes of these kinds are in dicts of their own.
_MODULE_TABLES = ("._modules", "._parameters", "._buffers")
_LONGEST_KEY = 40


def class_name(kind: type) -> str:
    name: str = vars(type)["__name__"].__get__(kind)
    return name


def _stored_attributes(owner: object) -> Iterator[tuple[str, object]]:
    """Its slots, and its __dict__ unless that is a property."""
    for kind in vars(type)["__mro__"].__get__(type(owner)):
        for name, field in list(vars(type)["__dict__"].__get__(kind).items()):
            if type(field) is types.MemberDescriptorType or (
                name == "__dict__" and type(field) is types.GetSetDescriptorType
            ):
                try:
                    yield name, field.__get__(owner)
                except (AttributeError, TypeError):
                    continue


class Namer:
    """Looks through each owner once for all of its `wanted` objects, as a list may be long."""

    def __init__(self, wanted: set[int]) -> None:
        self._wanted = wanted
        self._steps: dict[int, dict[int, str]] = {}

    def step(self, owner: object, target: object) -> str:
        """Such as ".name", "[3]" or "['key']". It is ".__dict__" for the table of an object's attributes."""
        if id(owner) not in self._steps:
            self._steps[id(owner)] = dict(self._steps_from(owner))
        return self._steps[id(owner)].get(id(target), "[...]")

    def _steps_from(self, owner: Any) -> Iterator[tuple[int, str]]:
        kind = type(owner)
        for sequence in (list, tuple, deque):
            if issubclass(kind, sequence):
                items = list(sequence.__iter__(owner))
                yield from ((id(it), f"[{at}]") for at, it in enumerate(items) if id(it) in self._wanted)
        if issubclass(kind, dict):
            for key, value in list(dict.items(owner)):
                if id(value) in self._wanted:
                    plain = (type(key) is str and len(key) <= _LONGEST_KEY) or (type(key) is int and abs(key) < 1 << 64)
                    yield id(value), f"[{key!r}]" if plain else "[...]"
        if kind is types.CellType:
            yield from ((it, "") for it in self._wanted)
        for name, value in _stored_attributes(owner):
            if name == "__dict__" and type(value) is dict:
                yield from ((id(it), f".{key}") for key, it in list(value.items()) if type(key) is str)
            yield id(value), f".{name}"


def tidied(steps: list[str]) -> list[str]:
    """As a program would write them."""
    result: list[str] = []
    for step in filter(None, steps):
        if result and result[-1] in (".__dict__", *_MODULE_TABLES) and step.startswith("['"):
            name = step[2:-2]
            result[-1] = f"[{name}]" if name.isdigit() else f".{name}"
        else:
            result.append(step)
    return result


def module_tables() -> list[tuple[str, dict[str, Any]]]:
    """The names and globals of the loaded modules. A lazy one is not woken."""
    field = vars(types.ModuleType)["__dict__"]
    loaded = list(sys.modules.items())
    return [(name, field.__get__(it)) for name, it in loaded if issubclass(type(it), types.ModuleType)]
