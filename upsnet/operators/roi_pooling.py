"""RoIAlign with 2x2 samples a bin, on one feature map or on a pyramid.

Shapes: B images, C channels, H x W cells, R boxes. Boxes are continuous `x1 y1 x2 y2` in image pixels.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
import torchvision
from torch import Tensor

from upsnet.errors import InputError
from upsnet.nms import backends
from upsnet.nms.checks import as_int, check_at_least, check_device, check_floating, check_integer, check_shape
from upsnet.nms.choice import Choice, Inputs, Trial, gradients
from upsnet.operators.layout import empty_channels_last, kernel_dtype, to_kernel, working_dtype
from upsnet.structures.batch import ANCHOR_STRIDES

# As in lib/common/sampling.h.
PYRAMID_STRIDES = list(ANCHOR_STRIDES[:-1])
SIDE_IN_CELLS = 14  # a box goes to the coarsest level on which sqrt(area) is at least this: 224 pixels on P4
_MAX_COORDINATE = 1e9


def pyramid_roi_align(
    levels: Sequence[Tensor], boxes: Tensor, image_index: Tensor, size: int, inclusive: bool = False
) -> Tensor:
    """Apply `roi_align` to each box on its level of P2 to P5: `clamp(floor(4 + log2(sqrt(area) / 224)), 2, 5)`."""
    if len(levels) != len(PYRAMID_STRIDES):
        raise InputError(f"`levels` must be the four maps P2 to P5, not {len(levels)}.")
    return _roi_align(list(levels), PYRAMID_STRIDES, boxes, image_index, size, inclusive)


def roi_align(
    features: Tensor, boxes: Tensor, image_index: Tensor, size: int, stride: int, inclusive: bool = False
) -> Tensor:
    """Crop `boxes` [R, 4] from the images `image_index` [R] of `features` [B, C, H, W], giving [R, C, size, size].

    This is torchvision's `aligned=True`; `inclusive` is its `aligned=False` on `(x1, y1, x2 - 1, y2 - 1)`. A box with
    a coordinate that is NaN or beyond 1e9 gives zeros. No gradient flows to the boxes.
    """
    check_at_least(1, stride=stride)
    return _roi_align([features], [as_int("stride", stride)], boxes, image_index, size, inclusive)


def _roi_align(
    levels: list[Tensor], strides: list[int], boxes: Tensor, image_index: Tensor, size: int, inclusive: bool
) -> Tensor:
    check_shape("boxes", boxes, "R", 4)
    check_shape("image_index", image_index, boxes.shape[0])
    check_shape("features", levels[0], "B", "C", "H", "W")
    for level in levels:
        check_shape("features", level, *levels[0].shape[:2], "H", "W")
        check_at_least(1, **{"the height and width of features": min(level.shape[2:])})
        check_floating(features=level)
        check_device(level.device, boxes=boxes, image_index=image_index)
    check_integer(image_index=image_index)
    size = as_int("size", size)
    check_at_least(1, size=size)
    if CHOICE.takes_kernel(levels[0].device, levels[0].dtype):
        boxes, image_index = boxes.detach().float().contiguous(), image_index.long().contiguous()
        dtype = kernel_dtype(levels[0])
        crops = _forward([level.to(dtype) for level in levels], strides, boxes, image_index, size, inclusive)
    else:
        crops = _torch_roi_align(levels, strides, boxes.detach(), image_index, size, inclusive)
    return crops.to(levels[0].dtype)


def _torch_roi_align(
    levels: list[Tensor], strides: list[int], boxes: Tensor, image_index: Tensor, size: int, inclusive: bool
) -> Tensor:
    """Sorting boxes by level would make the host wait for the counts. So every level gets all boxes, with those of the
    others moved off the map, where torchvision reads no features, adds no gradient and gives zeros."""
    dtype = working_dtype(levels[0])
    boxes = boxes.to(dtype)
    usable = (boxes.abs() <= _MAX_COORDINATE).all(1) & (image_index >= 0) & (image_index < levels[0].shape[0])
    area = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    chosen = sum(area >= (SIDE_IN_CELLS * stride) ** 2 for stride in strides[1:])
    if inclusive:
        boxes = torch.cat([boxes[:, :2], boxes[:, 2:] - 1], 1)
    images = image_index.where(usable, 0).to(dtype)[:, None]

    def crop(level: int) -> Tensor:
        rois = torch.cat([images, boxes.where((usable & (chosen == level))[:, None], -8.0 * strides[level])], 1)
        return torchvision.ops.roi_align(levels[level].to(dtype), rois, size, 1 / strides[level], 2, not inclusive)

    return sum(map(crop, range(1, len(levels))), crop(0))


def _empty_crops(levels: list[Tensor], strides: list[int], boxes: Tensor, index: Tensor, size: int, *_: Any) -> Tensor:
    return empty_channels_last(boxes, (boxes.shape[0], levels[0].shape[1], size, size), levels[0].dtype)


def _empty_gradients(grad: Tensor, shapes: list[int], *_: Any) -> list[Tensor]:
    return [empty_channels_last(grad, shapes[start : start + 4]) for start in range(0, len(shapes), 4)]


def _pool(
    kernels: ModuleType,
    levels: list[Tensor],
    strides: list[int],
    boxes: Tensor,
    index: Tensor,
    size: int,
    inclusive: bool,
) -> Tensor:
    crops = _empty_crops(levels, strides, boxes, index, size)
    kernels.roi_align(list(map(to_kernel, levels)), strides, boxes, index, inclusive, to_kernel(crops), backward=False)
    return crops


def _spread(
    kernels: ModuleType,
    grad: Tensor,
    shapes: list[int],
    strides: list[int],
    boxes: Tensor,
    index: Tensor,
    inclusive: bool,
) -> list[Tensor]:
    """Return the levels' float32 gradients."""
    grads = _empty_gradients(grad, shapes)
    if kernels is not backends.cpu:  # which clears each row as it comes to it
        torch._foreach_zero_(grads)
    kernels.roi_align(list(map(to_kernel, grads)), strides, boxes, index, inclusive, to_kernel(grad), backward=True)
    return grads


