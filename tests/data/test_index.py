"""The cached index."""

import os
import pickle
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.data.exports import PICTURE, instances, names, open_train, panoptic, picture, save_image, write
from upsnet.data import cache, index
from upsnet.data.formats import coco
from upsnet.errors import InputError


@pytest.fixture
def builds(monkeypatch):
    """The label files that get parsed."""
    parsed, read = [], coco.read_json

    def slow_read(path):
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
    assert len({split.fingerprint for split in splits}) == 1


def test_settings_need_no_new_index(tmp_path, builds):
    write(tmp_path, instances())
    assert open_train(tmp_path).fingerprint != open_train(tmp_path, stuff=["dog"]).fingerprint
    assert len(builds) == 1


def test_an_edit_that_keeps_size_and_date_is_noticed(tmp_path):
    file = write(tmp_path, instances())
    first, status = open_train(tmp_path), file.stat()
    time.sleep(0.02)
    file.write_text(file.read_text().replace("dog", "cat"))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    second = open_train(tmp_path)
    assert ("cat", 24) in picture(second) and second.fingerprint != first.fingerprint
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


def test_the_fingerprint_is_of_content_and_not_of_place(tmp_path):
    write(tmp_path / "here", panoptic(names(2)))
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    assert open_train(tmp_path / "here").fingerprint == open_train(tmp_path / "there").fingerprint
    save_image(tmp_path / "there/train/1.jpg", quality=20)
    assert open_train(tmp_path / "here").fingerprint != open_train(tmp_path / "there").fingerprint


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
