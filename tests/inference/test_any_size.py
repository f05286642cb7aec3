"""The predictor under `test.scale` and in tiles, its thresholds and its warnings."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import upsnet
from tests.release.conftest import RELEASE
from upsnet.errors import InputError
from upsnet.inference.predictor import Predictor
from upsnet.inference.tiling import cut_tiles
from upsnet.inference.tiling.grid import Tiling
from upsnet.io.resizing import resize

TILES = {"test.scale": 1, "test.tile": 64}


@pytest.fixture
def load(weights):
    return lambda overrides=(): upsnet.load(weights, "cpu", overrides)


@pytest.fixture
def large(photo):
    return np.tile(photo, (2, 2, 1))


def seen_by(predictor):
    """A list that gets the size of each image that the network runs on."""
    seen = []
    predictor.backend.model.normalise.register_forward_pre_hook(
        lambda _, inputs: seen.extend(map(tuple, inputs[1].tolist()))
    )
    return seen


def things(prediction):
    return [segment for segment in prediction.segments if segment.isthing]


def test_a_scale_gives_what_the_matching_size_gives(load, photo):
    by_size = load({"test.size": 60})(photo)
    for overrides in ({"test.scale": 0.8}, {"test.scale": "trained", "test.trained_scale": 0.8, "test.tile": 84}):
        assert np.array_equal(load(overrides)(photo).ids, by_size.ids)


def test_a_scale_that_was_not_recorded_is_asked_for_on_loading(load):
    with pytest.raises(InputError, match=r"does not record.*`test\.scale=0\.064`"):
        load({"test.scale": "trained", "test.trained_scale": None})


@pytest.mark.parametrize("shape", [(1, 1), (1, 300), (300, 2), (65, 65), (130, 67)])
@pytest.mark.parametrize("scale", [0.6, 1.3])
def test_any_shape_works_in_tiles(load, shape, scale):
    predictor = load(TILES | {"test.scale": scale})
    seen, pixels = seen_by(predictor), np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    assert predictor(pixels).ids.shape == shape
    assert np.max(seen) <= 64


def test_caps_hold_for_each_tile(load, large):
    caps = {"test.max_instances": 2, "test.scale": 1}
    whole, tiled = (load(caps | tile).forward(large, for_ap=True) for tile in ({"test.tile": 999}, {}))
    assert whole.instances.scores.numel() == whole.for_ap.scores.numel() == 2
    assert min(tiled.instances.scores.size, tiled.for_ap.scores.size) > 6
    assert tiled.for_ap.boxes[0].max(0)[2:].min() > 128


def test_one_raw_output_of_tiles_serves_higher_thresholds(load, large):
    predictor = load(TILES | {"test.score_threshold": 0.3})
    assert np.array_equal(predictor.fuse(predictor.forward(large, 0.2), large.shape[:2]).ids, predictor(large).ids)


def test_each_tile_is_augmented(load, photo):
    predictor = load(TILES | {"test.flip": True, "test.extra_sizes": [32]})
    seen = seen_by(predictor)
    predictor(photo[:64, :100])
    assert sorted(seen) == [(32, 32)] * 4 + [(64, 64)] * 4


def test_a_box_is_classified_in_its_tile(load, large):
    predictor, box = load(TILES), np.array([[30.0, 20, 60, 50]])
    probabilities, logits = predictor.classify(large[:112, :160], np.concatenate([box + [96, 48] * 2, box / 2]))
    in_last, last_logits = predictor.classify(large[48:112, 96:160], box)
    torch.testing.assert_close(
        probabilities, np.concatenate([in_last, predictor.classify(large[:64, :64], box / 2)[0]])
    )
    assert logits.shape[1:] == (28, 40)
    torch.testing.assert_close(logits[:, -12:, -12:], last_logits[:, -12:, -12:])


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_tiles_are_enlarged_as_the_whole_image_would_be(photo, dtype):
    pixels, tiling = photo.astype(dtype), Tiling.over((173, 242), 64, 0.25)
    whole = resize(pixels, *tiling.size)
    for tile, window in zip(cut_tiles(pixels, tiling), tiling.windows, strict=True):
        assert tile.dtype == dtype
        np.testing.assert_allclose(tile, whole[window], atol=1 if dtype == np.uint8 else 0.01)


def test_a_list_may_mix_tiled_and_whole_images(load, photo):
    predictor, images = load(TILES), [photo[:60, :60], photo, photo[9:, 9:], photo[9:69, :60]]
    for together, image in zip(predictor(images), images, strict=True):
        assert (together.ids == predictor(image).ids).mean() > 0.999


def test_evaluation_in_tiles_scores_about_what_whole_images_do(tmp_path):
    def scores(name, overrides):
        places = {"data.root": RELEASE / "scenes", "output": tmp_path / name}
        return upsnet.evaluate(RELEASE / "finished/model.safetensors", places | overrides, device="cpu")

    whole, tiled = scores("whole", {}), scores("tiled", {"test.scale": 1, "test.tile": 56})
    for key in ("pq_things", "pq_stuff", "box_ap", "mask_ap"):
        assert whole[key] / 2 < tiled[key] != whole[key], key


def test_thresholds_hold_for_one_call(load, photo):
    predictor = load({"test.score_threshold": 0.1})
    before = predictor(photo)
    name = things(before)[0].name
    assert name not in {segment.name for segment in predictor(photo, class_thresholds={name: 1}).segments}
    assert all(segment.isthing for segment in predictor([photo], stuff_area_limit=photo.size)[0].segments)
    assert np.array_equal(predictor(photo, score_threshold=None).ids, before.ids)

    tuned = load({"test.score_threshold": 1, "test.class_thresholds": {name: 0.1}})
    assert {segment.name for segment in things(tuned(photo))} == {name}
    assert not things(tuned(photo, score_threshold=1))


def test_bad_thresholds_are_refused(load, photo):
    with pytest.raises(InputError, match="no thing class 'sky'"):
        load({"test.class_thresholds": {"sky": 0.5}})
    with pytest.raises(InputError, match="score_threshold` cannot be 50"):
        load()(photo, score_threshold=50)
    with pytest.raises(TypeError, match="cannot set `size`"):
        load()(photo, size=50)


ROOMY = {"test.score_threshold": 1}
CAPPED = {"test.score_threshold": 0.1, "test.max_instances": 1}


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (ROOMY | {"test.trained_scale": 1.5, "test.find_scale": False}, "set `test.scale=trained`"),
        (ROOMY | {"test.trained_scale": 0.5}, None),
        (ROOMY | {"test.size": 32, "test.find_scale": False}, "set `test.scale` to 32 divided"),
        (ROOMY | {"test.scale": 0.2}, None),
        (CAPPED, "all that `test.max_instances` allows"),
        (CAPPED | TILES, "A tile of the image has 1 objects"),
        (CAPPED | {"test.max_instances": 99, "model.rpn.test_proposals": 2}, "`model.rpn.test_proposals`=2 can find"),
    ],
)
def test_one_warning_names_the_setting(load, large, caplog, overrides, said):
    predictor = load(overrides)
    caplog.clear()  # loading may log, where an earlier test has set the level to INFO
    Predictor(predictor.backend, predictor.test, warns=False)(large)
    assert not caplog.messages
    predictor([large, large])
    predictor.forward(large, min_score=0.01)
    assert [said in message for message in caplog.messages] == [True] * (said is not None)


def test_threads_may_share_a_predictor(load, photo):
    predictor, calls = load(TILES), [(np.roll(photo, 7 * n, 1), n / 10) for n in range(6)]

    def call(arguments):
        return predictor(arguments[0], score_threshold=arguments[1]).ids

    with ThreadPoolExecutor(3) as pool:
        assert np.array_equal(list(pool.map(call, calls)), list(map(call, calls)))


def test_any_image_of_a_batch_can_earn_the_warning_about_scale(load, photo, caplog):
    load(ROOMY | {"test.trained_scale": 0.85, "test.find_scale": False})([photo, photo.repeat(4, 0).repeat(4, 1)])
    assert ["(420x300 pixels)" in message for message in caplog.messages] == [True]
