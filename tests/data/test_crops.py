"""Where crops lie, what their labels are, and what they cost."""

from collections import Counter

import numpy as np
import pytest
import torch

from tests.data.exports import CAR, DOG
from tests.data.rectangles import SHADES, rectangles, scattered
from upsnet.config import DataConfig, ModelConfig
from upsnet.data.dataset import augmentation
from upsnet.data.dataset.decoded import DecodedImages
from upsnet.data.dataset.samples import TrainingSamples
from upsnet.data.split import Split
from upsnet.io.resizing import resize
from upsnet.structures.categories import VOID


def drawn(split, count, model=None, **settings):
    samples = TrainingSamples(split, DataConfig(**{"cache_megabytes": 8} | settings), 0, model)
    return [samples.draw(number)[0] for number in range(count)]


def classes(sample):
    return sample.target.classes[sample.target.ids].numpy()


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    """One image in four has an object."""
    images = [(200, 300, [(CAR, 140, 90, 148, 96)] * (number % 4 == 0)) for number in range(8)]
    return rectangles(tmp_path_factory.mktemp("sparse"), images)


@pytest.fixture
def reads(monkeypatch):
    """The images that are decoded, in order."""
    images, read = [], Split.read
    monkeypatch.setattr(Split, "read", lambda split, i, **options: images.append(i) or read(split, i, **options))
    return images


@pytest.mark.parametrize("fraction", [0, 0.3, 1])
def test_the_fraction_of_crops_on_objects(sparse, fraction):
    samples = drawn(sparse, 200, scale=1, crop=(32, 32), object_crops=fraction)
    assert np.mean([len(sample.target.boxes) for sample in samples]) == pytest.approx(fraction, abs=0.04)


def test_an_object_is_whole_and_may_lie_anywhere_in_its_crop(sparse):
    samples = drawn(sparse, 300, scale=1, crop=(32, 48), object_crops=1, flip=False)
    boxes = torch.cat([sample.target.boxes for sample in samples]).numpy()
    assert (boxes[:, 2:] - boxes[:, :2] == (8, 6)).all()
    for starts, room in zip(boxes[:, :2].T, (40, 26), strict=True):
        assert np.histogram(starts, 3, (0, room))[0] == pytest.approx(100, abs=30)


@pytest.mark.parametrize("rotation", [0, 180])
@pytest.mark.parametrize("box", [(0, 0, 6, 6), (294, 194, 300, 200), (0, 100, 6, 106), (20, 20, 280, 180)])
def test_a_crop_finds_an_object_in_a_corner_and_one_larger_than_itself(tmp_path, box, rotation):
    split = rectangles(tmp_path, [(200, 300, [(CAR, *box)])])
    for sample in drawn(split, 20, scale=2, crop=(40, 56), object_crops=1, rotation=rotation, quarter_turns=True):
        assert sample.image.shape == (40, 56, 3)
        assert (sample.target.ids == 1).sum() >= (0.85 * 144 if box[2] - box[0] == 6 else 40 * 56 / 5)


def test_rare_classes_come_first(tmp_path):
    cars = [(CAR, x, 10, x + 4, 14) for x in range(10, 250, 30)]
    split = rectangles(tmp_path, [(64, 300, cars + [(DOG, 280, 50, 284, 54)] * (n == 0)) for n in range(4)])
    samples = drawn(split, 200, scale=1, crop=(16, 16), object_crops=1)
    # One object in 33 is a dog. Its image gets 2 of 5 visits, and there it has sqrt(32) times the cars' weight.
    dogs = np.mean([sample.target.object_classes.tolist() == [2] for sample in samples])
    assert dogs == pytest.approx(0.4 * 32**0.5 / (1 + 32**0.5), abs=0.06)


def test_crops_on_objects_bear_data_with_none(tmp_path):
    split = rectangles(tmp_path, [(20, 30, []), (1, 40, [])])
    samples = drawn(split, 8, scale=0.3, crop=(32, 32), object_crops=1, rotation=90, min_visible=0.5, blur=1, noise=1)
    assert {tuple(sample.image.shape) for sample in samples} == {(6, 9, 3), (1, 12, 3)}


@pytest.mark.parametrize("scale", [0.3, 1, 3])  # at 2.5, whole pixels could be no closer than half of one
@pytest.mark.parametrize("rotation", [0, 180])
def test_pixels_and_labels_stay_in_register(tmp_path, scale, rotation):
    split = rectangles(tmp_path, [(150, 200, [(CAR, 90, 60, 110, 72)])])
    settings = {"scale": scale, "rotation": rotation, "quarter_turns": True, "vertical_flip": True}
    offsets = []
    for sample in drawn(split, 30, crop=(90, 80), object_crops=1, **settings):
        car = (sample.image[..., 0].numpy() - 80.0) / 80
        mask, grid = sample.target.ids.numpy() == 1, np.indices(car.shape)
        assert mask.sum() == pytest.approx(240 * scale**2, rel=0.25)
        offsets.append((grid * car).sum((1, 2)) / car.sum() - grid[:, mask].mean(1))
    assert np.abs(offsets).max() < 0.6 and np.abs(offsets).mean() < 0.25


