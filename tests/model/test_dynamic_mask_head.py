"""The dynamic mask head and its NMS, against their formulas written out point by point."""

import math

import numpy as np
import pytest
import torch

from tests.model.examples import DYNAMIC, lively_model, noise
from tests.model.scenes import batch_of, tiny_model
from upsnet.config import TestConfig
from upsnet.inference.backends.pytorch import TorchBackend
from upsnet.inference.predictor import Predictor
from upsnet.model.upsnet import dynamic_mask_head, mask_nms
from upsnet.model.upsnet.box_head import BoxSlots
from upsnet.model.upsnet.dynamic_mask_head import frames_of
from upsnet.model.upsnet.targets import Targets
from upsnet.operators.boxes import iou
from upsnet.structures.batch import Images, Target
from upsnet.structures.categories import VOID
from upsnet.structures.masks import binary_mask
from upsnet.structures.outputs import Detections


def value_at(values, x, y):
    """Read [C, h, w] bilinearly at fractions of its width and height."""
    for position, axis in ((x, 2), (y, 1)):
        last = values.shape[axis] - 1
        position = min(max(position * (last + 1) - 0.5, 0), last)
        low = int(position)
        values = values.select(axis, low).lerp(values.select(axis, min(low + 1, last)), position - low)
    return values


def detector(model, pixels):
    sizes = torch.tensor([pixels.shape[:2]])
    pyramid, images = model.features(pixels[None], sizes), model.normalise(model.geometry.pad(pixels[None]), sizes)
    return model.mask_head.fine_maps(pyramid, images), model.mask_head.detector(pyramid, lambda: images, sizes)


def one_box(*corners):
    """Return two slots, of which one is filled."""
    boxes = torch.tensor([[corners, [0] * 4]], dtype=torch.float32)
    return BoxSlots(boxes, torch.tensor([[0.9, 0]]), torch.zeros(1, 2, dtype=torch.long), torch.tensor([1]))


