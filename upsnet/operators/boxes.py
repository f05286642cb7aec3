"""Box arithmetic and anchors, in float32. Boxes are `Tensor[..., 4]`: continuous `x1 y1 x2 y2` in pixels."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

MAX_LOG_GROWTH = math.log(1000 / 16)  # as in lib/common/boxes.h
_TINY = 1e-6  # keeps an empty or inverted box out of a logarithm or a divisor


def sides(boxes: Tensor) -> Tensor:
    """Return the width and the height, as [..., 2]."""
    return boxes[..., 2:] - boxes[..., :2]


def centres(boxes: Tensor) -> Tensor:
    """Return the x and the y, as [..., 2]."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def area(boxes: Tensor) -> Tensor:
    width, height = sides(boxes).clamp(min=0).unbind(-1)
    return width * height


def intersection(first: Tensor, second: Tensor) -> Tensor:
    """Return the [N, M] areas that [N, 4] and [M, 4] boxes share. It is quickest with the longer list second.

    Here and in `iou`, both lists may have leading dimensions, such as a batch's.
    """
    ax1, ay1, ax2, ay2 = first[..., None].unbind(-2)
    bx1, by1, bx2, by2 = second.transpose(-1, -2).contiguous()[..., None, :].unbind(-3)
    width = torch.minimum(ax2, bx2).sub_(torch.maximum(ax1, bx1)).clamp_(min=0)
    height = torch.minimum(ay2, by2).sub_(torch.maximum(ay1, by1)).clamp_(min=0)
    return width.mul_(height)


def iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the [N, M] IoU of [N, 4] and [M, 4] boxes, which is 0 for empty boxes."""
    shared = intersection(first, second)
    return shared.div_((area(first).clamp(min=_TINY)[..., None] + area(second)[..., None, :]).sub_(shared))


def clip(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Clip to images whose [..., 2] (height, width) broadcast against the boxes."""
    corner = sizes.flip(-1).to(boxes.dtype)
    return boxes.clamp(min=0).minimum(torch.cat([corner, corner], dim=-1))


def encode(boxes: Tensor, references: Tensor, weights: tuple[float, float] = (1, 1)) -> Tensor:
    """Return the deltas `dx dy dw dh` that turn `references` into `boxes`, finite even for empty or inverted ones.

    `weights` multiply the shift and the log growth.
    """
    size = sides(references).clamp(min=_TINY)
    shift = (centres(boxes) - centres(references)) / size
    growth = (sides(boxes).clamp(min=_TINY) / size).log()
    return torch.cat([shift * weights[0], growth * weights[1]], dim=-1)


def decode(deltas: Tensor, references: Tensor, weights: tuple[float, float] = (1, 1)) -> Tensor:
    """Undo `encode`, with the growth capped."""
    deltas, size = deltas.float(), sides(references)
    centre = centres(references) + deltas[..., :2] / weights[0] * size
    half = (deltas[..., 2:] / weights[1]).clamp(max=MAX_LOG_GROWTH).exp() * size / 2
    return torch.cat([centre - half, centre + half], dim=-1)


def bin_centres(boxes: Tensor, bins: int) -> tuple[Tensor, Tensor]:
    """Return the centres of bins x bins cells over each of [N, 4] boxes: x [N, 1, bins] and y [N, bins, 1]."""
    steps = (torch.arange(bins, device=boxes.device) + 0.5) / bins
    x, y = (boxes[:, :2, None] + sides(boxes)[:, :, None] * steps).unbind(1)
    return x[:, None, :], y[:, :, None]


_PUBLISHED_SCALE = 8


def anchor_shapes(sizes: Sequence[float], ratios: Sequence[float], rounded: bool = False) -> Tensor:
    """Return the width and height [L, A, 2] of A anchors on L levels, for areas of `sizes` squared.

    `ratios` are height over width. `rounded` rounds the sides at an eighth of their length, as published checkpoints
    assume.
    """

    def shape(size: float, ratio: float) -> tuple[float, float]:
        if not rounded:
            return size / math.sqrt(ratio), size * math.sqrt(ratio)
        width = max(1, round(size / _PUBLISHED_SCALE / math.sqrt(ratio)))
        return width * _PUBLISHED_SCALE, max(1, round(width * ratio)) * _PUBLISHED_SCALE

    return torch.tensor([[shape(size, ratio) for ratio in ratios] for size in sizes], dtype=torch.float32)


def grid_anchors(shapes: Tensor, grids: Sequence[tuple[int, int]], strides: Sequence[int]) -> Tensor:
    """Lay [anchors, 4] boxes on levels of (height, width) cells, ordered by level, row, column and shape."""
    centres = torch.arange(max(map(max, grids)), dtype=torch.float32, device="cpu") + 0.5
    centres = (centres * centres.new_tensor(strides)[:, None]).to(shapes.device, non_blocking=True)
    # [L, cells, A, 4]: each level's corners along its diagonal. An anchor has the x of one cell and the y of another.
    diagonals = centres[:, :, None, None] + torch.cat([-shapes, shapes], dim=-1)[:, None] / 2
    is_x = torch.tensor([True, False] * 2).to(shapes.device, non_blocking=True)
    pairs = zip(diagonals, grids, strict=True)
    return torch.cat([own[:width].where(is_x, own[:height, None]).flatten(0, 2) for own, (height, width) in pairs])