@torch.library.custom_op("upsnet::roi_align", mutates_args=())
def _forward(
    levels: list[Tensor], strides: list[int], boxes: Tensor, image_index: Tensor, size: int, inclusive: bool
) -> Tensor:
    kernels = backends.gpu_kernels(boxes.device) or backends.cpu
    return _pool(kernels, levels, strides, boxes, image_index, size, inclusive)


@torch.library.custom_op("upsnet::roi_align_backward", mutates_args=())
def _backward(
    grad: Tensor, shapes: list[int], strides: list[int], boxes: Tensor, image_index: Tensor, inclusive: bool
) -> list[Tensor]:
    kernels = backends.gpu_kernels(boxes.device) or backends.cpu
    return _spread(kernels, grad, shapes, strides, boxes, image_index, inclusive)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    levels, ctx.strides, boxes, image_index, _, ctx.inclusive = inputs
    ctx.shapes = [length for level in levels for length in level.shape]
    ctx.save_for_backward(boxes, image_index)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[list[Tensor] | None, ...]:
    return _backward(grad, ctx.shapes, ctx.strides, *ctx.saved_tensors, ctx.inclusive), None, None, None, None, None


def _trial(inputs: Inputs, large: bool) -> Trial:
    channels, count, size, height, width = (256, 512, 7, 800, 1344) if large else (8, 12, 3, 96, 128)
    levels = [inputs.maps(1, channels, height // stride, width // stride) for stride in PYRAMID_STRIDES]
    centres, halves = inputs.integers(height, count, 2), 10 << torch.arange(count, device=inputs.device)[:, None] % 6
    boxes, index = torch.cat([centres - halves, centres + halves], 1).float(), inputs.integers(1, count)
    grad, leaves = inputs.maps(count, channels, size, size), [level.detach().requires_grad_() for level in levels]

    def by_kernels(kernels: ModuleType) -> list[Tensor]:
        shapes = [length for level in levels for length in level.shape]
        crops = _pool(kernels, levels, PYRAMID_STRIDES, boxes, index, size, False)
        return [crops, *_spread(kernels, grad, shapes, PYRAMID_STRIDES, boxes, index, False)]

    def by_torch() -> list[Tensor]:
        return gradients(_torch_roi_align(leaves, PYRAMID_STRIDES, boxes, index, size, False), grad, leaves)

    return Trial(by_kernels, by_torch)


CHOICE = Choice("roi_align", _trial, adds_atomically=True)
_forward.register_fake(_empty_crops)
_backward.register_fake(_empty_gradients)
_forward.register_autograd(_differentiate, setup_context=_remember)
