"""The harness of the peers' training scripts, which must not cost them any score."""

import argparse
import copy
import importlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_mask
from torchvision.transforms.functional import pil_to_tensor

from tests.data.exports import CAR, instances, open_train, write
from tools import peer_harness as harness
from upsnet.config import TrainConfig
from upsnet.model import ParameterGroup
from upsnet.training.optimizer import Optimizer

COLOURS = {7: (200, 0, 0), 70_000: (0, 200, 0)}  # of the image, by segment id


@pytest.fixture
def options(tmp_path):
    """A data set of one image, whose left and right halves are two segments."""
    segments = [{"id": 7, "category_id": 3}, {"id": 70_000, "category_id": 5}]
    content = {
        "images": [{"id": 1, "file_name": "a.png"}],
        "annotations": [{"image_id": 1, "file_name": "a.png", "segments_info": segments}],
        "categories": [{"id": 3, "isthing": 1}, {"id": 5, "isthing": 0}],
    }
    for split in ("train", "val"):
        image, labels = Image.new("RGB", (60, 40)), Image.new("RGB", (60, 40))
        for left, (segment, colour) in zip((0, 30), COLOURS.items(), strict=True):
            image.paste(colour, (left, 0, left + 30, 40))
            labels.paste(tuple(segment.to_bytes(3, "little")), (left, 0, left + 30, 40))
        for folder, picture in [(split, image), (f"annotations/panoptic_{split}", labels)]:
            (tmp_path / folder).mkdir(parents=True)
            picture.save(tmp_path / folder / "a.png")
        (tmp_path / f"annotations/panoptic_{split}.json").write_text(json.dumps(content))
    arguments = f"--size 80 --crop 48 --thresholds 0.5 --data {tmp_path} --output {tmp_path / 'out'}"
    return harness.parser(None).parse_args(arguments.split())


def test_masks_follow_the_pixels(options):
    samples = harness.Split(options.data, "train").samples(options)
    for sample in (next(samples) for _ in range(20)):
        assert sample.pixels.shape == (3, 48, 48) and sample.masks.sum(0).eq(1).all()
        for mask, category in zip(sample.masks, sample.categories, strict=True):
            assert sample.pixels[:, mask].float().mean(1).argmax() == {3: 0, 5: 1}[category]


def test_a_perfect_prediction_is_written_as_the_labels_are(options):
    def predict(pixels, size):
        assert (pixels.shape, size) == ((3, 80, 120), (40, 60))
        return [harness.Prediction(torch.where(pixels[0, ::2, ::2] > 100, 7, 70_000), {7: 3, 70_000: 5, 9: 3})]

    harness.write_predictions(options, predict)
    both = options.output / "val-0.5", options.data / "annotations/panoptic_val"
    assert torch.equal(*(pil_to_tensor(Image.open(folder / "a.png")) for folder in both))
    ours, theirs = (json.loads(folder.with_name(f"{folder.name}.json").read_text())["annotations"] for folder in both)
    assert ours == theirs


@pytest.mark.parametrize("shape", [(8, 6, 3, 3), (20, 5)])
def test_the_peers_get_our_muon(shape):
    torch.manual_seed(0)
    theirs = copy.deepcopy(ours := torch.nn.Parameter(torch.randn(shape)))
    config = TrainConfig(optimizer="muon", weight_decay=0.05)
    optimizer, muon = Optimizer({"w": ours}, {"w": ParameterGroup(hidden_matrix=True)}, config), harness.Muon([theirs])
    for _ in range(3):
        theirs.grad = torch.randn(shape)
        optimizer.update({"w": theirs.grad}, 0.1)
        muon.step(0.1, 0.05)
    torch.testing.assert_close(theirs, ours, atol=1e-4, rtol=0)


def test_ultralytics_learns_and_is_scored_on_whole_overlapping_masks(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(harness.__file__).parent)
    peer = importlib.import_module("peer_ultralytics")
    bars = np.zeros((2, 24, 32), bool)
    bars[0, 10:14, 2:30] = bars[1, 2:22, 14:18] = True
    content = instances(["a.png"])
    content["annotations"] = [
        {"id": n, "image_id": content["images"][0]["id"], "category_id": CAR, "segmentation": [ring]}
        for n, ring in enumerate([[2, 10, 30, 10, 30, 14, 2, 14], [14, 2, 18, 2, 18, 22, 14, 22]])
    ]
    write(tmp_path / "set", content)
    split = open_train(tmp_path / "set")
    written = open_train(peer.write_data(split, tmp_path / "yolo").parent, train_split="val")
    assert np.array_equal([coco_mask.decode(thing["segmentation"]) for thing in written.instances(0)], bars)

    options, scores = argparse.Namespace(thresholds=[0.5, 0.85], limit=None), np.array([0.9, 0.8])
    things = split.read(0).classes[:2] - split.categories.num_stuff
    found = peer.score(split, lambda _: (bars[::-1], things, scores), options)
    assert found == {"mask_ap": 100, "mask_ap50": 100, "pq_things": {0.5: 100, 0.85: pytest.approx(66.67, abs=0.01)}}
