"""Gives the stand-in driver kernels: each operator is computed by PyTorch's CPU kernel, in the stand-in's own memory.

Results are allocated by whichever CUDA allocator is installed. Values are computed at once, in program order, while
the stand-in is told of each read and write as unfinished work on the current stream. So a block that is handed out
twice changes the job's numbers, and one that is reused or unmapped too early is reported by the stand-in.
"""

import ctypes
import functools

from support import STAND_IN

# Loaded first, they are what torch gets when it asks for libraries of these names.
_driver = ctypes.CDLL(str(STAND_IN / "libcuda.so.1"), ctypes.RTLD_GLOBAL)
_runtime = ctypes.CDLL(str(STAND_IN / "libcudart.so.13"), ctypes.RTLD_GLOBAL)
for _launch in (_driver.stand_in_launch_read, _driver.stand_in_launch_touch):
    _launch.argtypes = [ctypes.c_void_p, ctypes.c_uint64, ctypes.c_size_t]
_driver.stand_in_finish.argtypes = [ctypes.c_void_p]
_driver.stand_in_allocation_at.argtypes, _driver.stand_in_allocation_at.restype = [ctypes.c_uint64], ctypes.c_uint64
_driver.stand_in_take_violations.restype = ctypes.c_char_p

import torch  # noqa: E402
from torch._subclasses.fake_tensor import FakeTensor  # noqa: E402
from torch.utils import _pytree as pytree  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

aten, c10d = torch.ops.aten, torch.ops.c10d
#: These launch nothing, so they run as they are.
_BOOKKEEPING = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided),
    *(aten.is_pinned, aten.record_stream, aten.resize_, aten.set_, aten._unsafe_view),
}


def take_violations():
    return _driver.stand_in_take_violations().decode().splitlines()


def pinned_bytes():
    return _driver.stand_in_pinned_bytes()


def _tensors(tree):
    return [it for it in pytree.tree_leaves(tree) if isinstance(it, torch.Tensor)]


def _is_tracked(tensor):
    """Whether it is in device or pinned memory."""
    return tensor.numel() > 0 and (tensor.is_cuda or _driver.stand_in_allocation_at(tensor.data_ptr()) != 0)


def _as_on_host(value):
    """A CPU tensor over the very same bytes."""
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("cpu")
    if not isinstance(value, torch.Tensor) or not value.is_cuda:
        return value
    if value.numel() == 0:
        return torch.empty(value.shape, dtype=value.dtype)
    memory = value.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device("cpu"), memory.nbytes())
    return torch.empty(0, dtype=value.dtype).set_(memory, value.storage_offset(), value.shape, value.stride())


def _announce(stream, read, written):
    _runtime.cudaSetDevice(0)  # Autograd's thread starts with no context.
    for launch, tensors in ((_driver.stand_in_launch_read, read), (_driver.stand_in_launch_touch, written)):
        for it in filter(_is_tracked, tensors):
            last = sum((length - 1) * step for length, step in zip(it.shape, it.stride(), strict=True))
            launch(stream, it.data_ptr(), (last + 1) * it.element_size())


@functools.cache
def _stream_for_the_host():
    stream = ctypes.c_void_p()
    assert _runtime.cudaStreamCreateWithFlags(ctypes.byref(stream), 1) == 0
    return stream


def _announce_host_access(read, written):
    """As work on a stream that nothing is ordered with, so that any unfinished use of that pinned memory is a race."""
    if any(map(_is_tracked, read + written)):
        _announce(_stream_for_the_host(), read, written)
        _driver.stand_in_finish(_stream_for_the_host())


@functools.cache
def _scratch_of(stream):
    return torch.empty(1, dtype=torch.uint8, device="cuda")


def _record_pinned(tensor, stream):
    """Only a real copy makes PyTorch tell the pinned allocator which stream uses a block."""
    first_byte = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())[:1]
    _scratch_of(stream).copy_(first_byte, non_blocking=True)


def _written_by(operator, arguments, keywords):
    if operator.namespace == "c10d":
        return _tensors(arguments[0])
    given = dict(zip((it.name for it in operator._schema.arguments), arguments, strict=False)) | keywords
    changed = [it.name for it in operator._schema.arguments if it.alias_info and it.alias_info.is_write]
    return _tensors([given.get(name) for name in changed])


def _compute(operator, arguments, keywords):
    """Collectives act as if every rank had the data that this one has, and this were rank 0."""
    if operator.overloadpacket is c10d._allgather_base_:
        whole, part = arguments[:2]
        whole.view(-1, part.numel()).copy_(part.clone())
    elif operator.overloadpacket is c10d._reduce_scatter_base_:
        part, whole = arguments[:2]
        part.copy_(whole.view(-1, part.numel())[0])
    else:
        assert operator.namespace != "c10d", f"{operator} is not modelled"
    return operator(*arguments, **keywords)


class HostKernels(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if FakeTensor in types or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return operator(*arguments, **keywords)
        if not set(types) <= {torch.Tensor, torch.nn.Parameter}:
            return NotImplemented  # A DTensor unwraps itself, and its parts come back here.
        if operator.is_view or operator.overloadpacket in _BOOKKEEPING or operator.namespace == "profiler":
            return operator(*arguments, **keywords)

        inputs = _tensors((arguments, keywords))
        written = _written_by(operator, arguments, keywords)
        from_gpu = any(it.is_cuda for it in inputs)
        to_gpu = torch.device(keywords["device"]).type == "cuda" if keywords.get("device") else from_gpu
        if not from_gpu and not to_gpu:
            result = operator(*arguments, **keywords)
            _announce_host_access(inputs, written + _tensors(result) * (operator is aten._pin_memory.default))
            return result

        result = _compute(operator, *pytree.tree_map(_as_on_host, (arguments, keywords)))
        result = pytree.tree_map_only(torch.Tensor, lambda it: self._place(it, inputs, to_gpu, written), result)
        stream = torch.cuda.current_stream()
        _announce(stream.cuda_stream, inputs, written)

        on_host = [it for it in inputs if not it.is_cuda]
        if operator is aten.copy_.default and len(arguments) > 2 and arguments[2] or keywords.get("non_blocking"):
            for it in filter(_is_tracked, on_host):
                _record_pinned(it, stream.cuda_stream)
        elif not to_gpu or operator is aten._local_scalar_dense.default or any(map(_is_tracked, on_host)):
            stream.synchronize()
        return result

    @staticmethod
    def _place(result, inputs, to_gpu, written):
        """What the CUDA operator would have returned: an input, a view of one, or a new tensor."""
        base = result.untyped_storage().data_ptr()
        for it in inputs:
            if it.is_cuda and base != 0 and it.untyped_storage().data_ptr() == base:
                layout = result.shape, result.stride(), result.storage_offset()
                return it if layout == (it.shape, it.stride(), it.storage_offset()) else it.as_strided(*layout)
        if not to_gpu or any(result is it for it in inputs):
            return result
        placed = torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device="cuda")
        _as_on_host(placed).copy_(result)
        written.append(placed)
        return placed
