"""Fitting the scale and the caps to an image, with a stand-in for the network that knows discs of one size."""

import logging

import cv2
import numpy as np
import pytest

import upsnet
from upsnet.config import ModelConfig, TestConfig, load_config
from upsnet.config.loading import config_from_tree
from upsnet.inference.backends import Backend
from upsnet.inference.fitting import with_more_room
from upsnet.inference.predictor import Predictor
from upsnet.model.upsnet.panoptic_head import PanopticHead
from upsnet.structures.outputs import Detections, ModelOutput, semantic_grid
from upsnet.weights.convert.classes import numbered

SIZE, DISC = 128, 16  # of the training images, and of their objects


class DiscFinder(Backend):
    """Is less sure of a disc the further its size is from `DISC`, and finds no more than the caps allow."""

    def __init__(self, is_exported=False, bears=None):
        self.bears = bears  # the most discs in one view of which none is taken for background
        self.config, self.categories, self.is_exported, self.calls = ModelConfig(), numbered(1, 1), is_exported, 0

    def check(self, test):
        assert not self.is_exported or test.room == 1

    def forward(self, images, test, for_ap=False, with_instances=True):
        self.check(test)
        self.calls += 1
        (is_disc,) = (image[..., 0] > 128 for image in images)
        stats = cv2.connectedComponentsWithStats(is_disc.astype(np.uint8))[2][1:, :4].astype(np.float32)
        scores = 0.95 * 0.6 ** np.abs(np.log2(stats[:, 2:].max(1) / DISC))
        best = np.argsort(-scores)[: min(test.max_instances, (scores > test.lowest_threshold).sum())]
        best = best[: self.bears]
        boxes = np.hstack([stats[:, :2], stats[:, :2] + stats[:, 2:]])[best]
        found = Detections(boxes, scores[best], np.ones(len(best), np.int64), np.full((len(best), 28, 28), 9, "f4"))
        discs = cv2.resize(is_disc.astype(np.float32), semantic_grid(is_disc.shape)[::-1], interpolation=cv2.INTER_AREA)
        return ModelOutput(np.stack([1 - discs, discs])[None] * 8, np.array([is_disc.shape]), found[None])

    def fuse(self, output, test, sizes, with_semantic):
        return PanopticHead(self.categories, False)(output, test, sizes, with_semantic)


