"""An exported file in `upsnet.load` and the commands: other settings, devices, and changed or damaged files."""

import json
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

pytest.importorskip("onnx")

import upsnet
from tests.export.changes import changed_copy
from tests.export.examples import RELEASE
from upsnet.cli import main
from upsnet.config import ModelConfig, TestConfig, override
from upsnet.errors import InputError
from upsnet.evaluation.evaluate import Evaluation
from upsnet.export.check import agreeing_pixels
from upsnet.inference.loading import build_predictor, configure
from upsnet.inference.predictor import Predictor
from upsnet.inference.warnings import InputWarnings
from upsnet.report.comparison import compare, open_entrant
from upsnet.weights.model_file import read_model
from upsnet.weights.onnx_file import read_exported

TRAINED = RELEASE / "finished/model.safetensors"
TILES = ["test.scale=1", "test.tile=48"]


@pytest.fixture(scope="module")
def backends(released):
    return [upsnet.load(path, "cpu").backend for path in (released, TRAINED)]


@pytest.fixture
def onnxruntime(stub):
    """The library, which upsnet has imported with its telemetry off."""
    read_exported(stub)
    return sys.modules["onnxruntime"]


@pytest.mark.parametrize(
    "overrides",
    [
        {"test.scale": 1, "test.tile": 64},
        {"test.scale": 1.3, "test.tile": 80, "test.flip": True},
        {"test.size": 96, "test.extra_sizes": [128], "test.smooth_outlines": True, "test.score_threshold": 0.3},
    ],
)
def test_the_file_follows_other_settings_as_the_model_does(backends, photos, overrides):
    mosaic = np.vstack([np.hstack([np.array(Image.open(path)) for path in row]) for row in (photos[:2], photos[2:])])
    test = override(read_model(TRAINED).config, overrides).test
    exported, model = (Predictor(backend, test) for backend in backends)
    counts = []
    for thresholds in ({}, {"score_threshold": 0.1, "stuff_area_limit": 0}, {"score_threshold": 0.95}):
        found, wanted = exported(mosaic, **thresholds), model(mosaic, **thresholds)
        assert agreeing_pixels(wanted, found) >= 0.99 * found.ids.size
        counts.append(sum(segment.isthing for segment in found.segments))
    assert counts[2] < counts[0] <= counts[1]


def test_built_in_settings_are_refused_by_name(stub):
    for key, value in {"test.max_instances": 9, "test.nms_threshold": 0.3, "model.rpn.test_proposals": 7}.items():
        with pytest.raises(InputError, match=f"`{key}` is built into the file"):
            upsnet.load(stub, overrides={key: value})
    with pytest.raises(InputError, match="no device `tpu`"):
        upsnet.load(stub, "tpu")


def test_loading_leaves_the_environment_and_takes_any_name(stub, tmp_path, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    before = dict(os.environ)
    assert upsnet.load(shutil.copy(stub, tmp_path / os.fsdecode(b"caf\xe9.ONNX"))).categories
    assert os.environ == before


def test_evaluation_gives_the_models_pq_and_says_what_it_leaves_out(released, tmp_path, capsys, monkeypatch):
    files = [shutil.copy(path, tmp_path) for path in (released, TRAINED)]
    assert main(["eval", "--weights", files[0]]) == 0
    assert "AP, mIoU and other score thresholds are left out" in " ".join("".join(capsys.readouterr()).split())
    wanted = upsnet.evaluate(files[1], [f"data.root={RELEASE / 'scenes'}"])
    found = json.loads((tmp_path / "eval/metrics.json").read_text())  # the model's results did not displace these
    assert found["weights"]["file"] == "model.onnx" and "only id maps" in (tmp_path / "eval/report.html").read_text()
    assert wanted["pq_things"] > 0 and all(abs(found[key] - wanted[key]) < 0.3 for key in ("pq", "pq_things"))
    assert [found[key] for key in ("box_ap", "mask_ap", "miou")] == [None] * 3
    assert main(["eval", "--weights", files[0], "test.max_instances=3"]) == 2
    entrants = [open_entrant(Path(path)) for path in (*files, tmp_path / "eval")]
    assert [entrant.metrics["box_ap"] for entrant in entrants] == [None, wanted["box_ap"], None]
    assert compare(entrants).verdicts()

    monkeypatch.setitem(sys.modules, "onnxruntime", None)  # the file's results are still compared, and still kept
    assert compare([open_entrant(tmp_path / "eval"), entrants[1]]).verdicts()
    shutil.rmtree(next(tmp_path.glob("eval-*")))
    upsnet.evaluate(files[1], [f"data.root={RELEASE / 'scenes'}"])
    assert json.loads((tmp_path / "eval/metrics.json").read_text()) == found


@pytest.mark.parametrize(("count", "exported", "warns"), [(45, True, True), (45, False, False), (30, True, False)])
def test_a_file_that_nears_its_cap_says_what_to_do(caplog, count, exported, warns):
    InputWarnings(ModelConfig(), exported).check_count(count, TestConfig(max_instances=50), "photo", is_fused=exported)
    assert ["export it again" in message for message in caplog.messages] == [True] * warns


def test_loading_makes_one_session(stub, onnxruntime, monkeypatch):
    made, session = [], onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda *a, **k: made.append(a[0]) or session(*a, **k))
    upsnet.load(stub, "cpu")
    assert made == [str(stub)]


