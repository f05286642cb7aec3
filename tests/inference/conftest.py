import numpy as np
import pytest

from tests.evaluation.helpers import save_untrained_model
from upsnet.cli import main
from upsnet.structures.categories import Categories, Category


@pytest.fixture(scope="package")
def categories():
    stuff = (Category(40, "sky", False), Category(0, "stra\xdfe", False))
    return Categories((*stuff, Category(7, "car", True, (200, 0, 0)), Category(3, "[b]dog", True)))


@pytest.fixture(scope="package")
def weights(tmp_path_factory, categories):
    return save_untrained_model(tmp_path_factory.mktemp("model") / "model.safetensors", categories)


@pytest.fixture
def photo():
    return np.kron(np.random.default_rng(0).integers(0, 256, (5, 7, 3)), np.ones((15, 15, 1))).astype(np.uint8)


@pytest.fixture
def predict(weights, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words, output="out": main(["predict", "--weights", str(weights), "--output", output, *words])
