"""Inference, from proposals to the id map, against the slow reference."""

import pytest
import torch
from torch.nn import functional as F

from tests.model import reference
from tests.model.examples import PUBLISHED, lively_model, noise
from upsnet.compat.classes import numbered
from upsnet.config import TestConfig
from upsnet.model import Detections, panoptic_argmax, panoptic_head, upsampling
from upsnet.model.geometry import Geometry
from upsnet.model.panoptic_head import fuse as fuse_image
from upsnet.structures import VOID, Images

conventions = pytest.mark.parametrize("inclusive", [False, True], ids=["continuous", "published"])
outlines = pytest.mark.parametrize("smooth", [False, True], ids=["resized", "smooth"])


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Let small images have several blocks, strips and bands."""
    monkeypatch.setattr(upsampling, "_BLOCK_PIXELS", 47)
    monkeypatch.setattr(panoptic_argmax, "_STRIP_PIXELS", 900)
    monkeypatch.setattr(panoptic_head, "_BAND_PIXELS", 900)


def fuse(semantic, found, size, original, num_stuff, test, inclusive, learns_unlabelled=False):
    """Ours, with the reference's arguments."""
    categories = numbered(num_stuff, len(semantic) - num_stuff - learns_unlabelled)
    return fuse_image(semantic, found, size, original, categories, test, Geometry(inclusive_boxes=inclusive))


def predict(model, image, original, test):
    return model.fuse(model(*Images.stack([image]), test, for_ap=True), test, [original])[0]


def assert_same(result, wanted, scores, num_stuff):
    """Instances are told apart by their scores."""
    classes, instances, semantic = wanted
    assert result.ids[result.ids > 0].unique().tolist() == list(range(1, len(result.classes) + 1))
    assert torch.equal(result.semantic.long(), semantic)
    assert torch.equal(F.pad(result.classes, (1, 0), value=VOID)[result.ids], classes)
    ours = F.pad(result.scores * (result.classes >= num_stuff), (1, 0))[result.ids]
    torch.testing.assert_close(ours, F.pad(torch.as_tensor(scores), (1, 0))[instances + 1])


def random_detections(count, size, num_stuff, num_things):
    """Boxes from under a pixel to the whole image, some with empty masks and some repeated."""
    limit = torch.tensor(size[::-1])
    centres, halves = torch.rand(count, 2) * limit, torch.rand(count, 2) ** 2 * limit * 0.6 + 0.05
    boxes = torch.cat([(centres - halves).clamp(min=0), (centres + halves).minimum(limit)], dim=1)
    boxes[3::4] = boxes[: len(boxes[3::4])]
    masks = F.interpolate(4 * torch.randn(count, 1, 4, 4), (28, 28), mode="bilinear")[:, 0] + 1
    masks[1::5] = -masks[1::5].abs() - 0.1
    classes = num_stuff + torch.randint(max(1, num_things), (count,))
    return Detections(boxes, torch.linspace(0.99, 0.61, count), classes, masks)


