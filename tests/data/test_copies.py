"""Copies and neighbouring frames never lie on both sides of a validation, and look-alikes are left alone."""

import json
import shutil

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.data.exports import annotation, open_train, save_image, save_json
from upsnet.commands.check_data import check_data
from upsnet.config import DataConfig
from upsnet.data import copies
from upsnet.data.copies import Copies, find_copies
from upsnet.data.opening import open_training, open_validation
from upsnet.data.scenes import write_scenes
from upsnet.data.scenes.aerial import write_aerial_scenes
from upsnet.data.selection import hold_out
from upsnet.errors import InputError


def photo(seed, height=96, width=128):
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 8, width // 8, 3), np.uint8)
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)


def with_discs(ground, centres, radius=6):
    image = ground.copy()
    for centre in np.round(centres).astype(int).tolist():
        cv2.circle(image, centre, radius, (250, 250, 250), -1)
    return image


def dark(seed):
    return np.random.default_rng(seed).integers(20, 40, (96, 128, 3), np.uint8)


def panning(seed, count):
    scene = photo(seed, width=128 + 8 * count)
    return [scene[:, 5 * n : 5 * n + 128] for n in range(count)]


def fixed_camera(seed, count):
    rng = np.random.default_rng(seed)
    return [with_discs(photo(seed), rng.uniform(10, 90, (2, 2))) for _ in range(count)]


def drifting(seed, count):
    start, speed = np.random.default_rng(seed).uniform((15, -2), (80, 2), (4, 2, 2)).transpose(2, 0, 1)
    return [with_discs(dark(100 * seed + n), start + n * speed) for n in range(count)]


def export(root, images, split="train"):
    """Write images, given by name, with a COCO file. Return their paths."""
    content = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "spot"}]}
    for number, (name, pixels) in enumerate(images.items()):
        save_image(root / split / name, pixels)
        content["images"].append({"id": number, "file_name": name})
        content["annotations"].append(annotation(number, number, 1, 2, 2, 12, 12))
    save_json(root / f"annotations/instances_{split}.json", content)
    return [str(root / split / name) for name in images]


def names(split):
    return {split.info(i).file_name for i in range(len(split))}


def is_unrelated(found):
    return np.array_equal(found.original, np.arange(len(found.original))) and not len(found.frames)


