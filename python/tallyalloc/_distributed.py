"""The ledgers of all ranks."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from . import _core
from ._ledger import warn_unless_in_use
from ._text import Table, format_bytes

if TYPE_CHECKING:
    import torch.distributed

_SHOWN = ("allocated", "reserved", "peak_allocated", "peak_reserved")


@dataclass(frozen=True, repr=False)
class GatheredStats:
    """It prints as a table."""

    #: By global rank and then by device, what `stats` gives.
    ranks: dict[int, dict[str, dict[str, int]]]

    @property
    def fullest(self) -> int:
        """The rank with the most bytes allocated on one GPU. Host memory decides only between equals."""

        def fullness(rank: int) -> tuple[int, int]:
            devices = self.ranks[rank].items()
            gpus = [figures["allocated"] for name, figures in devices if not name.startswith("cpu")]
            return max(gpus, default=0), sum(figures["allocated"] for _, figures in devices)

        return max(self.ranks, key=fullness)

    def _table(self) -> Table:
        rows = [
            [str(rank), device, *(format_bytes(figures[key]) for key in _SHOWN), str(figures["releases"])]
            for rank, devices in self.ranks.items()
            for device, figures in devices.items()
        ]
        header = ["rank", "device", *(key.replace("_", " ") for key in _SHOWN), "releases"]
        return Table.of([header, *rows], labels=2, note=f"The fullest is rank {self.fullest}.")

    def __repr__(self) -> str:
        return str(self._table())

    def _repr_html_(self) -> str:
        return self._table()._repr_html_()


def gather_stats(group: "torch.distributed.ProcessGroup | None" = None) -> GatheredStats:
    """A collective: every rank of the group calls it, and gets every rank's ledger. Alone, a process is rank 0."""
    import torch.distributed as dist

    # Before the collective, which allocates.
    warn_unless_in_use()
    own = _core.figures_by_device()
    if not (dist.is_available() and dist.is_initialized()):
        return GatheredStats({0: own})
    if dist.get_rank(group) < 0:
        raise ValueError(f"rank {dist.get_rank()} is not in the group")
    gathered: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, (dist.get_rank(), own), group)
    return GatheredStats(dict(gathered))
