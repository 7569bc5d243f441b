"""A caching device allocator with built-in accounting, which stands in for PyTorch's.

Importing it imports neither torch nor CuPy, and touches no driver.
"""

from . import cupy as cupy  # Not in __all__, where it would hide the real one.
from . import device
from ._breakdown import breakdown
from ._core import VERSION as __version__
from ._distributed import gather_stats
from ._errors import InstallError
from ._flags import flags, get_flags, set_flags, version
from ._install import install
from ._ledger import allocated, freed, on_release, release, reserved, stats, summary
from ._profiler import profile
from ._regions import bring_back, pause, region, resume
from ._tags import tag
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
    "summary",
    "tag",
    "version",
]
