import math

import pytest
import torch
import torchvision

from tests.emulation import emulated_kernels
from tests.operators.reference import (
    assert_matches,
    assert_repeats_bit_for_bit,
    assert_works_under_autocast,
    values_and_gradients,
)
from upsnet.errors import InputError
from upsnet.nms.backends import gpu_branch
from upsnet.operators import pyramid_roi_align, roi_align


def pyramid(channels=3):
    return [torch.randn(2, channels, 256 // stride, 320 // stride) for stride in (4, 8, 16, 32)]


def random_boxes(count):
    """From under a pixel to twice the image, and many across its border."""
    centres, sides = torch.rand(count, 2) * torch.tensor([320, 256]), 2 ** (10 * torch.rand(count, 1) - 0.5)
    half = sides * (0.25 + torch.rand(count, 2) / 2)
    return torch.cat([centres - half, centres + half], 1), torch.randint(2, (count,))


def reference(features, boxes, index, size, stride, inclusive):
    rois = torch.cat([index[:, None], boxes.double() - inclusive * torch.tensor([0, 0, 1, 1])], 1)
    return torchvision.ops.roi_align(features, rois, size, 1 / stride, sampling_ratio=2, aligned=not inclusive)


def pyramid_reference(levels, boxes, index, size, inclusive):
    crops = []
    for i, (x1, y1, x2, y2) in enumerate(boxes.tolist()):
        level = min(max(math.floor(4 + math.log2(math.sqrt((x2 - x1) * (y2 - y1)) / 224)), 2), 5)
        crops.append(reference(levels[level - 2], boxes[i : i + 1], index[i : i + 1], size, 2**level, inclusive))
    return torch.cat(crops)


def pooling(boxes, index, size=7, inclusive=False):
    def pool(*levels):
        return pyramid_roi_align(levels, boxes.to(levels[0].device), index.to(levels[0].device), size, inclusive)

    return pool


@pytest.mark.parametrize("inclusive", [False, True])
@pytest.mark.parametrize(("channels", "size"), [(1, 28), (10, 14), (64, 7), (133, 2), (16, 1)])
def test_one_map_agrees_with_torchvision(device, channels, size, inclusive):
    boxes, index = random_boxes(30)
    boxes[0] = torch.tensor([50, 60, 50, 60])
    boxes[1] = torch.tensor([0, 0, 320, 256])
    assert_matches(
        lambda features: roi_align(features, boxes.to(device), index.to(device), size, 16, inclusive),
        lambda features: reference(features, boxes, index, size, 16, inclusive),
        [torch.randn(2, channels, 16, 20)],
        device,
    )


@pytest.mark.parametrize("inclusive", [False, True])
def test_pyramid_agrees_with_torchvision_box_by_box(device, inclusive):
    boxes, index = random_boxes(60)
    for i, side in enumerate([111.99, 112, 223.99, 224, 447.99, 448]):  # where the level changes
        boxes[i] = torch.tensor([8, 8, 8 + side, 8 + side])
    assert_matches(
        pooling(boxes, index, 7, inclusive),
        lambda *levels: pyramid_reference(levels, boxes, index, 7, inclusive),
        pyramid(),
        device,
    )


def test_gradcheck_in_float64(seeded):
    levels = [level.double().requires_grad_() for level in pyramid(1)]
    assert torch.autograd.gradcheck(pooling(*random_boxes(20), 2), levels, fast_mode=True)


def test_no_boxes(device):
    crops, *gradients = values_and_gradients(pooling(*random_boxes(0)), pyramid(), device)
    assert crops.shape == (0, 3, 7, 7) and not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("inclusive", [False, True])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf, 3e38, -3e9])
def test_unusable_boxes_give_zeros(device, poison, inclusive):
    boxes, index = random_boxes(4)
    boxes.fill_diagonal_(poison)
    results = values_and_gradients(pooling(boxes, index, 7, inclusive), pyramid(), device)
    assert not any(result.any() for result in results)


def test_inverted_and_very_large_boxes_stay_in_bounds(device):
    boxes = torch.tensor([[90, 20, 10, 70], [300, 250, 5, 5], [-9e8, -9e8, 9e8, 9e8], [5e8, 0, 6e8, 10]])
    levels = [torch.ones_like(level) for level in pyramid()]
    crops = values_and_gradients(pooling(boxes, torch.ones(4, dtype=torch.int64)), levels, device)[0]
    torch.testing.assert_close(crops.mean((1, 2, 3)), torch.tensor([1.0, 1, 0, 0]))


@pytest.mark.parametrize("index", [-1, 2, 2**40])
def test_the_cpu_refuses_an_image_that_is_not_there(cpu_kernels, index):
    with pytest.raises(ValueError, match=f"`image_index` holds {index}, and the batch has 2 images"):
        pooling(torch.ones(1, 4), torch.tensor([index]))(*pyramid())


@pytest.mark.parametrize("index", [-1, 2, 2**40])
@pytest.mark.parametrize("kernels", [emulated_kernels, lambda: None], ids=["emulated", "torch"])
def test_on_a_gpu_an_image_that_is_not_there_gives_zeros(kernels, index):
    with gpu_branch(kernels()):
        results = values_and_gradients(pooling(torch.tensor([[9.0, 9, 50, 50]]), torch.tensor([index])), pyramid())
    assert not any(result.any() for result in results)


def test_the_cpu_output_is_channels_last():
    assert pooling(*random_boxes(5))(*pyramid()).is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("channels", [3, 8])
def test_autocast(device, dtype, channels):
    assert assert_works_under_autocast(pooling(*random_boxes(20)), pyramid(channels), device, dtype) == dtype


def test_deterministic(cpu_kernels, set_threads):
    assert_repeats_bit_for_bit(pooling(*random_boxes(300)), pyramid(10), set_threads)


def test_bad_arguments_are_named():
    levels, (boxes, index) = pyramid(), random_boxes(3)
    for arguments, message in [
        ((levels[:3], boxes, index, 7), "four maps"),
        (([*levels[:3], levels[3][:, :2]], boxes, index, 7), r"`features` must have shape \[2, 3, H, W\]"),
        ((levels, boxes[:, :3], index, 7), r"`boxes` must have shape \[R, 4\]"),
        ((levels, boxes, index[:2], 7), r"`image_index` must have shape \[3\]"),
        ((levels, boxes, index.float(), 7), "`image_index` must hold integers"),
        ((levels, boxes.to("meta"), index, 7), "`boxes` is on meta"),
        ((levels, boxes, index, 0), "`size` must be at least 1"),
    ]:
        with pytest.raises(InputError, match=message):
            pyramid_roi_align(*arguments)
