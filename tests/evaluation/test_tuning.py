from dataclasses import astuple

import numpy as np
import pytest

import upsnet
from tests.evaluation.helpers import RELEASE, category, on_ranks, segments, validation, write_split
from upsnet.config import TestConfig
from upsnet.config.inference import TuneConfig
from upsnet.data.scenes import write_scenes
from upsnet.evaluation import tuning
from upsnet.evaluation.panoptic_quality import PQStat, pq_stat
from upsnet.evaluation.tuning import AREA_LIMITS, THRESHOLDS, best_settings, try_settings, tune
from upsnet.inference.predictor import as_prediction
from upsnet.structures.categories import Categories, Category

MODEL = RELEASE / "finished/model.safetensors"
BOTH = TuneConfig(score_threshold=True, stuff_area_limit=True)
CLASSES = Categories((Category(0, "road", False), *(Category(n + 1, name, True) for n, name in enumerate("abcd"))))


@pytest.fixture(scope="module")
def predictor():
    return upsnet.load(MODEL, "cpu")


@pytest.fixture(scope="module")
def split(predictor):
    return validation(RELEASE / "scenes", predictor.categories)


def trials(counts, peaks, best_limit=256):
    """Sums in which each class has `counts` labels, all matched, and the best IoUs at its peak."""
    quality = np.empty((len(THRESHOLDS), len(AREA_LIMITS), len(CLASSES)))
    quality[..., 0] = 1 - abs(np.log2(np.maximum(AREA_LIMITS, 8) / best_limit)) / 20
    quality[..., 1:] = 1 - abs(np.array(THRESHOLDS)[:, None, None] - peaks)
    tp = np.broadcast_to([50, *counts], quality.shape)
    return PQStat(tp * quality, tp, 0 * tp, 0 * tp)


def test_common_classes_get_their_own_threshold_and_rare_ones_the_common():
    found = best_settings(trials([5000, 5000, 2, 0], [0.45, 0.6, 0.9, 0.9]), CLASSES, TestConfig(), BOTH)
    common, own = found["test.score_threshold"], found["test.class_thresholds"]
    assert 0.45 < common < 0.6 and found["test.stuff_area_limit"] == 256
    assert (own["a"], own["b"]) == pytest.approx((0.45, 0.6), abs=0.011)
    assert common < own["c"] < common + 0.05 and "d" not in own


@pytest.mark.parametrize(("count", "low", "high"), [(3, 0.42, 0.5), (3000, 0.15, 0.16)])
def test_a_few_matches_hardly_move_any_threshold(count, low, high):
    found = best_settings(trials([count] * 4, [0.15] * 4), CLASSES, TestConfig(score_threshold=0.5), BOTH)
    assert low <= found["test.score_threshold"] <= high and not found["test.class_thresholds"]


@pytest.mark.parametrize(("objects", "images"), [(1, 4), (40, 3), (60, 2)])
def test_images_with_objects_come_first_and_more_are_taken_while_objects_are_few(predictor, tmp_path, objects, images):
    def image(count):
        return np.arange(1, 65).reshape(8, 8).clip(max=count + 1), segments(*[2] * count, 1)

    classes = [category(1, "sky", 0), category(2, "boat", 1)]
    write_split(tmp_path, "val", classes, [image(objects * (number % 3 == 0)) for number in range(18)])
    chosen = tuning._sample(predictor, validation(tmp_path), 2 * tuning.IMAGE_PIXELS, tuning.WINDOW_PIXELS)
    assert len(chosen) == images and all(index % 3 == 0 for index in chosen)


def test_only_what_is_asked_for_and_has_evidence_is_tuned():
    usual, by_hand = trials([99] * 4, [0.2, 0.4, 0.6, 0.8]), TestConfig(class_thresholds={"a": 0.77})
    found = best_settings(usual, CLASSES, by_hand, TuneConfig(score_threshold=True))
    assert found["test.class_thresholds"]["a"] == 0.77 and "test.stuff_area_limit" not in found
    assert [*best_settings(usual, CLASSES, by_hand, TuneConfig(stuff_area_limit=True))] == ["test.stuff_area_limit"]
    assert [*best_settings(trials([0] * 4, [0.5] * 4), CLASSES, by_hand, BOTH)] == ["test.stuff_area_limit"]


def test_of_equally_good_area_limits_the_nearest_to_the_untuned_one_is_taken():
    flat = PQStat(*np.ones((4, len(THRESHOLDS), len(AREA_LIMITS), len(CLASSES))))
    assert best_settings(flat, CLASSES, TestConfig(stuff_area_limit=500), BOTH)["test.stuff_area_limit"] == 512


@pytest.mark.parametrize("settings", [[], ["test.scale=1", "test.tile=32"]], ids=["whole", "tiles"])
def test_the_trials_are_what_predicting_with_those_settings_scores(split, settings):
    seen, predictor = set(), upsnet.load(MODEL, "cpu", settings)
    for truth in map(split.read, range(2)):
        heads = predictor.forward(truth.image, min(THRESHOLDS))
        found = try_settings(predictor, heads, truth, split.categories).finish().stat
        for row, column in [(0, 0), (2, 6), (3, 7), (1, 7), (5, 8), (4, 9)]:
            values = {"score_threshold": THRESHOLDS[row], "stuff_area_limit": AREA_LIMITS[column]}
            other = type(predictor)(predictor.backend, predictor.test.model_copy(update=values))
            expected = astuple(pq_stat(truth, as_prediction(truth.image, other.segment(truth.image), split.categories)))
            assert np.allclose(np.array(astuple(found))[:, row, column], expected)
            seen.add(str(expected))
    assert len(seen) > 5


def test_any_number_of_ranks_finds_the_same(predictor, split):
    alone = tune(predictor, split, BOTH)
    assert on_ranks(3, lambda cluster: tune(predictor, split, BOTH, cluster)) == [alone] * 3
    assert len(alone[0]) == 3 and alone[1] == len(split)


@pytest.mark.parametrize(
    ("settings", "images", "side"),
    [(["test.size=32"], 4, 32), (["test.size=80"], 2, 80), (["test.size=160"], 1, 128), (["test.scale=1"], 2, 80)],
)
def test_the_work_is_bounded_in_images_and_in_pixels(tmp_path, monkeypatch, settings, images, side):
    """Here 60x60 pixels count as one image. Each is scored at no more pixels than the network sees."""
    monkeypatch.setattr(tuning, "IMAGE_PIXELS", 60 * 60)
    monkeypatch.setattr(tuning, "ENOUGH_OBJECTS", 0)
    monkeypatch.setattr(tuning, "WINDOW_PIXELS", 80 * 80)
    write_scenes(tmp_path, train=1, val=6, size=128)
    predictor, runs, sizes = upsnet.load(MODEL, "cpu", settings), [], []
    raw, fuse = predictor.forward, predictor.fuse
    monkeypatch.setattr(predictor, "forward", lambda *given: runs.append(1) or raw(*given))
    monkeypatch.setattr(predictor, "fuse", lambda raw, size, test: sizes.append(size) or fuse(raw, size, test))
    config = BOTH.model_copy(update={"images": 4})
    assert tune(predictor, validation(tmp_path, predictor.categories), config)[1] == len(runs) == images
    assert set(sizes) == {(side, side)} and len(sizes) <= images * len(THRESHOLDS)
