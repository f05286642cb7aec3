"""Whatever a file holds, the readers give a sound result or an `InputError`."""

import random

import pytest

from tests.data.exports import HEIGHT, instances, names, panoptic, rle, save_image, save_json, write
from upsnet.config import Config, DataConfig
from upsnet.config.root import FITTED_KEYS
from upsnet.data.autoconfig.fitting import fit_to_data
from upsnet.data.dataset.samples import TrainingSamples
from upsnet.data.opening import open_training
from upsnet.errors import InputError
from upsnet.io.channels import UnreadableImage
from upsnet.io.images import read_header, read_ids, read_image

ODD_VALUES = [
    *(None, True, 0, 1, 2, -1, 0.5, 31.7, 70_001, 2**31, -(2**63), 10**30, 10**400, 1e308, float("nan"), float("inf")),
    *("", " ", "0", "1e3", "x", "../..", "a\0b", "\ud800", "é" * 300, "0.jpg", "background", "0o0", "#12345g"),
    *([], {}, [[]], [None], [{}], [0, 0, 0, 0], [[1, 2], [3]], [1e308, 1e308], ["a", "b", "c"], {"counts": []}),
]
ROUNDS = [100, pytest.param(3000, marks=pytest.mark.slow)]


def places(value):
    """Every (container, key) within a JSON value."""
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def mutate(content, rng, most=4):
    for container, key in rng.sample(list(places(content)), rng.randint(1, most)):
        if isinstance(container, dict) and rng.random() < 0.2:
            del container[key]
        elif isinstance(container[key], str) and container[key] and rng.random() < 0.5:
            at = rng.randrange(len(container[key]))
            container[key] = container[key][:at] + chr(rng.randrange(32, 127)) + container[key][at + 1 :]
        else:
            container[key] = rng.choice(ODD_VALUES)


def with_masks(files):
    content = instances(files)
    content["annotations"][1]["segmentation"] = rle(2, 6, 12, 14)
    content["annotations"][3]["segmentation"] = {"size": [24, 32], "counts": [112, 6, 18, 6, 626]}
    content["annotations"][5]["segmentation"] = []
    content["annotations"][6]["ignore"] = 1
    content["annotations"][7]["segmentation"] = [rle(4, 16, 8, 19), rle(4, 18, 8, 22)]
    content["categories"][1] |= {"color": [1, 2, 3], "supercategory": "road"}
    return content


def use(root):
    config = Config(auto=FITTED_KEYS, data=DataConfig(root=root, sizes=HEIGHT, max_unreadable=1))
    train, val = open_training(config.data)
    fit_to_data(config, train)
    for split in filter(None, (train, val)):
        target = TrainingSamples(split, config.data, 0).draw(0)[0].target
        assert (target.boxes[:, 2:] > target.boxes[:, :2]).all() and target.ids.max() == len(target.classes) - 1
        assert target.classes.max() < len(split.categories) and split.identity
        assert all(item["bbox"][2] >= 0 for item in split.instances(0) or [])


@pytest.mark.parametrize("rounds", ROUNDS)
@pytest.mark.parametrize("make", [with_masks, panoptic])
def test_mutated_annotations(tmp_path, make, rounds):
    file, refused = write(tmp_path, make(names(2))), 0
    cases = [(seed, most) for seed in range(rounds) for most in (1, 4)]  # four changes often wreck the structure
    for seed, most in cases:
        content = make(names(2))
        mutate(content, random.Random(seed), most)
        save_json(file, content)
        try:
            use(tmp_path)
        except InputError as error:
            assert str(tmp_path) in str(error), f"seed {seed}, up to {most} changes"
            refused += 1
    assert 0 < refused < len(cases) / 2, "most files must get as far as the checks in `use`"


@pytest.mark.filterwarnings("ignore")  # Pillow's, about what it tolerates
@pytest.mark.parametrize("rounds", ROUNDS)
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".bmp", ".webp"])
def test_mutated_images(tmp_path, suffix, rounds):
    path, refused = tmp_path / f"a{suffix}", 0
    save_image(path, exif=b"Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0")
    whole = path.read_bytes()
    for seed in range(rounds):
        rng, content = random.Random(seed), bytearray(whole)
        for _ in range(rng.randint(1, 3)):
            content[rng.randrange(min(len(content), 220))] = rng.randrange(256)
        path.write_bytes(content[: rng.choice([None, None, rng.randrange(len(content))])])
        try:
            header = read_header(path)
            if header.height * header.width < 10**6:
                assert read_image(path).shape == (header.height, header.width, 3), f"seed {seed}"
                assert read_ids(path).ndim == 2
        except UnreadableImage as error:
            assert str(path) in str(error)
            refused += 1
    assert refused
