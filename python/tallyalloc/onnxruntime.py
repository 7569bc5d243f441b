"""Puts ONNX Runtime's CUDA provider on tallyalloc, with the cache and the ledger that PyTorch uses."""

from . import _core

__all__ = ["cuda_provider_options"]


def cuda_provider_options(device_id: int = 0) -> dict[str, str]:
    """Gives the options for `providers=[("CUDAExecutionProvider", options)]`. They hold only in this process.

    The provider then runs on the default stream. ONNX Runtime refuses a `user_compute_stream` beside them.
    """
    functions = _core.provider_functions()
    if type(device_id) is not int or not 0 <= device_id < len(functions):
        raise ValueError(f"device_id is a number from 0 to {len(functions) - 1}, not {device_id!r}")
    keys = ("gpu_external_alloc", "gpu_external_free", "gpu_external_empty_cache")
    return {"device_id": str(device_id)} | dict(zip(keys, map(str, functions[device_id]), strict=True))
