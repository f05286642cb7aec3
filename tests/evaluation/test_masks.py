import numpy as np
import pytest
import torch
from pycocotools import mask as coco_mask

from upsnet.structures.masks import binary_mask
from upsnet.structures.measures import run_lengths

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")  # from pycocotools


def paste(probabilities, box, size):
    return run_lengths(*binary_mask(torch.tensor(probabilities).logit().numpy(), np.array(box), size), size)


def test_a_crop_is_encoded_as_pycocotools_encodes_the_whole_image():
    random = np.random.default_rng(0)
    for _ in range(300):
        height, width = random.integers(1, 6, 2).tolist()
        (top, bottom), (left, right) = (sorted(random.integers(0, side + 1, 2).tolist()) for side in (height, width))
        crop = random.random((bottom - top, right - left)) < random.choice([0, 0.5, 1])
        whole = np.zeros((height, width), np.uint8, order="F")
        whole[top:bottom, left:right] = crop
        assert run_lengths(crop, left, top, (height, width))["counts"] == coco_mask.encode(whole)["counts"].decode()


@pytest.mark.parametrize("box", [(3, 5, 60, 40), (0, 0, 70, 50), (10, 10, 13, 12), (-10, -20, 90, 30)])
def test_pasting_is_bilinear_resizing_into_the_box(box):
    probabilities = torch.rand(28, 28, generator=torch.Generator().manual_seed(0))
    x1, y1, x2, y2 = box
    resized = torch.nn.functional.interpolate(probabilities[None, None], (y2 - y1, x2 - x1), mode="bilinear")[0, 0]
    expected = torch.nn.functional.pad(resized, (x1, 70 - x2, y1, 50 - y2)) > 0.5
    assert np.array_equal(coco_mask.decode(paste(probabilities.numpy(), box, (50, 70))), expected)


@pytest.mark.parametrize(
    ("box", "area"), [((1.4, 1.6, 3.6, 3.4), 3), ((2, 2, 2, 2), 0), ((2.6, 2.6, 2.9, 2.9), 0), ((9, 9, 12, 12), 0)]
)
def test_a_mask_covers_the_pixels_whose_centres_are_in_its_box(box, area):
    assert coco_mask.area(paste(np.ones((28, 28), np.float32), box, (6, 6))) == area
