import shutil

import pytest

from tests.export.examples import RELEASE
from upsnet.cli import main


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The trained model of release 0.1, exported by the command beside a copy of itself."""
    folder = tmp_path_factory.mktemp("released")
    weights = shutil.copy(RELEASE / "finished/model.safetensors", folder)
    words = ["--weights", str(weights), "--output", str(folder / "model.onnx"), f"data.root={RELEASE / 'scenes'}"]
    assert main(["export", *words]) == 0
    return folder / "model.onnx"


@pytest.fixture(scope="session")
def photos():
    return sorted((RELEASE / "scenes/val").iterdir())
