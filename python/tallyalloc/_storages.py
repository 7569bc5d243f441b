"""The memory behind tensors."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import torch


class Storage(NamedTuple):
    device: "torch.device"
    #: For memory whose place torch does not tell, a negative number that stands for its tensor.
    address: int
    size: int
    dtype: "torch.dtype"


def tensors_in(value: object) -> Iterator["torch.Tensor"]:
    """Looks through lists, tuples and dicts."""
    import torch

    seen, waiting = set(), [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, torch.Tensor):
            yield item
        elif isinstance(item, list | tuple | Mapping) and id(item) not in seen:
            seen.add(id(item))
            waiting += item.values() if isinstance(item, Mapping) else item


def leaves_of(tensors: Iterable["torch.Tensor"]) -> list[tuple["torch.Tensor", Storage]]:
    """The tensors and their parts that have memory. It copies nothing, and runs none of a subclass's operators."""
    import torch

    leaves = []
    # Parts are made on demand, and an id could come again if they were let go.
    seen: dict[int, torch.Tensor] = {}
    waiting = list(tensors)[::-1]
    with torch._C.DisableTorchFunctionSubclass(), torch.no_grad():
        while waiting:
            tensor = waiting.pop()
            if id(tensor) in seen:
                continue
            seen[id(tensor)] = tensor
            waiting += _parts_of(tensor)
            if (own := _own_storage(tensor)) is not None:
                leaves.append((tensor, own))
    return leaves


def storages_of(tensors: Iterable["torch.Tensor"]) -> list[Storage]:
    """Each once."""
    found: dict[tuple[torch.device, int], Storage] = {}
    for _, own in leaves_of(tensors):
        if own.size > found.get(own[:2], own._replace(size=0)).size:
            found[own[:2]] = own
    return list(found.values())


def _parts_of(tensor: Any) -> list["torch.Tensor"]:
    import torch

    if hasattr(tensor, "__tensor_flatten__"):
        return list(tensors_in([getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]))
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    if tensor.is_quantized and tensor.qscheme() not in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        return [tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()]
    # A subclass that does not list its inner tensors has them as attributes.
    return [] if type(tensor) in (torch.Tensor, torch.nn.Parameter) else list(tensors_in(vars(tensor)))


def _own_storage(tensor: Any) -> Storage | None:
    import torch

    if tensor.is_meta or str(tensor.layout).startswith("torch.sparse") or hasattr(tensor, "__tensor_flatten__"):
        return None
    if tensor.is_mkldnn or not torch._C._has_storage(tensor):
        return Storage(tensor.device, -id(tensor), tensor.numel() * tensor.element_size(), tensor.dtype)
    storage = tensor.untyped_storage()
    if storage.device.type == "meta":
        return None
    try:
        # data_ptr() would make a copy-on-write tensor copy itself.
        address = torch._C._data_address(tensor)
    except RuntimeError:
        return None  # a wrapper
    return Storage(tensor.device, address, storage.nbytes(), tensor.dtype) if address else None
