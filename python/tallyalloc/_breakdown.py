"""Who holds the live memory."""

import bisect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _core
from ._ledger import warn_unless_in_use
from ._lines import Site, names_of
from ._storages import Storage, storages_of, tensors_in
from ._text import Table, format_bytes

if TYPE_CHECKING:
    import torch

_GROUPS = ("device", "tag", "role", "dtype", "line", "module", "path", "library")
_Key = tuple[str, str | None, str, str | None, Site]


class _Fields(NamedTuple):
    #: Such as "cuda:0". Memory that is not on it has "cuda:0 paused" or "cuda:0 overflowed".
    device: str
    #: Such as "train/optimizer". It is "" for no tag, and None for a given object's memory that is not tallyalloc's.
    tag: str | None
    #: "parameters", "gradients", "optimizer state" or "other".
    role: str
    #: Such as "float32". None unless a given object has the memory.
    dtype: str | None
    bytes: int


class Holding(_Fields):
    """As a tuple it has the five fields above. These four are attributes alone."""

    #: Such as "train.py:88", where the blocks were allocated. It is "" unless the setting `lines` is on.
    line = ""
    #: The class of the innermost torch module that was running there, or "".
    module = ""
    #: That module's place in its model, such as "encoder.layer.3.output", or "".
    path = ""
    #: The innermost line of the library that `line` had called, or "".
    library = ""
    _shown: tuple[str, ...] = ("",) * 4

    @classmethod
    def _of(cls, key: _Key, size: int) -> "Holding":
        row = cls(*key[:4], size)
        row.line, row.module, row.path, row.library = names_of(key[4])
        row._shown = names_of(key[4], summed=True)
        return row


class Share(NamedTuple):
    """One part of a whole GPU."""

    device: str
    #: "live", "idle_cache", "idle_pools", "this_process", "other_process", "unattributed" or "free".
    part: str
    description: str
    bytes: int
    #: Of another process. Otherwise 0 and "".
    pid: int
    name: str


@dataclass(frozen=True, repr=False)
class Breakdown:
    """Requested bytes, the largest first on each device. It prints as a table."""

    rows: tuple[Holding, ...]
    #: They add up to the total of each GPU that is in use.
    shares: tuple[Share, ...] = ()

    def by(self, *fields: str) -> dict[Any, int]:
        """The sums for each value of one field, or for each combination of several."""
        if not fields or not set(fields) <= set(_GROUPS):
            raise ValueError(f"by() takes some of {', '.join(_GROUPS)}, not {fields}")
        sums: Counter[Any] = Counter()
        for row in self.rows:
            values = tuple(getattr(row, field) for field in fields)
            sums[values if len(fields) > 1 else values[0]] += row.bytes
        return dict(sums.most_common())

    def _table(self) -> Table:
        """The layers of a model are summed."""
        sums: Counter[tuple[str, ...]] = Counter()
        for row in self.rows:
            tag = "(not tallyalloc's)" if row.tag is None else row.tag or "(untagged)"
            sums[(row.device, tag, row.role, row.dtype or "", *row._shown)] += row.bytes
        columns = [at for at in range(len(_GROUPS)) if at < 4 or any(names[at] for names in sums)]
        ordered = sorted(sums.most_common(), key=lambda it: it[0][0])
        rows = [(_GROUPS, "bytes"), *((names, format_bytes(size)) for names, size in ordered)]
        parts: dict[str, list[str]] = {}
        for it in self.shares:
            parts.setdefault(it.device, []).extend([f"{format_bytes(it.bytes)} {it.description}"] * (it.bytes > 0))
        note = "\n".join(f"All of {device}: {', '.join(texts)}." for device, texts in parts.items())
        return Table.of(
            [[*(names[at] for at in columns), size] for names, size in rows], labels=len(columns), note=note
        )

    def __repr__(self) -> str:
        return str(self._table())

    def _repr_html_(self) -> str:
        return self._table()._repr_html_()


def breakdown(
    model: "torch.nn.Module | Sequence[torch.nn.Module] | None" = None,
    optimizer: "torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None" = None,
) -> Breakdown:
    """Groups live memory by device, tag and line, and the memory of the objects given by role and dtype as well."""
    warn_unless_in_use()
    claims = list(_claims(model, optimizer)) if model is not None or optimizer is not None else []
    away = {it[0]: f"{device} {place}" for device, place, _, _, live in _core.runs_off_device() for it in live}
    blocks = sorted(
        (address, size, away.get(address, device), "/".join(names), site)
        for device, live in _core.live_blocks().items()
        for address, size, _, _, names, site in live
    )
    sums: Counter[_Key] = Counter()
    roles: dict[int, tuple[str, str]] = {}
    foreign = set()
    for role, storage in claims:
        dtype = str(storage.dtype).removeprefix("torch.")
        place = bisect.bisect_right(blocks, storage.address, key=lambda block: block[0]) - 1
        if place >= 0 and storage.address < blocks[place][0] + blocks[place][1]:
            roles.setdefault(place, (role, dtype))
        elif storage[:2] not in foreign:
            foreign.add(storage[:2])
            sums[f"{storage.device.type}:{storage.device.index or 0}", None, role, dtype, None] += storage.size
    for place, (_, size, device, tag, site) in enumerate(blocks):
        sums[(device, tag, *roles.get(place, ("other", None)), site)] += size
    rows = (Holding._of(key, size) for key, size in sums.items())
    return Breakdown(
        tuple(sorted(rows, key=lambda row: (row.device, -row.bytes))), tuple(map(Share._make, _core.shares()))
    )


def _listed(given: Any, name: str, kind: str, fits: Callable[[object], bool]) -> list[Any]:
    items = list(given) if isinstance(given, list | tuple) else [given] * (given is not None)
    for item in items:
        if not fits(item):
            raise TypeError(f"{name} is {kind} or a list of those, not {type(item).__name__}")
    return items


def _claims(model: Any, optimizer: Any) -> Iterator[tuple[str, Storage]]:
    """Memory that has two roles counts for the earlier."""
    import torch

    models = _listed(model, "model", "a module", lambda it: isinstance(it, torch.nn.Module))
    optimizers = _listed(optimizer, "optimizer", "an optimizer", lambda it: hasattr(it, "param_groups"))
    parameters = [parameter for it in models for parameter in it.parameters()]
    parameters += [parameter for it in optimizers for group in it.param_groups for parameter in group["params"]]
    for role, tensors in (
        ("parameters", parameters),
        ("gradients", [it.grad for it in parameters if it.is_leaf and it.grad is not None]),
        ("optimizer state", tensors_in([it.state for it in optimizers])),
        ("other", [buffer for it in models for buffer in it.buffers()]),
    ):
        yield from ((role, storage) for storage in storages_of(tensors))
