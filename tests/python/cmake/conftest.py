import pytest
from support import BUILD, run


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    """An installation, moved after the fact."""
    folder = tmp_path_factory.mktemp("installed")
    run(["cmake", "--install", BUILD, "--prefix", folder / "first"])
    return (folder / "first").rename(folder / "prefix")
