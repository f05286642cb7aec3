"""Reading a map at continuous positions. Pixel `i` spans `i` to `i + 1`, and the border repeats beyond the map."""

from collections.abc import Callable

import torch
from torch import Tensor


def bilinear(read: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor, height: int, width: int) -> Tensor:
    """Interpolate `read(row, column)` at positions that broadcast together, so that the map need not exist whole."""
    left, right, across = neighbours(x, width)
    top, bottom, down = neighbours(y, height)
    return (
        read(top, left).lerp(read(top, right), across).lerp(read(bottom, left).lerp(read(bottom, right), across), down)
    )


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
