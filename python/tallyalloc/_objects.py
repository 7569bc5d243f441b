"""The tensors that a model, an optimizer or a container stands for."""

import gc
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Set, ValuesView
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _core
from ._storages import storages_of

if TYPE_CHECKING:
    import torch

_CONTAINERS = (list, tuple, deque, Set, Mapping, ValuesView)


def with_gradients(tensors: Iterable["torch.Tensor"]) -> list["torch.Tensor"]:
    own = list(tensors)
    return own + [it.grad for it in own if (it.is_leaf or it.retains_grad) and it.grad is not None]


def addresses_of(tensors: Iterable["torch.Tensor"]) -> list[int]:
    return [it.address for it in storages_of(tensors) if it.address > 0]


def _tensors_of(value: object) -> Iterator["torch.Tensor"]:
    import torch

    seen: dict[int, object] = {}
    waiting = [value]
    while waiting:
        item = waiting.pop()
        if id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, torch.Tensor):
            yield item
        elif isinstance(item, torch.nn.Module):
            waiting += [*item.parameters(), *item.buffers()]
        elif isinstance(item, torch.optim.Optimizer):
            # Its parameters are the model's, which may go on generating. A wrapper has the state in an inner optimizer.
            waiting += [item.state, *(it for it in vars(item).values() if isinstance(it, torch.optim.Optimizer))]
        elif isinstance(item, _CONTAINERS):
            waiting += item.values() if isinstance(item, Mapping) else item


class Named(NamedTuple):
    """An object that the program has named in a pause or a resume."""

    name: str
    tensors: list["torch.Tensor"]

    @classmethod
    def of(cls, value: object) -> "Named":
        torch, name = sys.modules.get("torch"), type(value).__name__
        kinds = (torch.Tensor, torch.nn.Module, torch.optim.Optimizer, *_CONTAINERS) if torch else ()
        if isinstance(value, Iterator) and not (value := list(value)):
            raise ValueError(f"the {name} is empty or used up; name the model itself, or a list of its tensors")
        if not isinstance(value, kinds):
            raise TypeError(
                f"cannot take an object of the type {name}: name a module, an optimizer, a tensor or a container "
                "of these. A region's name is a str"
            )
        return cls(name, with_gradients(_tensors_of(value)))


def instances(objects: Iterable[object], *kinds: type) -> list[Any]:
    """Unlike isinstance(), this runs no code of a proxy's."""
    return [it for it in objects if issubclass(type(it), kinds)]


def training_state_on_device(regions: list[str]) -> int:
    """The bytes of gradients and optimizer state that are not paused, of the parameters in these regions."""
    import torch

    found = instances(gc.get_objects(), torch.nn.Parameter, torch.optim.Optimizer)
    inside = [
        parameter
        for parameter in found
        if type(parameter) is torch.nn.Parameter
        and any(it and it[0] in regions and not it[1] for it in _core.places_of(addresses_of([parameter])))
    ]
    states = [vars(it).get("state", {}) for it in instances(found, torch.optim.Optimizer)]
    own = [[it.grad, *(state[it] for state in states if it in state)] for it in inside]
    devices = {it.device for it in inside}
    storages = [it for it in storages_of(_tensors_of(own)) if it.address > 0 and it.device in devices]
    places = _core.places_of([it.address for it in storages])
    return sum(it.size for it, place in zip(storages, places, strict=True) if place and place[1])
