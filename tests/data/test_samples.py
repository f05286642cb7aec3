"""Augmentation, the order of samples, and fitting the model to the data."""

import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from torchvision.ops import box_iou, masks_to_boxes

from tests.data.exports import id_map, instances, names, open_train, panoptic, save_image, write
from upsnet.config import DataConfig, load_config
from upsnet.data.autoconfig.fitting import fit_to_data
from upsnet.data.autoconfig.object_layout import ObjectLayout, anchor_overlaps
from upsnet.data.dataset.samples import TrainingSamples
from upsnet.data.scenes import write_scenes
from upsnet.io.resizing import resize_ids, resize_image, resized_shape

AUGMENTATIONS = {
    "plain": {},
    "crop": {"crop": (40, 50)},
    "repeat": {"repeat_threshold": 1},
    "turns": {"crop": (40, 50), "vertical_flip": True, "quarter_turns": True, "scale_jitter": 1.3},
    "on objects": {"crop": (40, 50), "object_crops": 0.5, "crops_per_image": 3, "cache_megabytes": 1},
}
EVERYTHING = AUGMENTATIONS["turns"] | AUGMENTATIONS["on objects"] | {"scale": 0.4, "rotation": 180, "min_visible": 0.5}
EVERYTHING |= {"brightness": (0.25, 2), "contrast": (0.5, 2), "color": 0.5, "blur": 2, "noise": 0.5}


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    root = tmp_path_factory.mktemp("scenes")
    write_scenes(root, 6, 0, 64, crowds=0.5)
    return open_train(root)


def fields(sample):
    return [sample.name, sample.image.tolist(), *(torch.as_tensor(v).tolist() for v in vars(sample.target).values())]


@pytest.mark.parametrize("settings", [*AUGMENTATIONS.values(), EVERYTHING], ids=[*AUGMENTATIONS, "everything"])
def test_a_sample_depends_on_its_number_and_the_seed_alone(scenes, settings):
    config = DataConfig(sizes=(48, 64), **settings)
    samples = TrainingSamples(scenes, config, seed=3)
    forwards = [fields(samples.draw(number)[0]) for number in range(14)]
    copy = pickle.loads(pickle.dumps(samples))
    assert [fields(copy.draw(number)[0]) for number in reversed(range(14))] == forwards[::-1]
    assert [samples.name(number) for number in range(14)] == [sample[0] for sample in forwards]
    assert len({samples.draw(number)[0].target.seed for number in range(14)}) == 14
    assert fields(TrainingSamples(scenes, config, seed=4).draw(0)[0]) != forwards[0]


@pytest.mark.parametrize("settings", AUGMENTATIONS.values(), ids=AUGMENTATIONS)
def test_boxes_and_classes_follow_the_pixels(scenes, settings):
    samples, crowds = TrainingSamples(scenes, DataConfig(sizes=(48, 80), **settings), seed=0), 0
    for number in range(18):
        sample, _ = samples.draw(number)
        target, things = sample.target, len(sample.target.boxes) + len(sample.target.crowd_boxes)
        assert (target.ids.dtype, target.classes.dtype, target.classes[0]) == (torch.int32, torch.int64, -1)
        assert target.ids.shape == sample.image.shape[:2] and target.ids.is_contiguous()
        assert target.ids.unique().tolist() == list(range(1, len(target.classes)))
        assert (
            (target.classes >= scenes.categories.num_stuff).nonzero().flatten() == torch.arange(1, things + 1)
        ).all()
        expected = masks_to_boxes(target.ids == torch.arange(1, things + 1)[:, None, None]) + torch.tensor([0, 0, 1, 1])
        assert torch.equal(torch.cat([target.boxes, target.crowd_boxes]), expected)
        crowds += len(target.crowd_boxes)
    assert crowds


@pytest.mark.parametrize("settings", AUGMENTATIONS.values(), ids=AUGMENTATIONS)
def test_the_image_moves_with_its_labels(tmp_path, settings):
    write(tmp_path, panoptic(["a.png"]))
    shades = np.array([0, 80, 160, 160, 240], np.uint8)  # 80 x (class + 1)
    save_image(tmp_path / "train/a.png", shades[np.maximum(id_map() - 69_999, 0)])
    samples = TrainingSamples(open_train(tmp_path), DataConfig(sizes=(72, 96), **settings), seed=0)
    for number in range(10):
        sample, _ = samples.draw(number)
        errors = sample.image[..., 0] - 80 * (sample.target.classes[sample.target.ids] + 1)
        assert (errors.abs() >= 80).float().mean() < 0.005  # bilinear edges stay within half of a step of 160


def test_sizes_crops_and_flips(scenes):
    def drawn(**settings):
        samples = TrainingSamples(scenes, DataConfig(**settings), seed=0)
        return [samples.draw(number)[0] for number in range(30)]

    assert {sample.image.shape[0] for sample in drawn(sizes=(32, 48, 99), max_size=80)} == {32, 48, 80}
    assert {sample.image.shape for sample in drawn(sizes=48, crop=(20, 60))} == {(20, 48, 3)}
    plain, mirrored = drawn(sizes=64, flip=False), drawn(sizes=64)
    assert 8 < sum(torch.equal(a.image.flip(1), b.image) for a, b in zip(plain, mirrored, strict=True)) < 22


