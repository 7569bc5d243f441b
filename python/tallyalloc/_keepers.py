"""Finds what keeps blocks alive: a way from a variable to their tensors.

It follows the garbage collector's references, so it runs none of the user's code, and it keeps nothing afterwards.
"""

import atexit
import contextlib
import functools
import gc
import itertools
import sys
import time
import types
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from . import _core
from ._references import Namer, class_name, module_tables, tidied
from ._text import encodable

_SECONDS = 5
_GRAPH = " (graph)"


class Keeper(NamedTuple):
    #: Such as "`results` in `main`, through an autograd graph". It is "" if none was found.
    text: str
    is_model_state: bool


class _Way(NamedTuple):
    #: The function or module that the first step is a variable of, or the bound method that it is the object of.
    place: str
    steps: tuple[str, ...]
    through_graph: bool
    is_model_state: bool


@functools.cache
def _saved_fields(kind: type) -> list[Any]:
    """Those of an autograd node that give its saved tensors without unpacking them."""
    fields = (it for base in kind.__mro__ for it in vars(base).items() if type(it[1]) is types.GetSetDescriptorType)
    return [field for name, field in fields if name.startswith("_raw_saved_")]


class _Search:
    def __init__(self, wanted: set[int]) -> None:
        self._wanted = wanted
        self._deadline = time.monotonic() + _SECONDS
        self._torch: Any = sys.modules.get("torch")
        self._array = getattr(sys.modules.get("cupy"), "ndarray", ())
        #: By id: each object that has been met, which also keeps its id its own, and the one that led to it.
        self._met: dict[int, tuple[object, object]] = {}
        self._roots: dict[int, tuple[str, str]] = {}
        #: The steps that the garbage collector does not know.
        self._special: dict[int, str] = {}
        self._waiting: deque[object] = deque()
        self._with_graphs: deque[Any] = deque()
        self._nodes: dict[int, object] = {}
        self._found: dict[int, object] = {}

    def run(self, variables: list[tuple[str, str, object]]) -> dict[int, _Way]:
        """It starts at the main module and goes inward, as an outer function's variable outlives an inner one's."""
        tables = module_tables()
        for it in (sys.modules, *sys.modules.copy().values(), *(table for _, table in tables)):
            self._met[id(it)] = (it, None)
        main = [("__main__", *it) for name, table in tables if name == "__main__" for it in list(table.items())]
        self._explore([main, *(list(it) for _, it in itertools.groupby(variables, key=lambda it: it[0]))])
        if self._goes_on():
            self._explore([[(name, *it) for name, table in tables for it in list(table.items())]])
        chains = {address: list(self._chain_to(it))[::-1] for address, it in self._found.items()}
        namer = Namer({id(it) for chain in chains.values() for it in chain})
        return {address: self._way_along(chain, namer) for address, chain in chains.items()}

    def _goes_on(self) -> bool:
        return bool(self._wanted) and time.monotonic() < self._deadline

    def _meet(self, found: object, owner: object, step: str) -> bool:
        if id(found) in self._met:
            return False
        self._met[id(found)] = (found, owner)
        self._special[id(found)] = step
        return True

    def _explore(self, scopes: list[list[tuple[str, str, object]]]) -> None:
        for roots in scopes:
            for place, name, value in roots:
                if type(name) is str and self._meet(value, None, ""):
                    self._roots[id(value)] = (place, name)
                    self._waiting.append(value)
            self._follow_references()
        while self._with_graphs and self._goes_on():
            self._follow_graph(self._with_graphs.popleft())
            self._follow_references()

    def _follow_references(self) -> None:
        met, waiting, is_tracked = self._met, self._waiting, gc.is_tracked
        tensor = self._torch.Tensor if self._torch else ()
        while waiting and self._goes_on():
            owner = waiting.popleft()
            if issubclass(type(owner), tensor):
                self._look_at_tensor(owner)
            elif issubclass(type(owner), self._array):
                self._note(self._array.data.__get__(owner).mem.ptr, owner)  # type: ignore[union-attr]
            for it in gc.get_referents(owner):
                # A dict or tuple of nothing but arrays may not be tracked.
                if id(it) not in met and (is_tracked(it) or issubclass(type(it), (dict, tuple, self._array))):
                    met[id(it)] = (it, owner)
                    waiting.append(it)

    def _note(self, address: int, holder: object) -> None:
        if address in self._wanted:
            self._wanted.remove(address)
            self._found[address] = holder

    def _look_at_tensor(self, tensor: Any) -> None:
        base = self._torch._C.TensorBase
        try:
            if not base.requires_grad.__get__(tensor):
                pass
            elif not base.is_leaf.__get__(tensor):
                self._with_graphs.append(tensor)
            elif (gradient := base.grad.__get__(tensor)) is not None and self._meet(gradient, tensor, ".grad"):
                self._waiting.append(gradient)
            self._note(self._torch._C._data_address(tensor), tensor)
        except RuntimeError:
            pass  # It has no memory of its own.

    def _follow_graph(self, tensor: Any) -> None:
        nodes = []
        with contextlib.suppress(RuntimeError):
            nodes.append(self._torch._C.TensorBase.grad_fn.__get__(tensor))
        custom = self._torch._C._FunctionBase
        while nodes and self._goes_on():
            node = nodes.pop()
            if node is None or id(node) in self._nodes:
                continue
            self._nodes[id(node)] = node
            is_custom = issubclass(type(node), custom)
            if is_custom and self._meet(node, tensor, _GRAPH):
                self._waiting.append(node)
            nodes += [it for it, _ in (custom.next_functions.__get__(node) if is_custom else node.next_functions)]
            for saved in self._saved_by(node, custom if is_custom else type(node)):
                if self._meet(saved, tensor, _GRAPH):
                    self._waiting.append(saved)

    @staticmethod
    def _saved_by(node: Any, kind: type) -> Iterator[object]:
        for field in _saved_fields(kind):
            # A backward pass has freed it.
            with contextlib.suppress(RuntimeError):
                saved = field.__get__(node)
                yield from [it.data for it in (saved if type(saved) is tuple else (saved,)) if it is not None]

    def _chain_to(self, found: object) -> Iterator[object]:
        while found is not None:
            yield found
            found = self._met[id(found)][1]

    def _way_along(self, chain: list[object], namer: Namer) -> _Way:
        place, first = self._roots[id(chain[0])]
        steps = [first]
        if first == "self" and type(chain[0]) is not types.CellType:
            place, steps = "", [class_name(type(chain[0]))]
        for at in range(1, len(chain)):
            owner, target = chain[at - 1 : at + 1]
            step = self._special.get(id(target)) or namer.step(owner, target)
            if step == _GRAPH:
                return _Way(place, tuple(tidied(steps)), True, False)
            if issubclass(type(owner), type):
                place, steps = "", [class_name(owner), ".__dict__"]  # type: ignore[arg-type]
            elif step == ".__self__":
                place, steps = "".join(tidied(steps)), [class_name(type(target))]
            elif steps[-1] == ".__closure__" and type(function := chain[at - 2]) is types.FunctionType:
                place, steps = function.__name__, [function.__code__.co_freevars[int(step[1:-1])]]
            else:
                steps.append(step)
        return _Way(place, tuple(tidied(steps)), False, self._is_model_state(chain, steps))

    def _is_model_state(self, chain: list[object], steps: list[str]) -> bool:
        if self._torch is None:
            return False
        kinds = (self._torch.nn.Parameter, self._torch.optim.Optimizer)
        return "._buffers" in steps or any(issubclass(type(it), kinds) for it in chain)