@pytest.mark.parametrize("threshold", [0, 0.2, 0.999])
@torch.no_grad()
def test_a_box_is_drawn_once_for_both_lists_of_detections(threshold, monkeypatch):
    model, test = lively_model(*DYNAMIC), TestConfig(score_threshold=threshold, max_instances=20)
    images, drawn = Images.stack([noise(60, 90), noise(64, 70)]), []
    model.mask_head.regions.register_forward_hook(lambda _, crops, __: drawn.append(len(crops[0])))
    found, once = model(*images, test, for_ap=True), sum(drawn)
    monkeypatch.setattr(dynamic_mask_head, "reads_for_free", lambda _: False)
    wanted, twice = model(*images, test, for_ap=True), sum(drawn) - once
    assert once < twice or not found.instances.scores.any()
    assert wanted.for_ap.scores.any(1).all()
    torch.testing.assert_close(found.for_ap.columns, wanted.for_ap.columns, atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(found.instances.columns, model(*images, test).instances.columns, atol=0, rtol=0)


@torch.no_grad()
def test_masks_follow_the_formula():
    model, found = lively_model(*DYNAMIC, "model.mask_head.grid=16"), one_box(20, 12, 70, 40)
    (maps, detect), head = detector(model, noise(60, 90)), model.mask_head
    frame = frames_of(found.boxes[0, :1])
    (x1, y1, x2, y2), coarse = frame[0].tolist(), head(maps, 0, found.boxes[0, :1], frame)[0]
    coarse[1::2] = 2 * coarse[1::2].sigmoid()
    rows = []
    for down, across in (np.argwhere(np.ones((16, 16))) + 0.5) / 16:
        x, y = (x1 + across * (x2 - x1)) / 96, (y1 + down * (y2 - y1)) / 64
        thing, learnt, color = (value_at(each[0], x, y) for each in (maps.is_thing, maps.embedding, maps.images))
        rows.append(torch.cat([value_at(coarse, across, down), thing.sigmoid().log(), learnt, head.colors(color)]))
    table, wanted = torch.stack(rows), []
    for own in (0, 2):
        mask = first = table[:, own] + table[:, 4]
        for _ in range(2):
            weights = mask.sigmoid() ** 2
            mean = (weights[:, None] * table[:, 5:]).sum(0) / (weights.sum() + 1e-3)
            mask = first - table[:, own + 1] * (table[:, 5:] - mean).square().sum(1)
        wanted.append(mask.view(16, 16))

    first, formula = head.formula(maps, 0, frame, head(maps, 0, found.boxes[0, :1], frame))
    masks = formula(formula(first.sigmoid() ** 2).sigmoid() ** 2)
    torch.testing.assert_close(masks.view(2, 16, 16), torch.stack(wanted), atol=1e-3, rtol=1e-4)
    drawn = detect(found, False)[0]
    assert drawn.boxes[0].tolist() == [x1, y1, x2, y2] and x1 < 15 and y2 > 45
    assert any(torch.allclose(drawn.mask_logits[0], mask, atol=1e-3, rtol=1e-4) for mask in wanted)


def slow_duplicates(found, per_class):
    """Compare every mask with every better one, on every second point."""
    boxes, scores, classes, masks = found.columns
    grid, overlaps, result = masks.shape[1], iou(boxes, boxes), []
    for one, (x1, y1, x2, y2) in enumerate(boxes.tolist()):
        inside = [(row, column) for row, column in (masks[one] > 0).nonzero().tolist() if not row % 2 + column % 2]
        points = [(x1 + (c + 0.5) / grid * (x2 - x1), y1 + (r + 0.5) / grid * (y2 - y1)) for r, c in inside]
        result.append(False)
        for other, (u1, v1, u2, v2) in enumerate(boxes.tolist()):
            is_alike = overlaps[one, other] > mask_nms.ALIKE_IOU
            if scores[other] > scores[one] and (classes[other] == classes[one] or (is_alike and not per_class)):
                cells = [
                    [math.floor(grid * t) for t in ((y - v1) / (v2 - v1), (x - u1) / (u2 - u1))] for x, y in points
                ]
                covered = sum(min(r, c) >= 0 and max(r, c) < grid and bool(masks[other, r, c] > 0) for r, c in cells)
                result[-1] |= covered > (mask_nms.COVER_IF_ALIKE if is_alike else mask_nms.COVER) * len(points)
    return result


@pytest.mark.parametrize("per_class", [False, True])
def test_duplicates_are_those_of_the_slow_rule(per_class):
    marked = []
    for seed in range(25):
        torch.manual_seed(seed)
        count = 1 + seed % (1 + mask_nms.NEIGHBOURS)
        corners, masks = 12 * torch.rand(count, 2), torch.randn(count, 12, 12) + torch.randn(count, 1, 1)
        boxes = torch.cat([corners, corners + 15 + 15 * torch.rand(count, 2)], 1)
        found = Detections(boxes, torch.rand(count), torch.randint(2, (count,)), masks)
        marked += (wanted := slow_duplicates(found, per_class))
        assert mask_nms.is_duplicate(found, per_class).tolist() == wanted, seed
    assert 0.1 < np.mean(marked) < 0.9


def test_of_equal_masks_one_stays():
    found = Detections(torch.tensor([[0.0, 0, 9, 9]] * 3), torch.ones(3), torch.zeros(3).long(), torch.ones(3, 8, 8))
    assert mask_nms.is_duplicate(found, False).tolist() == [False, True, True]


def test_doubt_lowers_the_expected_iou():
    square = torch.nn.functional.pad(torch.ones(4, 4), (2, 2, 2, 2), value=-1)
    sure, doubtful, empty = mask_nms.expected_iou(torch.stack([20 * square, square, square - 9])).tolist()
    high = 1 / (1 + math.exp(-1))
    assert (sure, doubtful, empty) == pytest.approx((1, 16 * high / (16 + 48 * (1 - high)), 0), abs=1e-6)


@pytest.mark.parametrize("objects", [(0,), (1,), (30, 0)])
def test_every_weight_gets_a_finite_gradient(objects):
    model = tiny_model(*DYNAMIC, "model.mask_head.max_rois=5")
    sum(model.losses(batch_of(*objects)).terms.values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert not any(objects) or all(parameter.grad.any() for parameter in model.mask_head.parameters())


@torch.no_grad()
def test_an_image_gives_the_same_in_a_batch_and_above_any_lower_threshold():
    model, images = lively_model(*DYNAMIC), batch_of(3, 5).images
    low, high = (TestConfig(score_threshold=score, nms_threshold=0.75, max_instances=200) for score in (0.01, 0.25))
    together, alone = model(*images, low).instances[1], model(images.pixels[1:], images.sizes[1:], high).instances[0]
    assert 1 < len(alone.above(0.25)) < len(together.above())
    torch.testing.assert_close(together.above(0.25).columns, alone.above(0.25).columns, atol=1e-3, rtol=1e-3)


@torch.no_grad()
def test_suppressed_boxes_do_not_use_up_the_slots():
    model, images = lively_model(*DYNAMIC), batch_of(5).images
    model.mask_head.regions.logits.bias += 5  # masks that fill their frames, and so cover many others
    found = model(*images, TestConfig(score_threshold=0.01, nms_threshold=0.9, max_instances=8)).instances[0]
    assert len(found) == len(found.above()) == 8


def test_two_lines_that_cross_in_one_box_are_learnt_whole_and_a_short_box_does_not_cut_them():
    y, x = torch.arange(64)[:, None], torch.arange(64)
    lines = torch.stack([(x - y).abs() < 2, (x + y - 63).abs() < 2]) & (x >= 8) & (x < 56) & (y >= 8) & (y < 56)
    ids = torch.where(lines[0], 1, torch.where(lines[1], 2, 3)).int()
    boxes, covered = torch.tensor([[8.0, 8, 56, 56]] * 2), 2 * lines.all(0, keepdim=True).int()
    image = (40 + 180 * lines.any(0)).byte()[..., None].repeat(1, 1, 3)
    model = tiny_model(*DYNAMIC, "model.mask_head.grid=64", "model.head_norm=group", "model.mask_head.channels=16")
    head, sizes = model.mask_head, torch.tensor([[64, 64]])
    with torch.no_grad():
        pyramid, images = model.features(image[None], sizes), model.normalise(image[None], sizes)
    optimizer = torch.optim.Adam(head.parameters(), 5e-3)
    for step in range(150):
        target = Target(ids, torch.tensor([VOID, 2, 2, 0]), boxes, boxes[:0], step, covered=covered)
        optimizer.zero_grad()
        head.losses(pyramid, lambda: images, None, Targets([target]))[0].terms["mask_loss"].backward()
        optimizer.step()

    with torch.no_grad():
        drawn = head.detector(pyramid, lambda: images, sizes)(one_box(11, 11, 54, 56), False)[0].above(0.4)
    found = np.zeros((2, 64, 64), bool)
    for whole, box, mask in zip(found, drawn.boxes.numpy(), drawn.mask_logits.numpy(), strict=True):
        crop, left, top = binary_mask(mask, box, (64, 64))
        whole[top : top + crop.shape[0], left : left + crop.shape[1]] = crop
    ious = (found[:, None] & lines.numpy()).sum((2, 3)) / (found[:, None] | lines.numpy()).sum((2, 3))
    assert ious.max(0).min() > 0.8
    assert found[:, 31, 31].all() and found[:, 9, 9].any()


@pytest.mark.parametrize("settings", [{}, {"scale": 1, "tile": 64}], ids=["whole", "tiled"])
@pytest.mark.parametrize("head", [(), DYNAMIC], ids=["paper", "dynamic"])
def test_detections_say_whether_their_boxes_have_margins(head, settings):
    predictor = Predictor(TorchBackend(lively_model(*head).eval()), TestConfig(size=64, max_instances=9, **settings))
    found = predictor.segment(noise(64, 96).numpy(), for_ap=True).detections
    assert len(found) and found.has_margins == bool(head)
