"""The panoptic head at inference against the slow reference, on every path that it can take."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tests import emulation
from tests.model import reference
from tests.nms.fixtures import IMPLEMENTATIONS, running_on
from upsnet.config import TestConfig
from upsnet.model.upsnet import panoptic_head
from upsnet.nms import array_fusion, backends
from upsnet.structures.arrays import to_numpy
from upsnet.structures.categories import VOID
from upsnet.structures.outputs import Detections, TopLogits
from upsnet.weights.convert.classes import numbered

conventions = pytest.mark.parametrize("inclusive", [False, True], ids=["continuous", "published"])
outlines = pytest.mark.parametrize("smooth", [False, True], ids=["resized", "smooth"])


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Let small images have several blocks, strips and bands."""
    monkeypatch.setattr(array_fusion, "_BLOCK_PIXELS", 47)
    monkeypatch.setattr(array_fusion, "_STRIP_PIXELS", 900)
    monkeypatch.setattr(panoptic_head, "_BAND_PIXELS", 900)


@pytest.fixture(params=[*IMPLEMENTATIONS, *["numpy"] * (not emulation.SANITIZED)])
def fuse(request, monkeypatch, seeded, dirty_memory):
    """Ours, with the reference's arguments."""
    monkeypatch.setattr(panoptic_head, "cpu_kernels", lambda: None)

    def on_device(semantic, found, size, original, num_stuff, test, inclusive, learns_unlabelled=False):
        head = panoptic_head.PanopticHead(numbered(num_stuff, len(semantic) - num_stuff - learns_unlabelled), inclusive)
        return as_tensors(head.fuse(move(semantic), found.map(move), size, original, test))

    def move(tensor):
        if device is None:
            return to_numpy(tensor.float() if tensor.dtype == torch.bfloat16 else tensor)
        return tensor.to(device)

    with nullcontext() if request.param == "numpy" else running_on(request.param, seeded) as device:
        yield on_device


def as_tensors(result):
    parts = vars(result.numpy()).items()
    return replace(result, **{name: torch.from_numpy(part) for name, part in parts if part is not None})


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
def test_fusion(fuse, num_stuff, num_things, inclusive, smooth):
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
def test_fusion_makes_unlabelled_pixels_void(fuse, num_stuff, num_things, smooth):
    torch.manual_seed(0)
    semantic, size = F.interpolate(3 * torch.randn(1, num_stuff + num_things + 1, 5, 5), (16, 16))[0], (61, 63)
    found = random_detections(7 if num_things else 0, size, num_stuff, num_things)
    common = size, size, num_stuff, TestConfig(stuff_area_limit=0, smooth_outlines=smooth), False
    result = fuse(semantic, found, *common, True)
    wanted = reference.fuse(semantic, found.boxes, found.classes, found.mask_logits, *common, True)
    assert_same(result, wanted, found.scores, num_stuff)
    assert (result.ids == 0).sum() > (fuse(semantic[:-1], found, *common).ids == 0).sum()


def test_fusion_of_many_classes_on_a_wide_image(fuse):
    """Large enough for the logits to be upsampled in several bands."""
    torch.manual_seed(0)
    semantic, size = torch.randn(133, 32, 160), (125, 630)
    found = random_detections(5, size, 53, 80)
    common = size, size, 53, TestConfig(stuff_area_limit=0), False
    wanted = reference.fuse(semantic, found.boxes, found.classes, found.mask_logits, *common)
    assert (fuse(semantic, found, *common).semantic != wanted[2]).sum() <= 2  # rounding decides near ties


def test_smooth_fusion_of_many_classes(fuse):
    """Enough of them for those that cannot win a block to be left out."""
    torch.manual_seed(0)
    semantic = F.interpolate(3 * torch.randn(1, 40, 3, 3), (16, 16), mode="bicubic")[0]
    found, test = random_detections(9, (61, 63), 20, 20), TestConfig(stuff_area_limit=0, smooth_outlines=True)
    common = (61, 63), (150, 140), 20, test, False
    wanted = reference.fuse(semantic, found.boxes, found.classes, found.mask_logits, *common)
    assert_same(fuse(semantic, found, *common), wanted, found.scores, 20)


@pytest.mark.parametrize(("smooth", "widest"), [(False, 10), (True, 1)])
def test_the_steps_of_a_slanted_outline_at_ten_times_the_input(fuse, smooth, widest):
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


def two_boxes(fuse, second_left, mask_logit=5.0):
    """Two instances of one class, 10 px wide, on semantic logits that favour that class."""
    boxes = torch.tensor([[0.0, 0, 10, 8], [second_left, 0, second_left + 10, 8]])
    masks = torch.tensor([5.0, mask_logit])[:, None, None].expand(2, 28, 28)
    semantic = torch.tensor([1.0, 2.0])[:, None, None].expand(2, 8, 8)
    found = Detections(boxes, torch.tensor([0.9, 0.8]), torch.tensor([1, 1]), masks)
    return fuse(semantic, found, (8, 32), (8, 32), 1, TestConfig(stuff_area_limit=0), False)