def test_corners_are_neither_unlabelled_nor_any_class(tmp_path):
    split = rectangles(tmp_path, [(40, 40, [(CAR, 0, 0, 40, 6)])])
    samples = drawn(split, 20, ModelConfig(learn_unlabelled=True), scale=1, rotation=45)
    beyond = [classes(sample) == VOID for sample in samples]
    assert 5 < sum(mask.any() for mask in beyond) < 15 and max(mask.mean() for mask in beyond) < 0.2
    for sample, mask in zip(samples, beyond, strict=True):
        assert classes(sample).max() < len(split.categories) and not len(sample.target.ignored_boxes)
        assert (sample.image.numpy()[mask] == SHADES[0]).all()  # with no smear or mirror image of the car


def test_slivers_are_ignored(tmp_path):
    split = rectangles(tmp_path, [(32, 32, [(CAR, 4, 12, 12, 20)])])
    model, crop = ModelConfig(learn_unlabelled=True), (32, 32)
    pairs = zip(*(drawn(split, 60, model, crop=crop, min_visible=m, scale=2) for m in (0, 0.5)), strict=True)
    kinds = Counter()
    for plain, sample in pairs:
        car = classes(plain) == 1
        kinds[is_sliver := bool(car.sum() < 128)] += 1
        assert torch.equal(sample.target.ignored_boxes if is_sliver else sample.target.boxes, plain.target.boxes)
        assert np.array_equal(classes(sample), np.where(car & is_sliver, VOID, classes(plain)))
    assert min(kinds[True], kinds[False]) > 10


def test_a_crop_full_of_one_large_object_is_no_sliver(tmp_path):
    split = rectangles(tmp_path, [(200, 200, [(CAR, 0, 0, 200, 200)])])
    assert all(len(sample.target.boxes) for sample in drawn(split, 3, scale=1, crop=(16, 16), min_visible=0.5))


def test_flips_and_turns_give_all_eight_views(tmp_path):
    split = rectangles(tmp_path, [(8, 8, [(CAR, 0, 0, 4, 2)])])

    def views(**settings):
        return len({sample.image.numpy().tobytes() for sample in drawn(split, 60, sizes=8, **settings)})

    assert views(flip=False, vertical_flip=True) == 2
    assert views(vertical_flip=True) == views(flip=False, quarter_turns=True) == 4
    assert views(quarter_turns=True) == 8


def test_only_the_crop_is_resized(sparse, monkeypatch):
    sizes = []
    monkeypatch.setattr(augmentation, "resize", lambda image, *s: sizes.append(image.size) or resize(image, *s))
    drawn(sparse, 20, scale=2, crop=(32, 32), rotation=45)
    assert len(sizes) == 20 and max(sizes) < 28 * 28 * 3


def test_an_image_is_decoded_once_for_its_crops_and_batches_still_mix(tmp_path, reads):
    split = rectangles(tmp_path, [scattered(np.random.default_rng(n), 40, 40, 1, 4) for n in range(16)])
    samples = drawn(split, 80, scale=1, crop=(16, 16), crops_per_image=5, cache_megabytes=0)
    assert sorted(reads) == list(range(16))
    assert set(Counter(sample.name for sample in samples).values()) == {5}
    assert len({sample.name for sample in samples[:8]}) == 8


def test_the_cache_is_bounded_and_holds_no_more_detail_than_is_used(tmp_path, reads):
    split = rectangles(tmp_path, [(320, 320, [])] * 4)
    for scale, expected in ((1, [0, 1, 2, 1, 3]), (0.25, [0, 1, 2, 3])):
        images = DecodedImages(split, DataConfig(scale=scale, cache_megabytes=1), None, at_least=0)
        reads.clear()
        for i in (0, 1, 0, 2, 0, 1, 3):
            assert images[i].labelled.ids.shape == (320 * scale,) * 2 and images.num_bytes <= 2**20
        assert reads == expected


@pytest.mark.parametrize("settings", [{"sizes": 200}, {"scale": 1, "crop": (90, 90), "min_visible": 1, "rotation": 30}])
def test_the_cache_changes_no_sample(sparse, settings):
    samples = TrainingSamples(sparse, DataConfig(cache_megabytes=8, **settings), 0)
    for number, fresh in enumerate(drawn(sparse, 24, cache_megabytes=0, **settings)):
        sample, _ = samples.draw(number)
        assert torch.equal(sample.image, fresh.image) and np.array_equal(classes(sample), classes(fresh))
        sample.image.zero_(), sample.target.ids.zero_()  # a sample shares no memory with the cache
