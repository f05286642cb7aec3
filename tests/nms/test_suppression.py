from functools import cache

import numpy as np
import pytest
import torch
import torchvision

from tests.nms.reference import clustered, greedy_nms
from upsnet.errors import InputError
from upsnet.nms import backends, cpu_nms, gpu_nms, nms, padded_nms


def check(device, boxes, scores, threshold=0.5):
    kept = nms(boxes.to(device), scores.to(device), threshold)
    assert (kept.dtype, kept.device.type) == (torch.int64, device.type)
    assert kept.tolist() == greedy_nms(boxes, scores, threshold)
    return kept.tolist()


@pytest.mark.parametrize("count", [0, 1, 2, 15, 16, 17, 63, 64, 65, 128, 129, 1024, 1025, 3100])
def test_any_count(box_device, count):
    check(box_device, *clustered(count))


@cache
def large_case():
    boxes, scores = clustered(20_000, seed=0)
    return boxes, scores, greedy_nms(boxes, scores, 0.5)


def test_twenty_thousand_boxes(box_device):
    boxes, scores, expected = large_case()
    assert nms(boxes.to(box_device), scores.to(box_device), 0.5).tolist() == expected


@pytest.mark.parametrize("threshold", [0, 0.1, 0.25, 0.5, 0.7, 1])
def test_whole_pixel_boxes_whose_overlap_often_equals_the_threshold(box_device, threshold):
    corners = torch.randint(0, 12, (300, 2)).float()
    check(box_device, torch.cat([corners, corners + torch.randint(0, 11, (300, 2))], 1), torch.rand(300), threshold)


def test_agrees_with_torchvision(box_device):
    boxes, scores = clustered(700)
    kept = nms(boxes.to(box_device), scores.to(box_device), 0.7)
    assert kept.tolist() == torchvision.ops.nms(boxes, scores, 0.7).tolist()


def test_ties_go_to_the_lower_index(box_device):
    boxes, _ = clustered(1300)
    check(box_device, boxes, torch.tensor([0.0, -0.0, 1.0, -1.0])[torch.randint(4, (1300,))])


def test_identical_boxes_leave_one(box_device):
    assert check(box_device, torch.tensor([[1.0, 2, 30, 40]]).repeat(200, 1), torch.ones(200)) == [0]


def test_a_suppressed_box_suppresses_nothing(box_device):
    chain = torch.arange(200.0)[:, None] * torch.tensor([3, 0, 3, 0]) + torch.tensor([0, 0, 10, 10])
    assert check(box_device, chain, -torch.arange(200.0)) == list(range(0, 200, 2))


@pytest.mark.parametrize("poison", [torch.nan, -torch.nan, torch.inf, -torch.inf])
def test_non_finite_fields_are_never_kept_and_suppress_nothing(box_device, poison):
    boxes, scores = clustered(300)
    table = torch.cat([boxes, scores[:, None]], 1)
    table[torch.arange(100), torch.arange(100) % 5] = poison
    assert min(check(box_device, table[:, :4], table[:, 4])) >= 100


def test_all_boxes_filtered(box_device):
    assert check(box_device, torch.full((130, 4), torch.nan), torch.rand(130)) == []


def test_inverted_and_empty_boxes_overlap_nothing(box_device):
    boxes, scores = clustered(200)
    boxes[:20], boxes[20:40], boxes[40:60] = boxes[:20, [2, 1, 0, 3]], boxes[20:40, [2, 3, 0, 1]], 7
    assert set(check(box_device, boxes, scores)) >= set(range(60))


@pytest.mark.parametrize("scale", [1e-9, 1e9, 2e17, 1e30, 3e35])
def test_huge_and_tiny_boxes(box_device, scale):
    boxes, scores = clustered(200)
    boxes[50:] *= scale
    boxes[:2] = torch.tensor([-3e38, -3e38, 3e38, 3e38])
    check(box_device, boxes, scores)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_other_precisions(box_device, dtype):
    boxes, scores = clustered(300)
    with torch.autocast(box_device.type, torch.bfloat16):
        check(box_device, boxes.to(dtype), scores.to(dtype))


def test_float64_keeps_its_precision(box_device):
    boxes, scores = clustered(100)
    check(box_device, boxes.double() + 1e10, 1 + 1e-12 * scores.double())


def test_non_contiguous_input_that_needs_gradients(box_device):
    boxes, scores = clustered(400)
    columns, wide = boxes.to(box_device).T.contiguous().requires_grad_(), scores.to(box_device)
    assert nms(columns.T[::2], wide[::2], 0.5).tolist() == greedy_nms(boxes[::2], scores[::2], 0.5)


@pytest.mark.parametrize(("count", "limit"), [(500, 0), (500, 1), (500, 40), (500, 500), (5, 300), (0, 3)])
def test_padded_form_stops_at_the_limit(box_device, count, limit):
    boxes, scores = clustered(count)
    keep, found = padded_nms(boxes.to(box_device), scores.to(box_device), 0.7, limit)
    expected = greedy_nms(boxes, scores, 0.7)[:limit]
    assert (found.item(), keep.tolist()) == (len(expected), expected + [0] * (limit - len(expected)))


@pytest.mark.parametrize(
    ("boxes", "scores", "threshold", "message"),
    [
        (torch.zeros(3, 5), torch.zeros(3), 0.5, r"`boxes` must have shape \[N, 4\], not \[3, 5\]"),
        (torch.zeros(3, 4), torch.zeros(2), 0.5, r"`scores` must have shape \[3\]"),
        (np.zeros((3, 4)), torch.zeros(3), 0.5, "`boxes` must be a torch tensor"),
        (torch.zeros(3, 4), torch.zeros(3, device="meta"), 0.5, "`scores` is on meta"),
        (torch.zeros(3, 4), torch.zeros(3), torch.nan, "between 0 and 1"),
    ],
)
def test_bad_arguments_are_named(boxes, scores, threshold, message):
    with pytest.raises(InputError, match=message):
        nms(boxes, scores, threshold)


@pytest.mark.parametrize("classic", [cpu_nms, gpu_nms])
def test_classic_functions_take_inclusive_pixels(classic):
    dets = np.array([[0, 0, 1, 0, 0.8], [0, 0, 2, 0, 0.9], [5, 5, 5, 5, 0.7], [5, 5, 5, 5, 0.6]], np.float32)
    before = dets.copy()
    assert classic(dets, 0.6) == [1, 2]  # the first two share 2 of 3 pixels
    assert classic(dets.astype(np.float64)[::-1], 0.7) == [2, 3, 1]
    assert (dets == before).all()
    assert classic(np.zeros((0, 5)), 0.5) == classic([], 0.5) == classic([[0, 0, 1e300, 1, 1]], 0.5) == []
    with pytest.raises(InputError, match=r"\[N, 5\]"):
        classic(np.zeros((2, 4)), 0.5)


def test_gpu_nms_says_once_that_it_has_no_gpu(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    backends.warn_once.cache_clear()
    assert gpu_nms([[0, 0, 1, 1, 1]], 0.5) == gpu_nms([[0, 0, 1, 1, 1]], 0.5) == [0]
    assert caplog.text.count("found no GPU") == 1