def test_the_paper_s_samples_are_whole_resized_images(scenes):
    samples = TrainingSamples(scenes, DataConfig(sizes=100, max_size=150, flip=False), seed=0)
    sample = samples.draw(0)[0]
    truth = scenes.read(scenes.paths().index(sample.name))
    assert np.array_equal(sample.image, resize_image(truth.image, 100, 150))
    assert np.array_equal(sample.target.classes[sample.target.ids], resize_ids(truth.classes[truth.ids - 1], 100, 100))


def test_each_epoch_has_every_image_in_a_new_order(scenes):
    samples = TrainingSamples(scenes, DataConfig(), seed=0)
    epochs = [tuple(samples.name(6 * epoch + i) for i in range(6)) for epoch in range(3)]
    assert len(set(epochs)) == 3 and all(len(set(epoch)) == 6 for epoch in epochs)


def test_images_of_rare_classes_are_repeated(tmp_path):
    content = instances(names(10))
    content["annotations"] = [a for a in content["annotations"] if a["category_id"] != 3 or a["image_id"] == 1]
    write(tmp_path, content)
    samples = TrainingSamples(open_train(tmp_path), DataConfig(repeat_threshold=0.625), seed=0)
    (rare, most), *others = Counter(samples.name(number) for number in range(2400)).most_common()
    assert rare.endswith("0.jpg")
    assert most / np.mean([count for _, count in others]) == pytest.approx(np.sqrt(0.625 / 0.1), rel=0.05)


def test_resizing():
    assert resized_shape(480, 640, 800, 1333) == (800, 1067)
    assert resized_shape(2000, 1000, 800, 1333) == (1333, 666)
    assert resized_shape(1, 5000, 64, 96) == (1, 96)
    stripes = np.tile(np.array([0, 0, 0, 240], np.uint8)[:, None], (40, 10, 3)).reshape(40, 40, 3)
    assert (resize_image(stripes, 10, 10) == 60).all()  # averaged, where bilinear sampling would skip them


def test_scenes_are_clean_and_repeatable(tmp_path, scenes):
    write_scenes(tmp_path, 6, 2, 64, crowds=0.5)
    again = open_train(tmp_path)
    assert (again.identity, again.repairs) == (scenes.identity, {})


def test_anchor_overlaps_agree_with_a_search_over_all_anchors():
    rng, sizes, ratios = np.random.default_rng(0), [10, 20, 50, 80, 200], [0.5, 1, 2]
    corners = rng.uniform(0, 100, (30, 2))
    boxes = np.hstack([corners, corners + rng.uniform(2, 100, (30, 2))])
    for level, size in enumerate(sizes):
        line = (torch.arange(64 >> level, dtype=torch.float64) + 0.5) * (4 << level)
        centres = torch.cartesian_prod(line, line)
        halves = [torch.tensor([size / ratio**0.5, size * ratio**0.5], dtype=torch.float64) / 2 for ratio in ratios]
        anchors = torch.cat([torch.hstack([centres - half, centres + half]) for half in halves])
        best = box_iou(torch.from_numpy(boxes), anchors).amax(1)
        np.testing.assert_allclose(anchor_overlaps(boxes, sizes, ratios)[:, level], best, atol=1e-9)


def test_fitting_to_400_small_objects(tmp_path):
    write_scenes(tmp_path, 2, 0, 352, small_objects=400)
    config = load_config("small_r18", [f"data.root={tmp_path}", "data.sizes=352", "data.crop=null"])
    split = open_train(tmp_path)
    fitted, rpn = fit_to_data(config, split), config.model.rpn
    assert len(TrainingSamples(split, config.data, 0).draw(0)[0].target.boxes) == 400
    assert not fitted.auto and fitted.test.max_instances > 400 and fitted.model.rpn.test_proposals >= 1200
    boxes = ObjectLayout(split).training_boxes(config.data)
    before, after = (anchor_overlaps(boxes, r.anchor_sizes, r.anchor_ratios).max(1) for r in (rpn, fitted.model.rpn))
    assert (before > 0.5).mean() < 0.05 and (after > 0.5).mean() > 0.95


def test_fitting_keeps_what_was_set_and_bears_having_no_objects(tmp_path):
    write(tmp_path, instances())
    config = load_config("small_r18", [f"data.root={tmp_path}", "test.max_instances=7"])
    fitted = fit_to_data(config, open_train(tmp_path, stuff=["road", "car", "dog"]))
    assert (fitted.test.max_instances, fitted.auto) == (7, ())
    assert fitted.model.rpn.anchor_sizes == config.model.rpn.anchor_sizes


def test_small_objects_are_given_larger_images(tmp_path):
    def fitted(name, *settings, **scenes):
        write_scenes(tmp_path / name, 2, 0, 352, **scenes)
        config = load_config("small_r18", [f"data.root={tmp_path / name}", *settings])
        return fit_to_data(config, open_train(tmp_path / name))

    large, small = fitted("large"), fitted("small", small_objects=400)
    assert (large.test.size, large.data.sizes[1]) == (320, 320)
    assert 480 < small.test.size == small.data.sizes[1] <= 2 * 352
    assert fitted("set", "data.sizes=[100,200,300]", small_objects=400).test.size == 200