def discs(count, pitch=32, side=DISC):
    cell = np.zeros((pitch, pitch, 3), np.uint8)
    cv2.circle(cell, (pitch // 2, pitch // 2), side // 2, (255, 255, 255), -1)
    return np.tile(cell, (count, count, 1))


def predictor(is_exported=False, bears=None, **settings):
    test = TestConfig(**{"size": SIZE, "trained_scale": 1, "score_threshold": 0.5, "stuff_area_limit": 0} | settings)
    return Predictor(DiscFinder(is_exported, bears), test)


def things(prediction):
    return sum(segment.isthing for segment in prediction.segments)


@pytest.mark.parametrize("is_exported", [False, True])
@pytest.mark.parametrize(
    ("count", "zoom", "said"),
    [(16, 1, "in tiles, at 1 times"), (4, 4, "resized whole"), (16, 2, "in tiles, at 0.5 times")],
    ids=["a mosaic", "a larger photo", "a mosaic of larger photos"],
)
def test_the_scale_follows_the_objects_and_is_stated_once(caplog, is_exported, count, zoom, said):
    caplog.set_level(logging.INFO, "upsnet")
    image = discs(count, 32 * zoom, DISC * zoom)
    assert list(map(things, predictor(is_exported)([image, image]))) == [count**2] * 2
    assert [said in message for message in caplog.messages] == [True]


def test_an_ordinary_image_runs_once():
    segment = predictor()
    assert (things(segment(discs(4))), segment.backend.calls) == (16, 1)


def test_a_predictor_that_is_fitted_to_one_frame_probes_no_others(caplog):
    frame = discs(4, 128, 64)
    segment = predictor().fitted_to(frame)
    segment.backend.calls = 0
    assert ([things(segment.predict(frame)) for _ in range(2)], segment.backend.calls) == ([16, 16], 2)
    assert all(record.levelno < logging.WARNING for record in caplog.records)


@pytest.mark.parametrize("is_exported", [False, True])
@pytest.mark.parametrize("settings", [{"size": 320}, {"scale": 1, "tile": 192}], ids=["whole", "tiled"])
def test_all_objects_of_a_crowded_image_are_found(caplog, is_exported, settings):
    segment, image = predictor(is_exported, max_instances=30, **settings), discs(16, 20)
    assert things(segment(image)) == (segment.segment(image).classes == 1).sum() == 256
    assert not caplog.messages


def test_a_model_that_misses_objects_in_a_crowd_whatever_its_caps_gets_smaller_tiles():
    segment = predictor(bears=60, size=320, max_instances=50, stuff_area_limit=20_000)
    prediction = segment(discs(16, 20))
    assert things(prediction) == 256 and len(prediction.segments) == 257


def test_long_objects_get_higher_caps_and_are_not_cut():
    image = np.zeros((320, 320, 3), np.uint8)
    image[2::4, 10:310] = 255
    segment = predictor(size=320, max_instances=30, score_threshold=0.05)
    boxes = segment.forward(image).instances.boxes[0]
    assert len(boxes) == 80 and (boxes[:, 2] - boxes[:, 0] == 300).all()


def stored(**test):
    """The settings of a model that release 0.2 wrote."""
    test = {"size": SIZE, "trained_scale": 1, "score_threshold": 0.5, "stuff_area_limit": 0} | test
    return config_from_tree({"format_version": 1, "output": "run", "auto": [], "test": test}, "a model").test


@pytest.mark.parametrize("trained_scale", [1, None])
def test_a_stored_model_is_fitted_only_to_images_on_which_it_would_lose_objects(caplog, trained_scale):
    segment = Predictor(DiscFinder(), stored(trained_scale=trained_scale, max_instances=50))
    segment([discs(7, 36, 30)]), segment(discs(4))  # twice the size of the training images, and nearly full
    assert segment.backend.calls == 2
    assert things(segment(discs(16))) == 256 and things(segment(discs(8, 16, 12))) == 64
    assert all(record.levelno < logging.WARNING for record in caplog.records)
    assert things(segment.predict(discs(16), to_score=True)) == 0  # its scores stay comparable
    assert not stored(max_instances=5).raise_caps


@pytest.mark.parametrize(("zoom", "said"), [(1, "in tiles"), (4, "resized whole")])
def test_a_model_without_things_finds_its_scale_too(caplog, zoom, said):
    caplog.set_level(logging.INFO, "upsnet")
    segment = predictor()
    segment.backend.categories = numbered(2, 0)
    segment.fitted_to(discs(16 // zoom, 32 * zoom, 24 * zoom))
    assert [said in message for message in caplog.messages] == [True]


def test_the_papers_recipes_fit_predictions_and_not_scores():
    assert load_config("r50_coco").test.fixed_evaluation and not load_config("small").test.fixed_evaluation
    segment, image = predictor(size=320, max_instances=30, fixed_evaluation=True), discs(16, 20)
    assert (things(segment(image)), things(segment.predict(image, to_score=True))) == (256, 30)
    assert (segment.segment(image).classes == 1).sum() == 30


@pytest.mark.parametrize("key", ["test.max_instances", "model.rpn.test_proposals"])
def test_a_cap_that_the_user_sets_holds(key):
    assert load_config("small").test.raise_caps and not load_config("small", {key: 7}).test.raise_caps


def test_the_network_gets_more_room_and_a_list_still_gives_the_single_results(weights, photo):
    settings = {"test.score_threshold": 0.1, "test.max_instances": 2, "model.rpn.test_proposals": 2}
    capped, raised = (upsnet.load(weights, "cpu", settings | {"test.raise_caps": on}) for on in (False, True))
    assert things(capped(photo)) <= 2 < things(raised(photo))
    for together, image in zip(raised([photo, photo[::-1]]), [photo, photo[::-1]], strict=True):
        assert np.array_equal(together.ids, raised(image).ids)


@pytest.mark.parametrize("repeats", [1.5, 1.8, 2, 3])
def test_detections_that_multiply_with_the_proposals_never_lead_to_tiles(repeats):
    """Thin objects get more overlapping detections with each rise of the caps."""
    test, count = TestConfig(size=320, max_instances=50), 38
    while roomier := with_more_room(DiscFinder(), count, 100, (320, 320), test):
        test, count = roomier, count * repeats
    assert test.room > 1 and test.tile is None
