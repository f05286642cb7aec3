"""What `auto` makes of the scale, the crops, the tiles and the flips, on data of many kinds."""

import json

import numpy as np
import pytest

from tests.data.exports import CAR, open_train
from tests.data.rectangles import rectangles, scattered
from upsnet.commands.check_data import check_data
from upsnet.config import load_config
from upsnet.config.root import FITTED_KEYS
from upsnet.data.autoconfig.fitting import fit_to_data
from upsnet.data.autoconfig.object_layout import ObjectLayout
from upsnet.data.autoconfig.orientation import has_no_up
from upsnet.data.dataset.samples import TrainingSamples
from upsnet.data.scenes import write_scenes
from upsnet.data.scenes.aerial import write_aerial_scenes

# A fifth of the usual sizes, so that the images can be small.
AUTO = [*(f"{key}=auto" for key in FITTED_KEYS), "data.max_crop=64", "data.object_size=6"]


def fitted(split, *settings):
    config = fit_to_data(load_config("small_r18", [*AUTO, *settings]), split)
    assert not config.auto
    assert TrainingSamples(split, config.data, 0).draw(0)[0].image.numel()
    return config


def squares(root, shapes, count, side):
    """`side` gives the objects' side for an image's height."""
    rng = np.random.default_rng(0)
    return rectangles(root, [scattered(rng, *shape, count, side(shape[0])) for shape in shapes], pixels=False)


def test_tiny_sparse_objects_get_their_own_scale_small_crops_and_tiles(tmp_path):
    config = fitted(squares(tmp_path, [(800, 800)] * 3, 3, lambda _: 4))
    data, test = config.data, config.test
    assert (data.scale, data.crop, test.resize_factor, test.tile) == (1, (32, 32), 1, 64)
    assert 0.7 < data.object_crops <= 0.75 and data.crops_per_image == 32


@pytest.mark.parametrize(("side", "scale"), [(1, 2), (3, 1.3), (5, 1), (10, 0.6)])
def test_large_images_are_shrunk_only_as_far_as_their_objects_bear(tmp_path, side, scale):
    assert fitted(squares(tmp_path, [(500, 500)], 3, lambda _: side)).data.scale == scale


def test_caps_hold_for_a_crop_and_a_tile(tmp_path):
    split = squares(tmp_path, [(400, 400)], 600, lambda _: 4)
    config, whole = fitted(split), fit_to_data(load_config("small_r18"), split)
    assert (config.data.crop, config.data.object_crops, config.test.tile) == ((64, 64), 0.25, 128)
    rpn = config.model.rpn  # a crop has about 15 objects, and a tile 60
    assert 250 <= rpn.train_proposals < rpn.test_proposals <= 500 and 100 <= config.test.max_instances <= 150
    assert whole.model.rpn.train_proposals > 1800 and (whole.data.scale, whole.test.tile) == (None, None)


def test_large_objects_are_seen_whole_in_shrunk_images(tmp_path):
    config = fitted(squares(tmp_path, [(600, 800)] * 10, 2, lambda _: 300))
    assert (config.data.scale, config.test.scale, config.test.tile) == (None, None, None)
    assert (config.test.size, config.data.crop, config.data.crops_per_image) == (64, (64, 64), 1)
    assert config.test.trained_scale == pytest.approx(64 / 600, rel=1e-3)


