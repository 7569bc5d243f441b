"""`tallyalloc.install()`."""

from . import _children, _served, _serving, _settings
from ._serving import Route


def install(
    *, route: Route | None = None, cpu: bool | None = None, pinned: bool = False, **settings: _settings.Value
) -> None:
    """Makes tallyalloc PyTorch's allocator. Call it before anything uses CUDA.

    A later call applies its settings and adds what it asks for; it takes nothing away. Processes that
    `multiprocessing` starts afterwards get the same.

    Args:
        route: "adapter", the default, keeps all of PyTorch's features and is compiled on first use.
            "pluggable" needs no compiler, and has no statistics, snapshots, IPC or MemPool.
        cpu: Serve CPU tensors too. By default that is done where torch is built for no GPU or there is no driver.
        pinned: Serve pinned tensors too.
        **settings: Those of TALLYALLOC_CONF, which they override: for example `limit=0.9`.

    Raises:
        InstallError: CUDA has started already, or the adapter can be neither found nor built.
        ValueError: A setting is unknown or has a bad value.
    """
    with _serving.lock:
        text = _serving.start(route, cpu, pinned, settings)
        _children.pass_on(frozenset(_served.served), text)
