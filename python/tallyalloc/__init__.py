"""A caching device allocator with built-in accounting, which stands in for PyTorch's.

Importing it imports neither torch nor CuPy, and touches no driver.
"""

from . import cupy as cupy  # Not in __all__, where it would hide the real one.
from . import device
from . import onnxruntime as onnxruntime  # Likewise.
from ._breakdown import breakdown
from ._core import VERSION as __version__
from ._distributed import gather_stats
from ._errors import InstallError
from ._flags import flags, get_flags, set_flags, version
from ._growth import growth
from ._install import install
from ._ledger import allocated, freed, on_release, release, reserved, stats, summary
from ._lines import step
from ._notebook import load_ipython_extension as load_ipython_extension
from ._notebook import unload_ipython_extension as unload_ipython_extension
from ._pausing import bring_back, pause, resume
from ._profiler import profile
from ._tags import region, tag
from ._text import format_bytes
from ._tracker import MemTracker

__all__ = [
    "InstallError",
    "MemTracker",
    "__version__",
    "allocated",
    "breakdown",
    "bring_back",
    "device",
    "flags",
    "format_bytes",
    "freed",
    "gather_stats",
    "get_flags",
    "growth",
    "install",
    "on_release",
    "pause",
    "profile",
    "region",
    "release",
    "reserved",
    "resume",
    "set_flags",
    "stats",
    "step",
    "summary",
    "tag",
    "version",
]
