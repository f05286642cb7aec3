"""No flip or turn that `auto` chooses makes one class look like another."""

import logging

import cv2
import numpy as np
import pytest

from tests.data.exports import open_train, save_image, save_json
from upsnet.config import load_config
from upsnet.data.autoconfig import fitting
from upsnet.data.autoconfig.symmetry import Symmetry

HOOK = np.array([(-6, -9), (7, -9), (7, -5), (-2, -5), (-2, -1), (4, -1), (4, 3), (-2, 3), (-2, 9), (-6, 9)])  # an F
ARROW = np.array([(0, -9), (7, 0), (2, 0), (2, 9), (-2, 9), (-2, 0), (-7, 0)])
SQUARE, DIAMOND = np.array([(-6, -6), (6, -6), (6, 6), (-6, 6)]), np.array([(0, -8.5), (8.5, 0), (0, 8.5), (-8.5, 0)])


def shapes(root, outlines, names=("a", "b"), is_sided=False):
    """Images with one object of each outline, on either side at random unless `is_sided`."""
    rng = np.random.default_rng(0)
    content = {"images": [], "annotations": [], "categories": [{"id": k, "name": n} for k, n in enumerate(names)]}
    for number in range(20):
        image = rng.integers(20, 90, (48, 64), np.uint8)
        for k, x in enumerate((16, 48) if is_sided else rng.permutation([16, 48])):
            points = outlines[k] * rng.uniform(0.9, 1.3, 2) + (x + rng.uniform(-3, 3), rng.uniform(13, 35))
            cv2.fillPoly(image, [points.astype(np.int32)], int(rng.integers(150, 250)))
            outline = {"segmentation": [points.ravel().tolist()]}
            content["annotations"].append({"id": 2 * number + k, "image_id": number, "category_id": k} | outline)
        save_image(root / f"train/{number}.png", image)
        content["images"].append({"id": number, "file_name": f"{number}.png"})
    save_json(root / "annotations/instances_train.json", content)
    return open_train(root)


@pytest.mark.parametrize(
    ("outlines", "options", "flips", "turns"),
    [
        pytest.param((HOOK, ARROW), {}, True, True, id="unlike shapes"),
        pytest.param((HOOK, HOOK), {}, True, True, id="one shape"),
        pytest.param((HOOK, HOOK * (-1, 1)), {}, False, True, id="b and d"),
        pytest.param((HOOK, -HOOK), {}, True, False, id="6 and 9"),
        pytest.param((HOOK, HOOK * (1, -1)), {}, True, False, id="b and p"),
        pytest.param((ARROW[:, ::-1], -ARROW[:, ::-1]), {}, False, False, id="left and right arrows"),
        pytest.param((ARROW, ARROW[:, ::-1]), {}, True, False, id="up and left arrows"),
        pytest.param((SQUARE, DIAMOND), {}, True, False, id="square and diamond"),
        pytest.param((SQUARE, SQUARE), {"is_sided": True}, False, False, id="twins that keep their sides"),
        pytest.param((SQUARE, SQUARE), {"names": ("Left_door", "right door")}, False, True, id="by name"),
    ],
)
def test_changes_that_exchange_classes_are_off(tmp_path, monkeypatch, caplog, outlines, options, flips, turns):
    caplog.set_level(logging.INFO, "upsnet")
    monkeypatch.setattr(fitting, "has_no_up", lambda *_: True)
    data = fitting.fit_to_data(load_config("small"), shapes(tmp_path, outlines, **options)).data
    assert (data.flip, data.quarter_turns, data.rotation > 0) == (flips, turns, turns)
    assert data.vertical_flip == (flips and turns)
    assert ("are not mirrored" in caplog.text, "are not turned" in caplog.text) == (not flips, not turns)


def test_the_paper_s_flip_and_the_user_s_are_kept(tmp_path):
    split = shapes(tmp_path, (HOOK, HOOK * (-1, 1)))
    for config in (load_config("r50_coco"), load_config("small", ["data.flip=true"])):
        assert fitting.fit_to_data(config, split).data.flip


@pytest.mark.parametrize("name", ["facade", "coco"])
def test_real_photos_may_be_mirrored(assets, name):
    assert Symmetry(open_train(assets / "data" / name)).mirrored_pair() is None