@pytest.mark.parametrize(("side", "scale"), [(lambda _: 12, 0.5), (lambda height: height // 20, None)])
def test_mixed_image_sizes_tell_a_scale_from_a_size(tmp_path, side, scale):
    config = fitted(squares(tmp_path, [(height, height) for height in range(100, 500, 50)], 3, side))
    assert config.data.scale == scale and (scale or config.test.size == 128)


def test_long_images_keep_their_shorter_side_and_are_tiled(tmp_path):
    config = fitted(squares(tmp_path, [(64, 2000)] * 2, 30, lambda _: 10))
    assert (config.test.size, config.test.max_size, config.test.tile, config.test.trained_scale) == (64, 2000, 128, 1)


def test_what_is_set_is_kept_and_the_rest_follows_it(tmp_path):
    split = squares(tmp_path, [(400, 400)] * 8, 3, lambda _: 4)
    config = fit_to_data(load_config("small", ["data.sizes=200"]), split)
    assert (config.data.scale, config.test.scale, config.test.size) == (None, None, 200)
    config = fitted(split, "data.scale=2", "data.crop=[96,80]", "data.flip=false")
    assert (config.test.resize_factor, config.test.size, config.test.tile) == (2, 800, 192)
    assert config.data.quarter_turns and not config.data.vertical_flip


@pytest.mark.parametrize(
    ("scale", "crop", "stride"), [(0.5, 64, 16), (1, 64, 16), (1.5, 64, 24), (3, 64, 32), (1, 32, 32), (1, None, 16)]
)
def test_tokens_lie_further_apart_in_enlarged_images_and_small_crops(tmp_path, scale, crop, stride):
    settings = f"data.scale={scale}", f"data.crop=[{crop},{crop}]" if crop else "data.crop=null"
    assert fitted(squares(tmp_path, [(80, 80)], 2, lambda _: 8), *settings).model.backbone.token_stride == stride


def test_data_with_no_objects(tmp_path):
    config = fitted(squares(tmp_path, [(100, 100), (1, 300)] * 5, 0, lambda _: 1))
    assert (config.data.scale, config.data.crop, config.data.object_crops) == (None, (64, 64), 0)


def test_every_run_records_its_scale(tmp_path):
    split = squares(tmp_path, [(400, 400), (400, 500), (100, 100)], 1, lambda _: 8)
    assert fit_to_data(load_config("r50_coco"), split).test.trained_scale == 2


def test_landscapes_have_an_up_and_aerial_scenes_have_none(tmp_path):
    write_scenes(tmp_path / "landscapes", 12, 0, 48)
    write_aerial_scenes(tmp_path / "aerial", 40, 0, 96, vehicles=2)
    write_aerial_scenes(tmp_path / "few", 3, 0, 96)
    splits = [open_train(tmp_path / name) for name in ("landscapes", "aerial", "few")]
    assert [has_no_up(split, ObjectLayout(split)) for split in splits] == [False, True, False]
    assert not splits[1].repairs


@pytest.mark.parametrize(
    ("box", "no_up"), [((0, 40, 8, 48), False), ((0, 16, 4, 32), False), ((0, 20, 8, 28), True)], ids=str
)
def test_objects_that_lie_low_or_stand_upright_show_an_up(tmp_path, box, no_up):
    split = rectangles(tmp_path, [(48, 48, [(CAR, *box)])] * 32, pixels=False)
    assert has_no_up(split, ObjectLayout(split)) == no_up


@pytest.mark.parametrize(("name", "no_up"), [("facade", False), ("coco", False), ("nuclei", True)])
def test_real_photos_have_an_up_and_micrographs_have_none(assets, name, no_up):
    split = open_train(assets / "data" / name)
    assert has_no_up(split, ObjectLayout(split)) == no_up


def test_the_check_shows_empty_crops_and_advises(tmp_path, capsys):
    squares(root := tmp_path / "data", [(400, 400)] * 2, 1, lambda _: 4)

    def check(as_json, *settings):
        assert check_data([root], [*AUTO, "data.holdout=0", *settings], as_json, tmp_path / "sheet.png") == 0
        return capsys.readouterr().out

    objects = json.loads(check(True))["objects"]
    assert (objects["scale"], objects["crop"], objects["tile"]) == (1, [32, 32], 64) and objects["empty_crops"] > 0.9
    assert "of its crops on objects" in (text := check(False)) and "tiles of 64 px" in text
    assert "`data.object_crops=auto` would" in check(False, "data.object_crops=0")
