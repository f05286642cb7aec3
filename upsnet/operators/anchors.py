"""Anchors of a feature pyramid with L levels and A anchors a cell."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_PUBLISHED_SCALE = 8


def anchor_shapes(sizes: Sequence[float], ratios: Sequence[float], rounded: bool = False) -> Tensor:
    """[L, A, 2]: width and height, for areas of `sizes` squared and `ratios` of height over width.

    `rounded` rounds the sides at an eighth of their length, as published checkpoints assume.
    """

    def shape(size: float, ratio: float) -> tuple[float, float]:
        if not rounded:
            return size / math.sqrt(ratio), size * math.sqrt(ratio)
        width = max(1, round(size / _PUBLISHED_SCALE / math.sqrt(ratio)))
        return width * _PUBLISHED_SCALE, max(1, round(width * ratio)) * _PUBLISHED_SCALE

    return torch.tensor([[shape(size, ratio) for ratio in ratios] for size in sizes], dtype=torch.float32)


def grid_anchors(shapes: Tensor, grids: Sequence[tuple[int, int]], strides: Sequence[int]) -> Tensor:
    """[anchors, 4] for levels of (height, width) cells, ordered by level, row, column and shape."""
    levels = []
    for shape, (height, width), stride in zip(shapes, grids, strides, strict=True):
        x, y = ((torch.arange(cells, device=shapes.device) + 0.5) * stride for cells in (width, height))
        centre = torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=-1)[:, :, None]
        levels.append(torch.cat([centre - shape / 2, centre + shape / 2], dim=-1).flatten(0, 2))
    return torch.cat(levels)
