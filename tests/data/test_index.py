"""The cached index."""

import os
import pickle
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.data.exports import PICTURE, id_map, instances, names, open_train, panoptic, picture, save_image, write
from tests.storage.full_disk import size_limit
from upsnet.data import cache, index
from upsnet.data.formats import coco
from upsnet.errors import InputError


@pytest.fixture
def builds(monkeypatch):
    """The label files that get parsed."""
    parsed, read = [], coco.read_json

    def slow_read(path, encoding):
        parsed.append(path)
        time.sleep(0.05)
        return read(path)

    monkeypatch.setattr(coco, "read_json", slow_read)
    return parsed


def test_ranks_that_start_together_parse_once(tmp_path, builds):
    file = write(tmp_path, panoptic(names(3)))
    with ThreadPoolExecutor(8) as pool:  # each takes the file lock through a descriptor of its own
        splits = list(pool.map(open_train, [tmp_path] * 8))
    assert builds == [file]
    assert len({split.identity for split in splits}) == 1


def test_settings_need_no_new_index(tmp_path, builds):
    write(tmp_path, instances())
    assert open_train(tmp_path).identity != open_train(tmp_path, stuff=["dog"]).identity
    assert len(builds) == 1


def test_an_edit_that_keeps_size_and_date_is_noticed(tmp_path):
    file = write(tmp_path, instances())
    first, status = open_train(tmp_path), file.stat()
    time.sleep(0.02)
    file.write_text(file.read_text().replace("dog", "cat"))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    second = open_train(tmp_path)
    assert ("cat", 24) in picture(second) and second.identity != first.identity
    assert picture(first) == PICTURE  # a run that is under way keeps its map
    with pytest.raises(InputError, match="changed while in use"):
        pickle.loads(pickle.dumps(first))


@pytest.mark.parametrize("broken", ["missing", "empty"])
def test_a_mended_image_is_noticed_even_in_a_large_set(tmp_path, monkeypatch, broken):
    monkeypatch.setattr(cache, "MAX_WATCHED_IMAGES", 0)
    write(tmp_path, instances(names(2)), files=names(1))
    if broken == "empty":
        (tmp_path / "train/1.jpg").touch()
    assert len(open_train(tmp_path)) == 1
    time.sleep(0.02)
    save_image(tmp_path / "train/1.jpg")
    assert len(open_train(tmp_path)) == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-1],
        lambda content: bytes(len(content)),
        lambda content: content.replace(b'"format_version": %d' % index.FORMAT_VERSION, b'"format_version": 0'),
    ],
)
def test_a_damaged_or_older_index_is_rebuilt(tmp_path, builds, damage):
    write(tmp_path, instances())
    path = open_train(tmp_path).parts[0].index.path
    content = damage(path.read_bytes())
    path.unlink()
    path.write_bytes(content)
    assert (picture(open_train(tmp_path)), len(builds)) == (PICTURE, 2)


def test_the_identity_is_of_content_and_not_of_place(tmp_path):
    write(tmp_path / "here", panoptic(names(2)))
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    assert open_train(tmp_path / "here").identity == open_train(tmp_path / "there").identity
    save_image(tmp_path / "there/train/1.jpg", quality=20)
    assert open_train(tmp_path / "here").identity != open_train(tmp_path / "there").identity


def test_workers_get_a_path_and_not_the_labels(tmp_path):
    content = instances()
    write(tmp_path, content | {"annotations": content["annotations"] * 500})
    split = open_train(tmp_path)
    pickled = pickle.dumps(split)
    assert len(pickled) < 3000 < split.parts[0].index.path.stat().st_size / 50
    assert not pickle.loads(pickled).parts[0].index.segments.flags.owndata


def test_the_cache_folder(tmp_path, monkeypatch):
    write(tmp_path / "data", instances())
    monkeypatch.delenv("UPSNET_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert open_train(tmp_path / "data").parts[0].index.path.is_relative_to(tmp_path / "xdg/upsnet")
    (tmp_path / "file").touch()
    monkeypatch.setenv("UPSNET_CACHE", str(tmp_path / "file"))
    with pytest.raises(InputError, match="set UPSNET_CACHE"):
        open_train(tmp_path / "data")


def test_a_zeroed_stretch_anywhere_gives_a_rebuild(tmp_path):
    write(tmp_path, instances(names(2)))
    first = open_train(tmp_path)
    path = first.parts[0].index.path
    whole = path.read_bytes()
    for start in range(0, len(whole), 97):
        path.unlink()
        path.write_bytes((whole[:start] + bytes(16) + whole[start + 16 :])[: len(whole)])
        assert open_train(tmp_path).identity == first.identity and path.read_bytes() == whole, start


def test_a_label_image_mended_in_place_is_noticed_even_in_a_large_set(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_WATCHED_IMAGES", 0)
    monkeypatch.setattr(coco, "COMPARED_IMAGES", 1)
    png = write(tmp_path, panoptic(names(2))).with_suffix("") / "1.png"
    ids, identities = id_map(), set()
    for column in (0, 1):  # with no compression, the file keeps its size
        ids[0] = np.where(np.arange(32) == column, 70_000, 0)
        time.sleep(0.02)
        save_image(png, ids.astype("<u4").view(np.uint8).reshape(24, 32, 4)[..., :3], compress_level=0)
        identities.add(open_train(tmp_path).identity)
    assert len(identities) == 2


def test_a_full_cache_disk_gives_one_message_and_leaves_nothing(tmp_path, monkeypatch):
    write(tmp_path / "data", instances(names(3)))
    monkeypatch.setenv("UPSNET_CACHE", str(tmp_path / "cache"))
    with size_limit(500), pytest.raises(InputError, match=r"cache: cannot store the index.*Free some space"):
        open_train(tmp_path / "data")
    assert not any(path.stat().st_size for path in tmp_path.glob("cache/indexes/*"))
    assert len(open_train(tmp_path / "data")) == 3


def test_a_worker_whose_index_was_deleted_says_so(tmp_path):
    write(tmp_path, instances())
    split = open_train(tmp_path)
    split.parts[0].index.path.unlink()
    with pytest.raises(InputError, match="lost while in use"):
        pickle.loads(pickle.dumps(split))
