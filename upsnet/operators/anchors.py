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
    centres = torch.arange(max(map(max, grids)), dtype=torch.float32, device="cpu") + 0.5
    centres = (centres * centres.new_tensor(strides)[:, None]).to(shapes.device, non_blocking=True)
    # [L, cells, A, 4]: each level's corners along its diagonal. An anchor has the x of one cell and the y of another.
    diagonals = centres[:, :, None, None] + torch.cat([-shapes, shapes], dim=-1)[:, None] / 2
    is_x = torch.tensor([True, False] * 2).to(shapes.device, non_blocking=True)
    pairs = zip(diagonals, grids, strict=True)
    return torch.cat([own[:width].where(is_x, own[:height, None]).flatten(0, 2) for own, (height, width) in pairs])
