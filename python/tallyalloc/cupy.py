"""Puts tallyalloc under CuPy, with the cache and the ledger that PyTorch and C++ code in the process use."""

from . import _reports, _settings

__all__ = ["install"]


def install(*, pinned: bool = False, **settings: _settings.Value) -> None:
    """Makes tallyalloc CuPy's allocator. Arrays that exist already stay with CuPy's pool. Touches no driver.

    A later call applies its settings and adds what it asks for.

    Args:
        pinned: Serve CuPy's pinned memory too.
        **settings: Those of TALLYALLOC_CONF, which they override for the whole process.

    Raises:
        ImportError: CuPy is not installed.
        ValueError: A setting is unknown or has a bad value.
    """
    text = _settings.as_text(settings)
    from . import _cupy_hooks

    _settings.apply(text)
    _cupy_hooks.serve(pinned)
    _reports.explain_at_exit()
