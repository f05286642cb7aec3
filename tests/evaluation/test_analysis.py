import numpy as np
import pytest
from PIL import Image

from tests.evaluation.helpers import Copyist, category, evaluate, read_json, segments, validation, write_split
from tests.report.test_page import Page
from upsnet.config import ModelConfig
from upsnet.data.split import Split
from upsnet.evaluation.analysis import image_sums, paired_intervals
from upsnet.report.page import update_reports

CATEGORIES = [category(0, "road", 0), category(5, "car", 1), category(9, "dog", 1)]


class Planter(Copyist):
    """Misses the small car, calls the dog a car, and paints road over what has no label."""

    def _spoil(self, ids, classes, random):
        road = classes.index(0) + 1
        return np.where(ids == 0, road, np.where(ids == 1, 0, ids)), [min(index, 1) for index in classes]


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    root, ids = tmp_path_factory.mktemp("planted"), np.full((80, 80), 4)
    ids[:20], ids[20:24, :4], ids[20:60, 10:50], ids[60:, 60:] = 0, 1, 2, 3
    write_split(root / "data", "val", CATEGORIES, [(ids, segments(5, 5, 9, 0))] * 2)
    split = validation(root / "data", val_split="val")
    metrics = evaluate(Planter(split, sloppy=True), split, root / "eval")
    return metrics, read_json(root / "eval/analysis.json"), root / "eval"


def test_planted_errors_show_in_each_view(planted):
    metrics, analysis, _ = planted
    car, dog = (metrics["per_class"][name] for name in ("car", "dog"))
    assert (car["pq"], {k: v for k, v in car["lost"].items() if v}) == (50, {"missed": 25, "wrong_class": 25})
    assert (dog["pq"], dog["lost"]["wrong_class"]) == (0, 100)
    assert analysis["confusion"] == [[2, 0, 0, 0], [0, 2, 0, 2], [0, 2, 0, 0], [0, 0, 0, 0]]
    sizes = [[row[key] for key in ("from", "pq_things", "tp", "fp", "fn")] for row in analysis["by_size"]]
    assert sizes == [[0, 0, 0, 0, 2], [16, 0, 0, 2, 2], [32, 100, 2, 0, 0]]
    assert [(row["file_name"], row["pq"]) for row in analysis["images"]] == [("0.png", 50), ("1.png", 50)]
    assert analysis["weights"] == metrics["weights"]


def test_areas_count_what_pq_ignores(planted):
    metrics, road = planted[0], planted[0]["per_class"]["road"]
    assert (metrics["unlabelled"], road["pq"]) == (25, 100)
    assert road["predicted_area"] - road["labelled_area"] == road["predicted_on_unlabelled"] == 2 * 20 * 80


def test_the_report_names_the_key_for_much_unlabelled_unless_the_model_has_learnt_it(planted, tmp_path):
    page = Page(update_reports(planted[2]).read_text())
    assert "25% of the pixels have no label" in page.text and "model.learn_unlabelled=true" in page.text
    split = validation(planted[2].parent / "data", val_split="val")
    predictor = Copyist(split)
    predictor.backend.config = ModelConfig(learn_unlabelled=True)
    assert evaluate(predictor, split, tmp_path)["advice"] is None


def test_images_of_any_depth_get_their_pictures(planted, tmp_path, monkeypatch):
    split, read = validation(planted[2].parent / "data", val_split="val"), Split.read

    def read_deep(self, index):
        truth = read(self, index)
        return truth._replace(image=np.dstack([truth.image, truth.image[..., :2]]).astype(np.uint16) * 16)

    monkeypatch.setattr(Split, "read", read_deep)
    evaluate(Planter(split, sloppy=True), split, tmp_path)
    for name in ("errors/1-1.jpg", "examples/best-1-image.jpg"):
        assert 100 < np.mean(Image.open(tmp_path / name)) < 160


def test_crops_show_the_planted_errors(planted):
    _, analysis, folder = planted
    errors = {(error["class"], error["cause"], error["other_class"]): error for error in analysis["errors"]}
    assert errors.keys() == {(1, "missed", None), (1, "wrong_class", 2), (2, "wrong_class", 1)}
    left, right = np.array_split(np.array(Image.open(folder / errors[1, "missed", None]["picture"]), int), 2, axis=1)
    differs = np.abs(left[:, :-2] - right[:, 2:]).sum(2) > 40
    assert (
        differs[70:78, :20].mean() > 0.5 > 0.05 > differs[120:].mean()
    )  # the small car lies at the window's left edge


def test_the_bootstrap_agrees_with_the_standard_error_of_paired_differences():
    random = np.random.default_rng(1)
    ease, gain = random.uniform(0.5, 0.9, 400), random.normal(0.002, 0.01, 400)
    first, second = (image_sums([{"sums": [[0, iou, 1, 0, 0]]} for iou in ious], 2) for ious in (ease, ease + gain))
    both, absent = paired_intervals(first, second, [[0, 1], [1]])
    mean, margin = 100 * gain.mean(), 196 * gain.std() / 20
    assert both == pytest.approx((mean, mean - margin, mean + margin), abs=margin / 10)
    assert both.is_clear and absent is None
    assert paired_intervals(first, first, [[0]]) == [(0, 0, 0)]
    assert paired_intervals(first[:1], second[:1], [[0]]) == [None]