def _keeper_of(ways: list[_Way]) -> Keeper:
    """The variable that keeps the most, and as much of the way as most of its blocks share."""
    if not ways:
        return Keeper("", False)
    (place, first), _ = Counter((it.place, it.steps[0]) for it in ways).most_common(1)[0]
    group, steps = [it for it in ways if (it.place, it.steps[0]) == (place, first)], [first]
    while next_steps := Counter(it.steps[len(steps)] for it in group if len(it.steps) > len(steps)):
        step, count = next_steps.most_common(1)[0]
        if 2 * count <= len(group):
            break
        group = [it for it in group if it.steps[len(steps) : len(steps) + 1] == (step,)]
        steps.append(step)
    text = f"`{''.join(steps)}`" + (f" in `{place}`" if place else "")
    if 2 * sum(it.through_graph for it in group) > len(group):
        text += ", through an autograd graph"
    return Keeper(encodable(text), 2 * sum(it.is_model_state for it in ways) > len(ways))


def find(samples: Sequence[Sequence[int]]) -> list[Keeper]:
    """A keeper for each list of blocks, in a few seconds at most."""
    variables, torch = _core.running_variables(), sys.modules.get("torch")
    with contextlib.ExitStack() as ending:
        # A collection would run finalizers, and take longer than the search.
        if gc.isenabled():
            gc.disable()
            ending.callback(gc.enable)
        if torch is not None:
            ending.enter_context(torch._C.DisableTorchFunction())
        ways = _Search({it for blocks in samples for it in blocks}).run(variables)
    return [_keeper_of([ways[it] for it in blocks if it in ways]) for blocks in samples]


@functools.cache
def search_at_failures() -> None:
    _core.set_keeper_search(find)
    atexit.register(_core.set_keeper_search, None)
