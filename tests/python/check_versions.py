"""Builds the adapter against the latest patch of every supported release of torch, and its CUDA's headers.

It downloads each wheel without its dependencies: a few GiB in all. `make test-versions` runs it.
usage: check_versions.py [VERSION...]
"""

import sys
import tempfile
from pathlib import Path

from support import ROOT
from tallyalloc import InstallError, _toolchain

sys.path.insert(0, str(ROOT / "scripts"))
import torch_releases  # noqa: E402

STRICT = ("-Wall", "-Wextra", "-Wshadow", "-Wconversion", "-Wno-missing-field-initializers", "-Werror")


def latest_patches():
    return list({it.rpartition(".")[0]: it for it in torch_releases.published()}.values())


def check(version, folder):
    torch = torch_releases.download(version, folder)
    # Every symbol has to be found in that release's libraries.
    runtime = next(folder.glob("nvidia/*/lib/libcudart.so.*"))
    for part in _toolchain.FILES:
        extra = (*STRICT, "-Wl,-z,defs", "-Wl,--no-as-needed", str(runtime))
        _toolchain.compile_part(torch, part, folder / "adapter.so", extra)
    return torch.cuda


def main():
    failed = False
    for version in sys.argv[1:] or latest_patches():
        with tempfile.TemporaryDirectory() as folder:
            try:
                print(f"torch {version} with CUDA {check(version, Path(folder))}: builds", flush=True)
            except InstallError as error:
                print(error, flush=True)
                failed = True
    return failed


if __name__ == "__main__":
    sys.exit(main())
