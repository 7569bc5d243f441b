import os
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent))
pytest.register_assert_rewrite("support")

from support import BUILD  # noqa: E402

for name in ("TALLYALLOC_CONF", "TALLYALLOC_INSTALL", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "RANK"):
    os.environ.pop(name, None)
os.environ.setdefault("TALLYALLOC_CACHE", str(BUILD / "adapter-cache"))
sys.path.insert(0, str(BUILD / "package"))
os.environ["PYTHONPATH"] = str(BUILD / "package")
