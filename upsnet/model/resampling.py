"""Reading a map at continuous positions. Pixel `i` spans `i` to `i + 1`, and the border repeats beyond the map."""

from collections.abc import Callable

import torch
from torch import Tensor


def bilinear(read: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor, height: int, width: int) -> Tensor:
    """Interpolate at positions of equal rank that broadcast together, so that the map need not exist whole.

    `read(rows, columns)` is called once, with indices [2, 1, ...] and [1, 2, ...] of the four neighbours.
    """
    *columns, across = neighbours(x, width)
    *rows, down = neighbours(y, height)
    left, right = read(torch.stack(rows)[:, None], torch.stack(columns)[None]).unbind(1)
    top, bottom = left.lerp(right, across)
    return top.lerp(bottom, down)


def nearest(values: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """The pixels of an [H, W] map that hold positions that broadcast together."""
    return values[y.long().clamp(0, values.shape[0] - 1), x.long().clamp(0, values.shape[1] - 1)]


def nearest_pixels(old: int, new: int, device: torch.device) -> Tensor:
    """int64 [new]: the pixel that holds each one's centre, once an axis has been resized."""
    return torch.arange(old, 2 * new * old, 2 * old, device=device) // (2 * new)


def neighbours(position: Tensor, length: int) -> tuple[Tensor, Tensor, Tensor]:
    position = (position - 0.5).clamp(0, length - 1)
    low = position.long().clamp(0, length - 1)  # NaN converts to any integer
    return low, (low + 1).clamp(max=length - 1), position - low
