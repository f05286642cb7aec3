"""`upsnet export` and its check."""

import json
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

pytest.importorskip("onnx")

import onnx

import upsnet
from tests.export.changes import changed_copy, shift_weights
from tests.export.examples import FEW_NODES, RELEASE, save_lively_model
from upsnet.cli import main
from upsnet.errors import InputError
from upsnet.export import exporter
from upsnet.export.check import CheckFailedError, agreeing_pixels, check_file, trial_images
from upsnet.inference.prediction import Prediction
from upsnet.model.upsnet.fpn import FPN
from upsnet.weights.convert.classes import numbered
from upsnet.weights.model_file import read_model
from upsnet.weights.onnx_file import NETWORK_OUTPUTS, file_content

TRAINED = RELEASE / "finished/model.safetensors"


@pytest.fixture
def export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words, weights=TRAINED, output="m.onnx": main(
        ["export", "--weights", str(weights), "--output", output, *map(str, words)]
    )


def said(capsys):
    return " ".join("".join(capsys.readouterr()).split())


def test_the_file_states_its_interface_and_its_origin(released):
    model, stored = onnx.load(released), read_model(TRAINED)
    ports = {
        port.name: (kind.elem_type, [side.dim_param or side.dim_value for side in kind.shape.dim])
        for port in (*model.graph.input, *model.graph.output)
        for kind in [port.type.tensor_type]
    }
    assert ports == {
        "image": (onnx.TensorProto.UINT8, ["height", "width", 3]),
        "ids": (onnx.TensorProto.INT32, ["height", "width"]),
        "category_ids": (onnx.TensorProto.INT64, ["segments"]),
        "scores": (onnx.TensorProto.FLOAT, ["segments"]),
        "is_full": (onnx.TensorProto.BOOL, []),
    }
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert [(c["id"], c["name"]) for c in metadata["categories"]] == [(c.id, c.name) for c in stored.categories]
    record = metadata["upsnet"]
    assert (record["format_version"], record["weights"]["checksum"]) == (2, stored.checksum)
    assert record["config"]["test"] == stored.config.test.model_dump(mode="json")


def test_settings_are_built_in_and_what_cannot_be_is_said(export, released, photos, tmp_path, capsys):
    settings = ["test.flip=true", "test.tile=64", "model.rpn.test_proposals=4000", FEW_NODES]
    weights = save_lively_model(tmp_path / "w.safetensors", *settings)
    shutil.copy(released, "m.onnx")  # an earlier export is replaced
    assert export("test.max_instances=2", "test.scale=0.5", *photos[:2], weights=weights) == 0
    message = said(capsys)
    for part in ("leaves out test-time augmentation", "runs each image whole", "for TensorRT", "of 5 images"):
        assert part in message
    predict = upsnet.load("m.onnx", overrides=["test.scale=0.5"])
    assert (predict.test.flip, predict.test.tile, predict.input_size((100, 60))) == (False, 64, (50, 30))
    assert max(sum(segment.isthing for segment in each.segments) for each in predict(photos[:4])) in (1, 2)


@pytest.mark.parametrize(
    ("words", "arguments", "message"),
    [
        (["test.flip=true"], {}, "cannot follow `test.flip`"),
        (["model.fpn.channels=3"], {}, "cannot change to 3"),
        (["absent.png"], {}, "absent.png"),
        ([], {"output": "m.bin"}, "must end in .onnx"),
        ([], {"output": "mine.onnx"}, "mine.onnx: exists"),
        ([], {"output": "changed.onnx"}, "changed.onnx: exists"),
        ([], {"output": "damaged.onnx"}, "damaged.onnx: exists"),
        ([], {"weights": "changed.onnx"}, "an ONNX file already"),
    ],
)
def test_bad_requests_change_nothing(export, stub, tmp_path, capsys, words, arguments, message):
    (tmp_path / "mine.onnx").write_text("notes")
    changed_copy(stub, "changed.onnx", producer="a tool")
    changed_copy(stub, "damaged.onnx")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert export(*words, **arguments) == 2
    assert message in said(capsys)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_missing_extra_is_named(export, released, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert export() == 2 and "pip install onnx onnxruntime" in said(capsys)
    with pytest.raises(InputError, match=r"needs `onnxruntime`.*pip install onnx onnxruntime"):
        upsnet.load(released)


def test_a_network_that_freezes_a_size_fails_the_check(export, tmp_path, monkeypatch, capsys):
    forward = FPN.forward
    monkeypatch.setattr(FPN, "forward", lambda *given: [p * int(p.shape[3] < 40) for p in forward(*given)])
    assert export() == 1
    assert "of the pixels agree" in said(capsys) and not list(tmp_path.iterdir())


def test_instances_are_compared_even_where_none_passes_the_threshold(export, released, tmp_path, monkeypatch, capsys):
    def with_wrong_masks(*arguments, **options):
        shift_weights(model := assemble(*arguments, **options), "mask_head")
        return model

    assemble = exporter.assemble
    monkeypatch.setattr(exporter, "assemble", with_wrong_masks)
    shutil.copy(released, "m.onnx")
    assert export("test.score_threshold=1") == 1
    assert "best detections" in said(capsys)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [released.read_bytes()]


def test_the_network_is_checked_apart_from_the_whole_graph(released, photos, tmp_path):
    """The panoptic head reads the right logits here, but the value that tiles take has the wrong sign."""
    model, stored, name = onnx.load(released), read_model(TRAINED), NETWORK_OUTPUTS[0]
    (maker,) = (node for node in model.graph.node if name in node.output)
    maker.op_type, right = "Neg", maker.input[0]

    def reroute(graph):
        for node in graph.node:
            node.input[:] = [right if each == name else each for each in node.input]
            for attribute in node.attribute:
                reroute(attribute.g)

    reroute(model.graph)
    del model.metadata_props[:]
    (file := tmp_path / "m.onnx").write_bytes(file_content(model, stored.config, stored.categories, {}))
    assert np.array_equal(upsnet.load(file)(photos[0]).ids, upsnet.load(released)(photos[0]).ids)
    with pytest.raises(CheckFailedError, match="of the pixels agree"):
        check_file(file, stored, trial_images(stored, photos[:1], file))


def test_agreement_counts_segments_one_to_one():
    def prediction(ids, classes, scores):
        return Prediction(None, np.array([ids]), np.array(classes), np.array(scores), numbered(1, 2))

    wanted = prediction([0, 1, 1, 2, 2, 2, 3, 3], [0, 1, 1], [1, 0.9, 0.9])
    assert agreeing_pixels(wanted, prediction([0, 1, 1, 3, 3, 3, 2, 2], [0, 1, 1], [1, 0.9, 0.9])) == 8
    assert agreeing_pixels(wanted, prediction([0, 0, 1, 2, 2, 2, 2, 2], [0, 1], [1, 0.9])) == 5
    assert agreeing_pixels(wanted, prediction(wanted.ids[0], [0, 2, 1], [1, 0.9, 0.8])) == 3


def test_a_tiled_model_is_checked_on_images_of_about_a_tile(tmp_path):
    weights = save_lively_model(tmp_path / "w.safetensors", "test.size=3000", "test.scale=2", "test.tile=64")
    Image.new("RGB", (900, 700)).save(tmp_path / "survey.png")
    images = trial_images(read_model(weights), [tmp_path / "survey.png"], tmp_path / "m.onnx")
    assert len(images) == 4 and max(max(each.pixels.shape) for each in images) < 4 * 32