@pytest.mark.parametrize(("left", "instances"), [(7, 2), (6, 1)])
def test_an_instance_may_be_covered_by_three_tenths_and_no_more(fuse, left, instances):
    assert (two_boxes(fuse, left).classes == 1).sum() == instances


def test_an_empty_mask_leaves_its_box_unknown(fuse):
    # Had it entered the channels, its 2 - 0.5 would beat both stuff and unknown.
    result = two_boxes(fuse, 16, mask_logit=-0.5)
    assert result.classes.tolist() == [1]
    assert not result.ids[:, 10:].any()


@outlines
def test_more_instances_than_a_block_has_threads(fuse, smooth):
    torch.manual_seed(0)
    semantic, size = F.interpolate(torch.randn(1, 4, 5, 5), (18, 35), mode="bicubic")[0], (70, 139)
    found = random_detections(300, (8, 8), 1, 3)
    found = replace(found, boxes=found.boxes + (torch.rand(300, 2) * torch.tensor([131, 62])).repeat(1, 2))
    common = size, size, 1, TestConfig(stuff_area_limit=0, smooth_outlines=smooth), False
    wanted = reference.fuse(semantic, found.boxes, found.classes, found.mask_logits, *common)
    assert wanted[1].max() > 256
    assert_same(fuse(semantic, found, *common), wanted, found.scores, 1)


@pytest.mark.parametrize("original", [(3, 4), (1, 1), (40, 300)])
def test_an_output_far_smaller_than_the_input(fuse, original):
    torch.manual_seed(0)
    semantic, size = torch.randn(5, 150, 100), (600, 400)
    found, test = random_detections(7, size, 3, 2), TestConfig(stuff_area_limit=0, smooth_outlines=True)
    wanted = reference.fuse(semantic, found.boxes, found.classes, found.mask_logits, size, original, 3, test, False)
    assert_same(fuse(semantic, found, size, original, 3, test, False), wanted, found.scores, 3)


@pytest.mark.parametrize("form", ["float16", "bfloat16", "channels last"])
def test_every_form_of_the_logits_gives_what_its_dense_floats_do(fuse, form):
    torch.manual_seed(0)
    semantic = F.interpolate(3 * torch.randn(1, 20, 4, 4), (16, 16), mode="bicubic")[0]
    is_type = " " not in form
    given = semantic.to(getattr(torch, form)) if is_type else semantic.permute(1, 2, 0).contiguous().permute(2, 0, 1)
    semantic = given.float()
    found, test = random_detections(9, (61, 63), 12, 8), TestConfig(stuff_area_limit=0, smooth_outlines=True)
    common = (61, 63), (90, 70), 12, test, False
    wanted = reference.fuse(semantic, found.boxes, found.classes, found.mask_logits, *common)
    assert_same(fuse(given, found, *common), wanted, found.scores, 12)


@conventions
@outlines
@pytest.mark.parametrize("form", ["float32", "float16", "strongest", "channels last"])
def test_numpy_arrays_give_what_tensors_do(instruction_set, monkeypatch, form, smooth, inclusive):
    semantic = F.interpolate(3 * torch.randn(1, 20, 4, 4), (16, 16), mode="bicubic")[0].half().float()
    if form == "strongest":
        values, channels = semantic.topk(6, dim=0)
        given = TopLogits(values.half().numpy(), channels.short().numpy(), 20)
        semantic = values[-1].repeat(20, 1, 1).scatter(0, channels, values)
    else:
        given = np.asfortranarray(semantic) if " " in form else semantic.numpy().astype(form)
    found, test = random_detections(9, (61, 63), 12, 8), TestConfig(stuff_area_limit=0, smooth_outlines=smooth)
    head, sizes = panoptic_head.PanopticHead(numbered(12, 8), inclusive), ((61, 63), (90, 70))
    wanted = head.fuse(semantic, found, *sizes, test).numpy()
    assert (wanted.classes >= 12).any()
    for kernels in (backends.cpu, None):
        monkeypatch.setattr(panoptic_head, "cpu_kernels", lambda kernels=kernels: kernels)
        np.testing.assert_equal(vars(head.fuse(given, found.map(to_numpy), *sizes, test)), vars(wanted))


@outlines
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("num_stuff", [0, 2])
@pytest.mark.parametrize("part", ["semantic", "mask_logits"])
def test_non_finite_logits_still_give_a_well_formed_map(fuse, part, num_stuff, poison, smooth):
    torch.manual_seed(0)
    semantic, found = torch.randn(4, 10, 10), random_detections(6, (40, 40), num_stuff, 2)
    (semantic if part == "semantic" else found.mask_logits)[:, 3:8] = poison
    test = TestConfig(stuff_area_limit=0, smooth_outlines=smooth)
    result = fuse(semantic, found, (40, 40), (50, 30), num_stuff, test, False)
    assert result.ids[result.ids != 0].unique().tolist() == list(range(1, len(result.classes) + 1))
