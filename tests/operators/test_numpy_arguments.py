"""Sizes and thresholds often come out of NumPy arrays."""

import numpy as np
import pytest
import torch

from upsnet.errors import InputError
from upsnet.nms import cpu_nms, gpu_nms, nms, padded_nms
from upsnet.operators import deform_conv2d, pyramid_proposal, pyramid_roi_align, roi_align

FEATURES = torch.linspace(-1, 1, 4 * 64).view(1, 4, 8, 8)
BOXES, SCORES, IMAGE = torch.tensor([[0.0, 0, 9, 9], [1, 1, 9, 9]]), torch.tensor([0.5, 0.9]), torch.tensor([0, 0])
ROWS, SIZES = torch.cat([BOXES, SCORES[:, None]], 1).numpy(), torch.tensor([[32, 32]])
OFFSET, WEIGHT = torch.full((1, 18, 4, 4), 0.3), torch.ones(2, 4, 3, 3)
CALLS = {
    "nms": lambda n: nms(BOXES, SCORES, n(0)),
    "padded_nms": lambda n: padded_nms(BOXES, SCORES, 0.5, n(3)),
    "cpu_nms": lambda n: cpu_nms(ROWS, n(0)),
    "gpu_nms": lambda n: gpu_nms(ROWS, 0.5, n(0)),
    "deform_conv2d": lambda n: deform_conv2d(FEATURES, OFFSET, WEIGHT, None, n(2), n(1)),
    "deform_conv2d, pairs": lambda n: deform_conv2d(FEATURES, OFFSET, WEIGHT, None, np.array([n(2)] * 2), (n(1), n(1))),
    "roi_align": lambda n: roi_align(FEATURES, BOXES, IMAGE, n(3), n(4)),
    "pyramid_roi_align": lambda n: pyramid_roi_align([FEATURES] * 4, BOXES, IMAGE, n(3)),
    "pyramid_proposal": lambda n: pyramid_proposal(
        *([FEATURES[:, :1]], [FEATURES], torch.full((1, 1, 2), 8.0), np.array([n(4)]), SIZES),
        pre_nms=n(9),
        post_nms=n(5),
        iou_threshold=n(1),
        min_size=n(0),
    ),
}


@pytest.mark.filterwarnings("ignore:.*GPU")
@pytest.mark.parametrize("call", CALLS)
def test_numpy_integers_count_as_integers(call):
    for kind in (np.int64, np.int32, np.uint8):
        torch.testing.assert_close(CALLS[call](kind), CALLS[call](int), rtol=0, atol=0)


@pytest.mark.parametrize("call", ["padded_nms", "deform_conv2d", "roi_align", "pyramid_proposal"])
def test_a_fraction_in_place_of_an_integer_is_named(call):
    with pytest.raises(InputError, match=r"`\w+` must be an integer"):
        CALLS[call](lambda number: number + 0.5)
