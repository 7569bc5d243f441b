"""How a caller names devices."""

import re
import sys
from typing import TYPE_CHECKING, NamedTuple, Union

if TYPE_CHECKING:
    import torch

Device = Union[str, int, "torch.device"]


class Selection(NamedTuple):
    """All devices, those of one type, or one."""

    type: str | None = None
    number: int | None = None

    def __str__(self) -> str:
        return f"{self.type}" if self.number is None else f"{self.type}:{self.number}"


def select(device: Device | None) -> Selection:
    """A bare number is a CUDA device, as in torch."""
    if device is None:
        return Selection()
    if isinstance(device, bool) or not (isinstance(device, str | int) or type(device).__name__ == "device"):
        raise TypeError(f"a device is a string, a number or a torch.device, not {type(device).__name__}")
    text = f"cuda:{device}" if isinstance(device, int) else str(device)
    found = re.fullmatch(r"([a-z_]+)(?::([0-9]{1,4}))?", "cpu:1" if text == "cpu:pinned" else text)
    if found is None:
        raise ValueError(f"{text!r} is no device: write it as 'cuda', 'cuda:0' or 'cpu'")
    return Selection(found[1], None if found[2] is None else int(found[2]))


def as_in_ledger(chosen: Selection) -> Selection:
    """PyTorch for ROCm calls its devices cuda, and the ledger calls them hip."""
    for_rocm = getattr(getattr(sys.modules.get("torch"), "version", None), "hip", None)
    return chosen._replace(type="hip") if for_rocm and chosen.type == "cuda" else chosen
