"""`upsnet export`, and the other commands on its file."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from PIL import Image

import upsnet
from tests.export.examples import RELEASE, save_lively_model
from upsnet.cli import main
from upsnet.config import ModelConfig, TestConfig
from upsnet.errors import InputError
from upsnet.export import exporter
from upsnet.export.check import agreeing_pixels
from upsnet.inference.prediction import Prediction
from upsnet.inference.warnings import InputWarnings
from upsnet.model.upsnet.fpn import FPN
from upsnet.report.comparison import compare, open_entrant
from upsnet.weights.convert.classes import numbered
from upsnet.weights.model_file import read_model

TRAINED = RELEASE / "finished/model.safetensors"


@pytest.fixture
def export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words, weights=TRAINED, output="m.onnx": main(
        ["export", "--weights", str(weights), "--output", output, *map(str, words)]
    )


def said(capsys):
    return " ".join("".join(capsys.readouterr()).split())


def changed_copy(source, target, change):
    model = onnx.load(source)
    change(model)
    onnx.save(model, target)
    return target


def shift_weights(model, part):
    """Give the first matrix whose name holds `part` other values."""
    tensor = next(tensor for tensor in model.graph.initializer if part in tensor.name and len(tensor.dims) > 1)
    tensor.CopyFrom(numpy_helper.from_array(-numpy_helper.to_array(tensor), tensor.name))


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
    }
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert [(c["id"], c["name"]) for c in metadata["categories"]] == [(c.id, c.name) for c in stored.categories]
    record = metadata["upsnet"]
    assert (record["format_version"], record["weights"]["checksum"]) == (2, stored.checksum)
    assert record["config"]["test"] == stored.config.test.model_dump(mode="json")


def test_settings_are_built_in_and_what_cannot_be_is_said(export, released, photos, tmp_path, capsys):
    settings = ["test.flip=true", "test.tile=64", "model.rpn.test_proposals=4000"]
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
        ([], {"weights": "changed.onnx"}, "an ONNX file already"),
    ],
)
def test_bad_requests_change_nothing(export, released, tmp_path, capsys, words, arguments, message):
    (tmp_path / "mine.onnx").write_text("notes")
    changed_copy(released, "changed.onnx", lambda model: shift_weights(model, ""))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert export(*words, **arguments) == 2
    assert message in said(capsys)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_missing_extra_is_named(export, released, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert export() == 2 and "upsnet[onnx]" in said(capsys)
    with pytest.raises(InputError, match=r"needs `onnxruntime`.*upsnet\[onnx\]"):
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


def test_agreement_counts_segments_one_to_one():
    def prediction(ids, classes, scores):
        return Prediction(None, np.array([ids]), np.array(classes), np.array(scores), numbered(1, 2))

    wanted = prediction([0, 1, 1, 2, 2, 2, 3, 3], [0, 1, 1], [1, 0.9, 0.9])
    assert agreeing_pixels(wanted, prediction([0, 1, 1, 3, 3, 3, 2, 2], [0, 1, 1], [1, 0.9, 0.9])) == 8
    assert agreeing_pixels(wanted, prediction([0, 0, 1, 2, 2, 2, 2, 2], [0, 1], [1, 0.9])) == 5
    assert agreeing_pixels(wanted, prediction(wanted.ids[0], [0, 2, 1], [1, 0.9, 0.8])) == 3


def test_built_in_settings_are_refused_by_name(released, photos):
    for key, value in {"test.max_instances": 9, "test.nms_threshold": 0.3, "model.rpn.test_proposals": 7}.items():
        with pytest.raises(InputError, match=f"`{key}` is built into the file"):
            upsnet.load(released, overrides={key: value})
    with pytest.raises(InputError, match="no device `tpu`"):
        upsnet.load(released, "tpu")


def test_loading_leaves_the_environment_and_takes_any_name(released, photos, tmp_path, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    before = dict(os.environ)
    assert upsnet.load(shutil.copy(released, tmp_path / os.fsdecode(b"caf\xe9.ONNX")))(photos[0]).segments
    assert os.environ == before


def test_damage_is_noticed(released, tmp_path, caplog):
    content, path = released.read_bytes(), tmp_path / "m.onnx"
    cases = {
        content[: len(content) // 2]: "cut short",
        b"Some text.": "no ONNX file",
        b"": "lacks upsnet's metadata",
        content.replace(b'"max_size": 96', b'"max_size": 97'): "checksum",
        content.replace(b'{"format_version": 2, "categories"', b'{"format_version": 9, "categories"'): "Upgrade",
    }
    for damaged, message in cases.items():
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=message):
            upsnet.load(path)
    upsnet.load(released)
    assert "has changed" not in caplog.text
    upsnet.load(changed_copy(released, path, lambda model: shift_weights(model, "")))
    assert "has changed since it was exported" in caplog.text


def test_evaluation_gives_the_models_pq_and_says_what_it_leaves_out(released, tmp_path, capsys):
    files = [shutil.copy(path, tmp_path) for path in (released, TRAINED)]
    assert main(["eval", "--weights", files[0]]) == 0
    assert "AP, mIoU and other score thresholds are left out" in said(capsys)
    wanted = upsnet.evaluate(files[1], [f"data.root={RELEASE / 'scenes'}"])
    found = json.loads((tmp_path / "eval/metrics.json").read_text())  # the model's results did not displace these
    assert found["weights"]["file"] == "model.onnx" and "only id maps" in (tmp_path / "eval/report.html").read_text()
    assert wanted["pq_things"] > 0 and all(abs(found[key] - wanted[key]) < 0.3 for key in ("pq", "pq_things"))
    assert [found[key] for key in ("box_ap", "mask_ap", "miou")] == [None] * 3
    assert main(["eval", "--weights", files[0], "test.max_instances=3"]) == 2
    entrants = [open_entrant(Path(path)) for path in (*files, tmp_path / "eval")]
    assert [entrant.metrics["box_ap"] for entrant in entrants] == [None, wanted["box_ap"], None]
    assert compare(entrants).verdicts()


def test_a_tiled_model_is_checked_on_images_of_about_a_tile(tmp_path, monkeypatch):
    weights = save_lively_model(tmp_path / "w.safetensors", "test.size=3000", "test.scale=2", "test.tile=64")
    Image.new("RGB", (900, 700)).save(tmp_path / "survey.png")
    sides = []
    monkeypatch.setattr(exporter, "_content", lambda stored: b"")
    monkeypatch.setattr(exporter, "_check", lambda *given: sides.extend(max(each.pixels.shape) for each in given[2]))
    exporter.export_model(weights, tmp_path / "m.onnx", images=[tmp_path / "survey.png"])
    assert len(sides) == 4 and max(sides) < 4 * 32


@pytest.mark.parametrize(("count", "exported", "warns"), [(45, True, True), (45, False, False), (30, True, False)])
def test_a_file_that_nears_its_cap_says_what_to_do(caplog, count, exported, warns):
    InputWarnings(ModelConfig(), exported).check_count(count, TestConfig(max_instances=50), "photo", is_fused=exported)
    assert ["export it again" in message for message in caplog.messages] == [True] * warns


@pytest.mark.parametrize(
    "overrides",
    [
        {"test.scale": 1, "test.tile": 64},
        {"test.scale": 1.3, "test.tile": 80, "test.flip": True},
        {"test.size": 96, "test.extra_sizes": [128], "test.smooth_outlines": True, "test.score_threshold": 0.3},
    ],
)
def test_the_file_follows_other_settings_as_the_model_does(released, photos, overrides):
    mosaic = np.vstack([np.hstack([np.array(Image.open(path)) for path in row]) for row in (photos[:2], photos[2:])])
    exported, model = (upsnet.load(path, "cpu", overrides) for path in (released, TRAINED))
    counts = []
    for thresholds in ({}, {"score_threshold": 0.1, "stuff_area_limit": 0}, {"score_threshold": 0.95}):
        found, wanted = exported(mosaic, **thresholds), model(mosaic, **thresholds)
        assert agreeing_pixels(wanted, found) >= 0.99 * found.ids.size
        counts.append(sum(segment.isthing for segment in found.segments))
    assert counts[2] < counts[0] <= counts[1]


def test_tiles_need_no_torch(released, photos):
    code = f"""import sys; sys.modules["torch"] = None; import upsnet
print(len(upsnet.load({str(released)!r}, overrides=["test.scale=1", "test.tile=48"])({str(photos[0])!r}).segments))"""
    wanted = upsnet.load(TRAINED, "cpu", ["test.scale=1", "test.tile=48"])(photos[0])
    assert int(subprocess.check_output([sys.executable, "-c", code])) == len(wanted.segments) > 2
