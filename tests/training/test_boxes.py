"""Training on boxes, and scoring against them."""

import json

import numpy as np
import pytest

from tests.data.boxes import use_stand_in, without_masks
from tests.data.exports import CAR, DOG, ROAD, instances, names, write
from upsnet import cli
from upsnet.config import DataConfig
from upsnet.data.opening import open_validation
from upsnet.evaluation.evaluate import _score
from upsnet.evaluation.metrics import Totals, headline_key
from upsnet.structures.outputs import Detections, Segmentation
from upsnet.weights.model_file import read_model


class StopAfterTwo:
    def on_step(self, step, metrics):
        if step == 2:
            raise KeyboardInterrupt


def test_a_run_on_boxes_alone(train, tmp_path, monkeypatch, capsys):
    for split, count in ("train", 4), ("val", 2):
        content = instances(names(count))
        content["annotations"] = [each for each in content["annotations"] if each["category_id"] != ROAD]
        without_masks(write(tmp_path / "data", content | {"categories": content["categories"][1:]}, split))
    seen = use_stand_in(monkeypatch)
    settings = ["data.root=data", "train.steps=4", "train.final_eval=true", "train.validate_every=2"]
    settings += ["train.checkpoint_every=1", "train.patience=5", "tune.score_threshold=true"]
    metrics = train(*settings).metrics
    assert len(seen) == 4 and headline_key(metrics) == "box_ap"
    assert [metrics[key] for key in ("pq", "pq_things", "mask_ap", "miou")] == [None] * 4
    page = (tmp_path / "run/report.html").read_text()
    assert "12 of the 12 segments" in page and "model-made" in page and "Validation box AP" in page
    assert "<span>PQ" not in page and (tmp_path / "run/best.safetensors").exists()

    monkeypatch.setenv("UPSNET_CACHE", str(tmp_path / "other cache"))
    with pytest.raises(KeyboardInterrupt):
        train(*settings, "output=again", callbacks=[StopAfterTwo()])
    train(*settings, "output=again")
    assert len({read_model(tmp_path / run / "model.safetensors").checksum for run in ("run", "again")}) == 1
    assert len(seen) == 8 and '"resumed"' in (tmp_path / "again/events.jsonl").read_text()

    monkeypatch.setattr("upsnet.console.configure_logging", lambda: None)
    assert cli.main(["compare", "run", "again"]) == 0
    table = capsys.readouterr().out
    assert table.index("box AP") < table.index("PQ")
    assert json.loads((tmp_path / "run/eval/metrics.json").read_text())["box_ap"] is not None


@pytest.mark.parametrize(
    ("is_box", "expected"),
    [
        (lambda each: each["category_id"] != ROAD, {"car": None, "dog": None}),
        (lambda each: each["category_id"] == CAR, {"car": None, "dog": 100}),
        (lambda each: each["category_id"] != ROAD and each["image_id"] == 1, {"car": 80, "dog": 100}),
        (lambda each: each["id"] == 11, {"car": 75, "dog": 100}),
        (lambda each: False, {"car": 80, "dog": 100}),
    ],
    ids=["all things", "one class", "one image", "one object", "none"],
)
def test_boxes_count_for_box_ap_and_only_masks_for_pq(tmp_path, is_box, expected):
    without_masks(write(tmp_path, instances(names(2)), "val"), is_box)
    val = open_validation(DataConfig(root=tmp_path), None)
    # Each object is found exactly, and there is a false car with a lower score.
    boxes = np.array([[2, 6, 12, 14], [16, 8, 28, 20], [4, 16, 8, 22], [28, 20, 32, 24]])
    classes, scores = np.array([ROAD, CAR, CAR, DOG, CAR]) - 1, np.array([1, 0.9, 0.9, 0.9, 0.5], np.float32)
    ids = np.ones((24, 32), np.int32)
    for id_, (x1, y1, x2, y2) in enumerate(boxes, 2):
        ids[y1:y2, x1:x2] = id_
    detections = Detections(boxes.astype(np.float32), scores[1:], classes[1:], np.full((4, 28, 28), 9, np.float32))
    found, totals = Segmentation(ids, classes, scores, classes[ids - 1], detections=detections), Totals(val.categories)
    for i in range(2):
        totals.add(_score(val, i, val.read(i), found, [], []).scores)
    for name, pq in expected.items():
        row = totals.metrics()["per_class"][name]
        assert (row["pq"], row["box_ap"], row["mask_ap"]) == (pq, 100, pq and 100) and (row["iou"] is None) == (not pq)
