"""The whole of training, from random weights, can learn four real images by heart."""

import json

import pytest

import upsnet
from tests.model.examples import TINY

EXPERIMENT = f"""
base: {json.dumps(str(TINY))}
data: {{sizes: [160], max_size: 256, flip: false}}
model:
  backbone: {{width: 16}}
  head_norm: group
  fpn: {{channels: 32}}
  rpn: {{anchor_sizes: [16, 32, 64, 110, 180], sampled_anchors: 128, train_proposals: 100, test_proposals: 100,
    ignore_border_anchors: false}}
  box_head: {{width: 128, sampled_rois: 48}}
  mask_head: {{channels: 24, layers: 2}}
  semantic_head: {{channels: [32, 32]}}
  panoptic_head: {{loss_weight: 0.5}}
train: {{steps: 300, batch_size: 2, images_per_pass: 2, lr: 3e-3, warmup_steps: 20, clip_norm: 10, log_every: 50,
  validate_every: null}}
test: {{size: 160, max_size: 256, max_instances: 20, stuff_area_limit: 256}}
"""


def four_images(labels):
    """The first four by id that show both things and stuff, in under ten segments."""
    is_thing = {category["id"]: category["isthing"] for category in labels["categories"]}
    annotations = [
        annotation
        for annotation in sorted(labels["annotations"], key=lambda annotation: annotation["image_id"])
        if len(segments := annotation["segments_info"]) < 10
        and {is_thing[segment["category_id"]] for segment in segments} == {0, 1}
    ][:4]
    ids = {annotation["image_id"] for annotation in annotations}
    return labels | {"annotations": annotations, "images": [image for image in labels["images"] if image["id"] in ids]}


@pytest.mark.slow
def test_four_coco_images_are_learnt_to_pq_70(assets, tmp_path):
    coco, root = assets / "data/coco", tmp_path / "data"
    labels = four_images(json.loads((coco / "annotations/panoptic_train2017.json").read_text()))
    (root / "annotations").mkdir(parents=True)
    for split in ("train", "val"):
        (root / split).symlink_to(coco / "train2017")
        (root / f"annotations/panoptic_{split}").symlink_to(coco / "annotations/panoptic_train2017")
        (root / f"annotations/panoptic_{split}.json").write_text(json.dumps(labels))
    (tmp_path / "overfit.yaml").write_text(EXPERIMENT)

    upsnet.train(tmp_path / "overfit.yaml", [f"data.root={root}", f"output={tmp_path / 'run'}"])

    metrics = json.loads((tmp_path / "run/eval/metrics.json").read_text())
    assert metrics["images"] == 4
    assert metrics["pq"] >= 70
