"""Inference, from proposals to the id map, against the slow reference."""

import pytest
import torch

from tests.model import reference
from tests.model.examples import PUBLISHED, lively_model, noise
from tests.operators.test_fusion import assert_same, conventions, no_gradients  # noqa: F401
from upsnet.config import TestConfig
from upsnet.structures.batch import Images


def predict(model, image, original, test):
    return model.fuse(model(*Images.stack([image]), test, for_ap=True), test, [original])[0]


@conventions
@pytest.mark.parametrize(("size", "original"), [((50, 75), (121, 180)), ((96, 64), (45, 30)), ((470, 490), (47, 49))])
def test_prediction(size, original, inclusive):
    anchors = ["model.rpn.anchor_sizes=[500,250,130,60,30]"] if size[0] > 400 else []  # RoIs on every level
    model = lively_model(*anchors, *(PUBLISHED[:2] if inclusive else []))
    model.box_head.scores.weight *= 8
    model.box_head.scores.weight[0], model.box_head.scores.bias[0] = 0, -3
    model.mask_head.logits.bias += 0.2
    model.semantic_head.logits.bias[2:] += 2
    image, test = noise(*size), TestConfig(stuff_area_limit=20, max_instances=12)
    result, pyramid = predict(model, image, original, test), model.features(*Images.stack([image])).levels

    boxes, scores, classes = reference.detections(model, pyramid, size, 0.6, 12, per_class=False)
    masks = [reference.mask_head(model, pyramid, *pair) for pair in zip(boxes, classes, strict=True)]
    semantic = reference.semantic_head(model, pyramid)
    wanted = reference.fuse(semantic, boxes, classes, masks, size, original, 2, test, inclusive)
    assert wanted[1].max() > 0
    assert_same(result, wanted, scores, 2)

    boxes, scores, classes = reference.detections(model, pyramid, size, 0.05, 12, per_class=True)
    masks = [reference.mask_head(model, pyramid, *pair) for pair in zip(boxes, classes, strict=True)]
    scale = torch.tensor([original[1] / size[1], original[0] / size[0]] * 2)
    assert result.detections.classes.tolist() == list(classes)
    torch.testing.assert_close(result.detections.boxes, torch.stack(boxes) * scale, atol=1e-3, rtol=0)
    torch.testing.assert_close(result.detections.scores, torch.tensor(scores))
    torch.testing.assert_close(result.detections.mask_logits, torch.stack(masks), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("head", "delta"), [("rpn", 5.0), ("box_head", 25.0)])
def test_a_box_grows_at_most_62_and_a_half_times(head, delta):
    model = lively_model("model.rpn.anchor_sizes=[1,1,1,1,1]", "model.rpn.anchor_ratios=[1]")
    for layer in (model.rpn.deltas, model.box_head.deltas):
        layer.weight.zero_()
        layer.bias.zero_()
    getattr(model, head).deltas.bias.view(-1, 4)[:, 2:] = delta  # a factor of 148, once divided by the head's weight
    boxes = predict(model, noise(160, 160), (160, 160), TestConfig()).detections.boxes
    assert (boxes[:, 2:] - boxes[:, :2]).amax(0).tolist() == pytest.approx([62.5, 62.5])
