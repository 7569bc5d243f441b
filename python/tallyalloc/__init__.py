"""A caching device allocator with built-in accounting, which stands in for PyTorch's.

Importing it neither imports torch nor touches a driver.
"""

from ._core import VERSION as __version__
from ._errors import InstallError
from ._install import install

__all__ = ["InstallError", "__version__", "install"]