@conventions
@outlines
@pytest.mark.parametrize(("num_stuff", "num_things"), [(3, 2), (1, 4), (0, 2), (3, 0)])
def test_fusion(num_stuff, num_things, inclusive, smooth):
    outcomes = set()
    for seed in range(12):
        torch.manual_seed(seed)
        size = tuple(torch.randint(17, 64, (2,)).tolist())
        original = size if seed % 3 == 0 else tuple(torch.randint(9, 130, (2,)).tolist())
        # An offset makes every logit negative in some cases, so that the zeros outside the boxes win.
        semantic = F.interpolate(3 * torch.randn(1, num_stuff + num_things, 5, 5), (16, 16), mode="bicubic")[0]
        semantic -= 6 * (seed % 4 == 3)
        found = random_detections([0, 1, 2, 7, 20, 30][seed % 6] if num_things else 0, size, num_stuff, num_things)
        test = TestConfig(stuff_area_limit=original[0] * original[1] // 5, smooth_outlines=smooth)
        common = size, original, num_stuff, test, inclusive
        wanted = reference.fuse(semantic, found.boxes, found.classes, found.mask_logits, *common)
        assert_same(fuse(semantic, found, *common), wanted, found.scores, num_stuff)
        outcomes |= set(wanted[0].unique().tolist())
    assert outcomes == {VOID, *range(num_stuff + num_things)}


@outlines
@pytest.mark.parametrize(("num_stuff", "num_things"), [(3, 2), (0, 2), (3, 0)])
def test_fusion_makes_unlabelled_pixels_void(num_stuff, num_things, smooth):
    torch.manual_seed(0)
    semantic, size = F.interpolate(3 * torch.randn(1, num_stuff + num_things + 1, 5, 5), (16, 16))[0], (61, 63)
    found = random_detections(7 if num_things else 0, size, num_stuff, num_things)
    common = size, size, num_stuff, TestConfig(stuff_area_limit=0, smooth_outlines=smooth), False
    result = fuse(semantic, found, *common, True)
    wanted = reference.fuse(semantic, found.boxes, found.classes, found.mask_logits, *common, True)
    assert_same(result, wanted, found.scores, num_stuff)
    assert (result.ids == 0).sum() > (fuse(semantic[:-1], found, *common).ids == 0).sum()


def test_fusion_of_many_classes_on_a_wide_image():
    """Large enough for the logits to be upsampled in several bands."""
    torch.manual_seed(0)
    semantic, size = torch.randn(133, 32, 160), (125, 630)
    found = random_detections(5, size, 53, 80)
    common = size, size, 53, TestConfig(stuff_area_limit=0), False
    wanted = reference.fuse(semantic, found.boxes, found.classes, found.mask_logits, *common)
    assert (fuse(semantic, found, *common).semantic != wanted[2]).sum() <= 2  # rounding decides near ties


def test_smooth_fusion_of_many_classes():
    """Enough of them for those that cannot win a block to be left out."""
    torch.manual_seed(0)
    semantic = F.interpolate(3 * torch.randn(1, 40, 3, 3), (16, 16), mode="bicubic")[0]
    found, test = random_detections(9, (61, 63), 20, 20), TestConfig(stuff_area_limit=0, smooth_outlines=True)
    common = (61, 63), (150, 140), 20, test, False
    wanted = reference.fuse(semantic, found.boxes, found.classes, found.mask_logits, *common)
    assert_same(fuse(semantic, found, *common), wanted, found.scores, 20)


@pytest.mark.parametrize(("smooth", "widest"), [(False, 10), (True, 1)])
def test_the_steps_of_a_slanted_outline_at_ten_times_the_input(smooth, widest):
    def slope(cells):
        return torch.arange(cells)[:, None] - 0.9 * torch.arange(cells) - 0.3

    box = torch.tensor([[0.0, 0, 32, 32]])
    found = Detections(box, torch.tensor([0.9]), torch.tensor([2]), slope(28)[None])
    test = TestConfig(stuff_area_limit=0, smooth_outlines=smooth)
    for semantic, instances in (
        (torch.stack([slope(8), -slope(8), torch.full((8, 8), -99.0)]), found[:0]),  # between two stuff classes
        (torch.tensor([0.0, 0, 1])[:, None, None].expand(3, 8, 8), found),  # around a mask
    ):
        ids = fuse(semantic, instances, (32, 32), (320, 320), 2, test, False).ids
        heights = (ids == ids[-1, 0]).sum(0)[40:-40]
        assert heights.diff().abs().max() == widest


def two_boxes(second_left, mask_logit=5.0):
    """Two instances of one class, 10 px wide, on semantic logits that favour that class."""
    boxes = torch.tensor([[0.0, 0, 10, 8], [second_left, 0, second_left + 10, 8]])
    masks = torch.tensor([5.0, mask_logit])[:, None, None].expand(2, 28, 28)
    semantic = torch.tensor([1.0, 2.0])[:, None, None].expand(2, 8, 8)
    found = Detections(boxes, torch.tensor([0.9, 0.8]), torch.tensor([1, 1]), masks)
    return fuse(semantic, found, (8, 32), (8, 32), 1, TestConfig(stuff_area_limit=0), False)


@pytest.mark.parametrize(("left", "instances"), [(7, 2), (6, 1)])
def test_an_instance_may_be_covered_by_three_tenths_and_no_more(left, instances):
    assert (two_boxes(left).classes == 1).sum() == instances


def test_an_empty_mask_leaves_its_box_unknown():
    # Had it entered the channels, its 2 - 0.5 would beat both stuff and unknown.
    result = two_boxes(16, mask_logit=-0.5)
    assert result.classes.tolist() == [1]
    assert not result.ids[:, 10:].any()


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