def test_every_kind_of_copy_is_found_among_other_images(tmp_path):
    paths = export(tmp_path, {f"{n}.png": photo(n) for n in range(60)})
    writers = {
        "bytes.png": lambda image, path: shutil.copy(image.filename, path),
        "poor.jpg": lambda image, path: image.save(path, quality=40),
        "half.jpg": lambda image, path: image.resize((64, 48)).save(path),
        "stretched.webp": lambda image, path: image.resize((200, 200)).save(path),
        "grey.png": lambda image, path: image.convert("L").save(path),
        "darker.png": lambda image, path: image.point(lambda value: value // 2).save(path),
        "deep.tif": lambda image, path: tifffile.imwrite(path, np.array(image, np.uint16) * 16),
    } | {f"{way.name}.jpg": lambda image, path, way=way: image.transpose(way).save(path) for way in Image.Transpose}
    for path, (name, write) in zip(paths, writers.items(), strict=False):
        with Image.open(path) as image:
            write(image, tmp_path / name)
    found = find_copies(paths + [str(tmp_path / name) for name in writers], tmp_path)
    assert found.original.tolist() == [*range(60), *range(len(writers))] and not len(found.frames)


LOOK_ALIKES = {
    "one disc on a dark ground": lambda n, rng: with_discs(dark(n), [(12 + 20 * (n * 7 % 6), 12 + 14 * (n * 3 % 5))]),
    "small objects in one apparatus": lambda n, rng: with_discs(photo(0), rng.uniform(5, 90, (2, 2)), radius=3),
    "tiles of one survey": lambda n, rng: photo(0, width=128 * 30)[:, 100 * n : 100 * n + 128],
    "blank images": lambda n, rng: np.zeros((96, 128, 3), np.uint8),
}


@pytest.mark.parametrize("kind", LOOK_ALIKES)
def test_numbered_look_alikes_are_unrelated(tmp_path, kind):
    rng = np.random.default_rng(0)
    paths = export(tmp_path, {f"img_{n:03}.jpg": LOOK_ALIKES[kind](n, rng) for n in range(30)})
    assert is_unrelated(find_copies(paths, tmp_path))


def test_generated_scenes_are_unrelated(tmp_path):
    write_scenes(tmp_path / "a", 120, 0, 48, objects=(0, 3))
    write_aerial_scenes(tmp_path / "b", 20, 0, 64)
    assert is_unrelated(find_copies(sorted(map(str, tmp_path.glob("*/train/*.jpg"))), tmp_path))


@pytest.mark.parametrize(("name", "pattern"), [("nuclei", "*/images/*.png"), ("worms", "*/*.jpg")])
def test_real_micrographs_are_unrelated(assets, tmp_path, name, pattern):
    paths = sorted(map(str, (assets / "data" / name).glob(pattern)))
    assert len(paths) > 90 and is_unrelated(find_copies(paths, tmp_path))


@pytest.mark.parametrize("film", [panning, fixed_camera, drifting])
@pytest.mark.parametrize("name", ["c{0}_{1}.jpg", "take{0}/{1:04}.png", "{2:08x}-IMG_{0}{1:02}.jpg"])
def test_a_holdout_keeps_each_clip_on_one_side(tmp_path, film, name):
    clips = [
        {name.format(c, n, 7919**3 * (12 * c + n) % 2**32): f for n, f in enumerate(film(c, 12))} for c in range(4)
    ]
    export(tmp_path, {name: frame for clip in clips for name, frame in clip.items()})
    train, val = map(names, open_training(DataConfig(root=tmp_path, holdout=0.3)))
    assert val and len(train) + len(val) == 48 and all(clip.keys() <= train or clip.keys() <= val for clip in clips)


def test_a_short_clip_is_found_among_numbered_photos(tmp_path):
    images = [*map(photo, range(10)), *panning(50, 3), *map(photo, range(10, 20))]
    found = find_copies(export(tmp_path, {f"{n}.jpg": image for n, image in enumerate(images)}), tmp_path)
    assert found.frames.tolist() == [[10, 11], [10, 12], [11, 12]]


@pytest.mark.parametrize("name", ["{split}/take{clip}/{n}.jpg", "{split}/images/v{clip}_mp4-{n}_jpg.rf.{n}f{clip}.jpg"])
def test_frames_are_followed_across_the_folders_of_splits(tmp_path, name):
    paths = []
    for clip in range(3):
        for n, frame in enumerate(panning(clip, 4)):
            save_image(path := tmp_path / name.format(split=("train", "val")[n % 2], clip=clip, n=n), frame)
            paths.append(str(path))
    assert find_copies(paths, tmp_path).frames.tolist() == [[i, j] for j in range(12) for i in range(j // 4 * 4, j)]


def test_a_long_clip_is_trained_on_and_a_lone_one_is_not_divided(tmp_path):
    long = {f"a_{n}.jpg": frame for n, frame in enumerate(panning(0, 20))}
    export(tmp_path / "one", long)
    train, val = open_training(DataConfig(root=tmp_path / "one"))
    assert (len(train), val) == (20, None) and "frames of one clip" in train.notes[-1]
    short = {f"b_{n}.jpg": frame for n, frame in enumerate(panning(1, 12))}
    export(tmp_path / "two", long | short)
    for fraction in (0.01, 0.1, 0.3):
        assert names(open_training(DataConfig(root=tmp_path / "two", holdout=fraction))[1]) == short.keys()


def test_groups_are_held_out_as_often_as_single_images_and_move_no_other(tmp_path):
    export(tmp_path, {f"{n}.png": np.zeros((16, 16), np.uint8) for n in range(500)})
    whole, original = open_train(tmp_path), np.r_[np.arange(400) // 4 * 4, 400:500]
    by_name, grouped = (
        hold_out(whole, 0.2, each)[1].parts[0].rows for each in (None, Copies(original, np.zeros((0, 2), int)))
    )
    assert np.array_equal(by_name[by_name >= 400], grouped[grouped >= 400])
    assert set(np.bincount(grouped[grouped < 400] // 4)) == {0, 4} and 40 <= np.sum(grouped < 400) <= 120


def test_a_model_is_scored_by_the_holdout_that_it_was_trained_with(tmp_path):
    export(tmp_path, {f"{n}.png": photo(n % 30) for n in range(45)})
    for rule in ("together", "unscored", "scored"):
        trained = DataConfig(root=tmp_path, holdout=0.3, copies=rule)
        train, val = open_training(trained)
        assert open_validation(trained, train.categories, trained).identity == val.identity
        scored = open_validation(DataConfig(root=tmp_path, holdout=0.3), train.categories, trained)
        learnt, new = ({int(name[:-4]) % 30 for name in names(split)} for split in (train, scored))
        assert new and not learnt & new
        assert (len(train) + len(val) == 45) == (rule != "unscored") and (len(scored) < len(val)) == (rule == "scored")


def test_copies_across_the_user_s_splits_are_named_and_not_scored(tmp_path, capsys):
    frames = {f"v_{n}.jpg": frame for n, frame in enumerate(panning(9, 20))}
    early, late = dict([*frames.items()][:12]), dict([*frames.items()][12:])
    export(root := tmp_path / "data", {"a.png": photo(0), "b.png": photo(1)} | early)
    export(root, {"mirrored.jpg": photo(1)[:, ::-1], "a.png": photo(2)} | late, "val")
    train, val = open_training(config := DataConfig(root=root))
    assert len(train) == 14 and names(val) == {"a.png", "v_17.jpg", "v_18.jpg", "v_19.jpg"}
    assert f"{root}/val/mirrored.jpg is like {root}/train/b.png" in val.notes[-1]
    assert open_validation(config, train.categories, config).identity == val.identity
    assert len(open_training(DataConfig(root=root, copies="scored"))[1]) == 10
    assert len(open_validation(DataConfig(root=root, val_split="train"), train.categories)) == 14
    assert check_data([root], [], True, tmp_path / "sheet.png") == 0
    findings = json.loads(capsys.readouterr().out)
    assert findings["problem_counts"] == {"copy_of_training_image": 6} and len(findings["seen"]["val"]["files"]) == 4


def test_a_validation_split_of_nothing_but_copies_gives_way_to_a_holdout(tmp_path):
    for split in ("train", "val"):
        export(tmp_path, {f"{n}.png": photo(n) for n in range(6)}, split)
    train, val = open_training(config := DataConfig(root=tmp_path))
    assert val.name == "holdout" and len(train) + len(val) == 6
    assert open_validation(config, train.categories, config).identity == val.identity
    train, val = open_training(by_name := DataConfig(root=tmp_path, copies="unscored"))
    assert (len(train), val) == (6, None)
    with pytest.raises(InputError, match="but for copies of training images"):
        open_validation(config, train.categories, by_name)


def test_the_outcome_is_cached_until_an_image_or_the_cache_changes(tmp_path, monkeypatch):
    reads, read = [], copies.read_preview
    monkeypatch.setattr(copies, "read_preview", lambda *args: reads.append(args) or read(*args))
    paths = export(tmp_path, {"a.png": photo(0), "b.png": photo(1)})
    assert [find_copies(paths, tmp_path).original.tolist() for _ in range(2)] == [[0, 1]] * 2 and len(reads) == 2
    shutil.copy(*paths)
    assert find_copies(paths, tmp_path).original.tolist() == [0, 0]
    (file,) = [path for path in tmp_path.glob("copies/*") if not path.suffix]
    file.write_bytes(file.read_bytes()[:-8] + (1).to_bytes(8, "little"))
    assert find_copies(paths, tmp_path).original.tolist() == [0, 0]
