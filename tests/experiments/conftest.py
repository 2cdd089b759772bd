import shutil

import pytest

from tests import tiny


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """A tiny run that was never interrupted. Do not change it."""
    workdir = tmp_path_factory.mktemp("finished")
    tiny.train(workdir)
    return workdir


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


@pytest.fixture
def halfway(copy):
    """The copy as it was at its checkpoint of step 3, but for later lines in the log."""
    (copy / "result.json").unlink()
    shutil.rmtree(copy / "checkpoints/6")
    return copy
