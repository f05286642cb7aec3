import numpy as np
import pytest

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from tests.export.examples import RELEASE
from upsnet.export.exporter import export_model
from upsnet.io.images import read_pixels
from upsnet.weights.onnx_file import read_exported


def test_the_bare_graph_says_when_its_slots_were_full(released, photos, tmp_path):
    export_model(RELEASE / "finished/model.safetensors", tmp_path / "one.onnx", ["test.max_instances=1"])
    roomy, narrow, image = (
        read_exported(released).session,
        read_exported(tmp_path / "one.onnx").session,
        read_pixels(photos[0]),
    )
    assert narrow(image=image)[3] and not roomy(image=image)[3]
    assert not narrow(image=np.full_like(image, 128))[3]
