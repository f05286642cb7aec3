"""Box arithmetic, in float32. Boxes are `Tensor[..., 4]`: continuous `x1 y1 x2 y2` in pixels."""

import math

import torch
from torch import Tensor

MAX_LOG_GROWTH = math.log(1000 / 16)
_TINY = 1e-6  # keeps an empty or inverted box out of a logarithm or a divisor


def sides(boxes: Tensor) -> Tensor:
    """[..., 2]: width and height."""
    return boxes[..., 2:] - boxes[..., :2]


def centres(boxes: Tensor) -> Tensor:
    """[..., 2]: x and y."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def area(boxes: Tensor) -> Tensor:
    width, height = sides(boxes).clamp(min=0).unbind(-1)
    return width * height


def intersection(first: Tensor, second: Tensor) -> Tensor:
    """[N, 4], [M, 4] -> [N, M] areas. Quickest with the longer list second."""
    ax1, ay1, ax2, ay2 = first.T[:, :, None]
    bx1, by1, bx2, by2 = second.T.contiguous()
    width = torch.minimum(ax2, bx2).sub_(torch.maximum(ax1, bx1)).clamp_(min=0)
    height = torch.minimum(ay2, by2).sub_(torch.maximum(ay1, by1)).clamp_(min=0)
    return width.mul_(height)


def iou(first: Tensor, second: Tensor) -> Tensor:
    """[N, 4], [M, 4] -> [N, M]; 0 for empty boxes."""
    shared = intersection(first, second)
    return shared.div_((area(first).clamp(min=_TINY)[:, None] + area(second)).sub_(shared))


def clip(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Clip to images whose [..., 2] (height, width) broadcast against the boxes."""
    corner = sizes.flip(-1).to(boxes.dtype)
    return boxes.clamp(min=0).minimum(torch.cat([corner, corner], dim=-1))


def encode(boxes: Tensor, references: Tensor, weights: tuple[float, float] = (1, 1)) -> Tensor:
    """The deltas `dx dy dw dh` that turn `references` into `boxes`, finite even for empty or inverted ones.

    `weights` multiply the shift and the log growth.
    """
    size = sides(references).clamp(min=_TINY)
    shift = (centres(boxes) - centres(references)) / size
    growth = (sides(boxes).clamp(min=_TINY) / size).log()
    return torch.cat([shift * weights[0], growth * weights[1]], dim=-1)


def decode(deltas: Tensor, references: Tensor, weights: tuple[float, float] = (1, 1)) -> Tensor:
    """The inverse of `encode`, with the growth capped."""
    deltas, size = deltas.float(), sides(references)
    centre = centres(references) + deltas[..., :2] / weights[0] * size
    half = (deltas[..., 2:] / weights[1]).clamp(max=MAX_LOG_GROWTH).exp() * size / 2
    return torch.cat([centre - half, centre + half], dim=-1)


def bin_centres(boxes: Tensor, bins: int) -> tuple[Tensor, Tensor]:
    """Where a grid of bins x bins over each of [N, 4] boxes has its centres: x [N, 1, bins] and y [N, bins, 1]."""
    steps = (torch.arange(bins, device=boxes.device) + 0.5) / bins
    x, y = (boxes[:, :2, None] + sides(boxes)[:, :, None] * steps).unbind(1)
    return x[:, None, :], y[:, :, None]
