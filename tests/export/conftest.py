import shutil
from functools import cache

import numpy as np
import pytest

from tests.export.examples import CLASSES, MODELS, RELEASE, save_lively_model
from upsnet.cli import main
from upsnet.weights.model_file import read_model
from upsnet.weights.onnx_file import file_content


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The trained model of release 0.1, exported by the command beside a copy of itself."""
    folder = tmp_path_factory.mktemp("released")
    weights = shutil.copy(RELEASE / "finished/model.safetensors", folder)
    words = ["--weights", str(weights), "--output", str(folder / "model.onnx"), f"data.root={RELEASE / 'scenes'}"]
    assert main(["export", *words]) == 0
    return folder / "model.onnx"


@pytest.fixture(scope="session")
def stub(tmp_path_factory):
    """A file with the metadata of `released` around one matrix product, which opens in no time."""
    from onnx import numpy_helper

    from upsnet.export.graph import FLOAT, Graph, Value

    graph, stored = Graph(), read_model(RELEASE / "finished/model.safetensors")
    graph.weights.append(numpy_helper.from_array(np.ones((2, 2), np.float32), "matrix"))
    model = graph.model({"ids": (graph.input("image", FLOAT, [2]) @ Value(graph, "matrix", FLOAT), [2])})
    file = tmp_path_factory.mktemp("stub") / "model.onnx"
    file.write_bytes(file_content(model, stored.config, stored.categories, {}))
    return file


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """Export one of `MODELS` beside its weights, once. Return the file, and what its check found."""
    from upsnet.export.exporter import export_model

    @cache
    def export(name):
        file = tmp_path_factory.mktemp("lively") / "model.onnx"
        weights = save_lively_model(file.with_suffix(".safetensors"), *MODELS[name], **CLASSES.get(name, {}))
        return file, export_model(weights, file)

    return export


@pytest.fixture(scope="session")
def photos():
    return sorted((RELEASE / "scenes/val").iterdir())
