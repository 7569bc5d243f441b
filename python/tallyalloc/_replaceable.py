"""Which contents a program can put back after `pause(keep=False)`, and which it cannot."""

import gc
import sys
import weakref
from collections import defaultdict
from typing import Any

from . import _core
from ._objects import Named, addresses_of, instances, with_gradients
from ._storages import leaves_of, tensors_in


class _Frozen:
    """gc.freeze(), which servers call, hides objects from gc.get_objects(). One walk finds them."""

    modules: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
    #: Made after the latest walk. It is hidden too once the program has frozen again.
    marker: list[None] | None = None


def _reachable_from(roots: list[object]) -> list[object]:
    found = {id(it): it for it in roots}
    while roots:
        new = {id(it): it for it in filter(gc.is_tracked, gc.get_referents(*roots)) if id(it) not in found}
        found |= new
        roots = list(new.values())
    return list(found.values())


def _living_modules() -> list[Any]:
    module = sys.modules["torch"].nn.Module
    objects = gc.get_objects()
    if gc.get_freeze_count() > 0 and not any(it is _Frozen.marker for it in objects):
        roots = [sys.modules, *(value for _, _, value in _core.running_variables()), *objects]
        _Frozen.modules.update((id(it), it) for it in instances(_reachable_from(roots), module))
        _Frozen.marker = []
    return instances(objects, module) + list(_Frozen.modules.values())


def hidden_state() -> list[int]:
    """The blocks that modules have outside their state dicts, which loading one therefore does not restore.

    A plain attribute counts only in a region that has parameters too. Elsewhere it is taken for a cache.
    """
    parameters: list[Any] = []
    saved: list[Any] = []
    unsaved: list[Any] = []
    attributes: list[Any] = []
    for module in _living_modules():
        fields = dict(vars(module))
        parameters += [it for _, it in fields.pop("_parameters", {}).items() if it is not None]
        for name, buffer in fields.pop("_buffers", {}).items():
            if buffer is not None:
                (unsaved if name in fields.get("_non_persistent_buffers_set", ()) else saved).append(buffer)
        attributes += tensors_in(fields)
    with_weights = {it[0] for it in _core.places_of(addresses_of(parameters)) if it}
    others = list(set(addresses_of(attributes)) - set(addresses_of(parameters + saved)))
    beside_weights = [
        at for at, it in zip(others, _core.places_of(others), strict=True) if it and it[0] in with_weights
    ]
    return addresses_of(unsaved) + beside_weights


def _is_dense(tensor: Any) -> bool:
    """Whether its elements lie side by side, in any order of its dimensions."""
    steps = sorted((step, length) for step, length in zip(tensor.stride(), tensor.shape, strict=True) if length > 1)
    return [step for step, _ in steps] == [1, *(step * length for step, length in steps)][:-1]


def partly_named(objects: list[Named]) -> list[int]:
    """The blocks of which the named tensors are only views, so that the rest may be another tensor's."""
    sizes, parts = {}, defaultdict(list)
    for tensor, storage in leaves_of(tensor for it in objects for tensor in it.tensors):
        if storage.address < 0:
            continue
        sizes[storage.address] = storage.size
        if not tensor.is_nested and _is_dense(tensor):
            parts[storage.address].append((tensor.storage_offset() * tensor.element_size(), tensor.nbytes))

    def is_covered(address: int) -> bool:
        end = 0
        for start, size in sorted(parts[address]):
            end = max(end, start + size) if start <= end else end
        return end >= sizes[address]

    return [it for it in sizes if not is_covered(it)]


def within_reach() -> list[int]:
    """The blocks that Python has a tensor for. Any other is a library's own."""
    torch = sys.modules["torch"]
    return addresses_of(with_gradients(it for it in gc.get_objects() if type(it) in (torch.Tensor, torch.nn.Parameter)))
