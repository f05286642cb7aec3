"""The cheaper labels that tools/bench_labels.py makes from full ones."""

import numpy as np
import pytest

from tools.bench_labels import write_split
from upsnet.config import DataConfig
from upsnet.data.opening import open_training
from upsnet.data.scenes import write_scenes


@pytest.mark.parametrize(("kind", "masks", "boxes"), [("all", 1, 0), ("boxes", 0, 1), ("third", 1 / 3, 0)])
def test_only_the_things_lose_labels(tmp_path, kind, masks, boxes):
    write_scenes(tmp_path / "full", train=30, val=1, size=64)
    full, _ = open_training(DataConfig(root=tmp_path / "full"))
    write_split(tmp_path / "cheap", "train", [(full, i) for i in range(len(full))], kind)
    cheap, _ = open_training(DataConfig(root=tmp_path / "cheap", holdout=0, ask=False))
    things = np.zeros(2)
    for i in range(len(full)):
        before, after = full.read(i), cheap.read(i)
        things += [(each.classes >= full.categories.num_stuff).sum() for each in (before, after)]
        old, new = (np.append(-1, each.classes)[each.ids] for each in (before, after))
        assert (old == new)[(new >= 0) | (old < full.categories.num_stuff) & (kind != "boxes")].all()
    assert things[1] / things[0] == pytest.approx(masks, abs=0.15 * (kind == "third"))
    assert cheap.num_boxes() == boxes * things[0]
