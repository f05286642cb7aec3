"""Mapillary Vistas."""

import pytest

from tests.data.exports import open_train, picture, save_image
from tests.data.formats.samples import VISTAS_PICTURE, notes, write_mapillary
from upsnet.config import DataConfig
from upsnet.data.opening import open_training


@pytest.mark.parametrize("panoptic", [True, False])
@pytest.mark.parametrize("version", ["v2.0", ""])
def test_layouts(tmp_path, version, panoptic):
    write_mapillary(tmp_path, "ab", "training", version, panoptic)
    write_mapillary(tmp_path, "c", "validation", version, panoptic)
    save_image(tmp_path / "testing/images/d.jpg")
    train, val = open_training(DataConfig(root=tmp_path))
    assert (train.layout, len(train), len(val), train.repairs) == ("mapillary", 2, 1, {})
    assert [(c.id, c.name) for c in train.categories] == [(3, "road"), (1, "car"), (2, "dog")]
    assert picture(val) == VISTAS_PICTURE


def test_the_newest_version_is_read_unless_another_is_named(tmp_path):
    write_mapillary(tmp_path, "a", version="v1.2")
    write_mapillary(tmp_path, "ab", version="v2.0")
    assert len(train := open_train(tmp_path)) == 2 and "training-v1.2" in notes(train)
    assert len(open_train(tmp_path, train_split="training-v1.2")) == 1