def test_damage_is_refused(stub, tmp_path):
    content, path = stub.read_bytes(), tmp_path / "m.onnx"
    cases = {
        content[: len(content) // 2]: "cut short",
        b"Some text.": "no ONNX file",
        b"": "no ONNX file",
        content[: read_exported(stub).checked_bytes.stop]: "lacks upsnet's metadata",
        content.replace(b'"max_size": 96', b'"max_size": 97'): "checksum",
        content.replace(b'"isthing": true', b'"isthing": null', 1): "checksum",  # in the list for other programs
        content.replace(b'{"format_version": 2, "categories"', b'{"format_version": 9, "categories"'): "Upgrade",
        changed_copy(stub, path).read_bytes(): "checksum.*on purpose",
    }
    for damaged, message in cases.items():
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=message):
            upsnet.load(path)
    with pytest.raises(InputError, match=r"cannot be read \(No such file"):
        upsnet.load(tmp_path / "absent.onnx")


def test_a_quantised_copy_runs_whole_and_in_tiles(released, backends, photos, tmp_path, caplog):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(released, copy := tmp_path / "int8.onnx", ["MatMul"], per_channel=True, reduce_range=True)
    assert b"MatMulInteger" in copy.read_bytes() and "has been changed" not in caplog.text
    quantised = upsnet.load(copy)
    assert "has been changed by `onnx.quantize`" in caplog.text
    for test in (quantised.test, override(read_model(TRAINED).config, TILES).test):
        found, wanted = (Predictor(backend, test)(photos[0]) for backend in (quantised.backend, backends[0]))
        assert found.classes.tolist() == wanted.classes.tolist() and (found.ids == wanted.ids).mean() > 0.95


def test_tiles_never_come_from_a_file_that_replaced_the_loaded_one(stub, photos, tmp_path):
    predict = upsnet.load(path := shutil.copy(stub, tmp_path), overrides=TILES)
    changed_copy(stub, path)
    with pytest.raises(InputError, match="replaced since it was loaded"):
        predict(photos[0])


def test_a_file_of_release_0_2_is_recognised_and_keeps_its_settings(photos, tmp_path):
    file = RELEASE.with_name("0.2.0") / "model.onnx"
    stored = read_exported(file)
    assert not stored.is_changed
    with pytest.raises(InputError, match="checksum"):
        read_exported(changed_copy(file, tmp_path / "m.onnx"))
    changed = read_exported(changed_copy(file, tmp_path / "m.onnx", producer="a tool"))
    assert changed.is_changed and changed.checksum != stored.checksum

    for key, value in {"test.size": 33, "test.scale": 3, "test.tile": 48, "test.score_threshold": 0.123}.items():
        with pytest.raises(InputError, match=f"`{key}` is built into the file.*export the model again"):
            configure(stored, stored.config, {key: value})
    with pytest.raises(InputError, match=r"`test\.stuff_area_limit` is built into the file"):
        build_predictor(stored, stored.config, None)(photos[0], stuff_area_limit=3)
    scaled = replace(stored, config=override(stored.config, {"test.scale": 2}))
    given = {"test.size": stored.config.test.size}
    with pytest.raises(InputError, match=r"`test\.size` also changes `test\.scale`"):
        scaled.check_settings(override(scaled.config, given), given)


@pytest.mark.parametrize("starts", [True, False])
def test_a_gpu_that_was_asked_for_is_used_or_refused(released, stub, onnxruntime, monkeypatch, photos, starts):
    """The mock drops the CUDA provider without an error unless it can start, as ONNX Runtime does."""
    events, cpu, cuda = [], "CPUExecutionProvider", "CUDAExecutionProvider"

    class Session(onnxruntime.InferenceSession):
        def __init__(self, graph, options, providers, **named):
            super().__init__(graph, options, [cpu], **named)
            self.is_on_gpu = starts and "preloaded" in events and providers[0] != cpu
            events.append(providers[0])

        def get_providers(self):
            return [cuda, cpu] if self.is_on_gpu else [cpu]

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [cpu])
    with pytest.raises(InputError, match="install `onnxruntime-gpu`"):
        read_exported(stub, "cuda")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [cuda, cpu])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: events.append("preloaded"))
    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    if starts:
        assert upsnet.load(released, "cuda:1", TILES)(photos[0]).segments
        assert events.count((cuda, {"device_id": 1})) == 2  # the whole graph, and the network for tiles
        events.clear()
        Evaluation(stub, {"data.root": RELEASE / "scenes"}, device="cuda")
        assert events == ["preloaded", (cuda, {"device_id": 0})]
    else:
        with pytest.raises(InputError, match="could not start on `cuda`"):
            upsnet.load(stub, "cuda")
