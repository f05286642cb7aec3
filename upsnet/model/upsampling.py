"""Semantic logits, which have a cell for every 4x4 input pixels, at the pixels that the panoptic head labels.

Shapes: K channels, h x w cells, H x W pixels.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from upsnet.model.outputs import Size, TopLogits, Window
from upsnet.model.resampling import neighbours
from upsnet.model.upsnet.geometry import SEMANTIC_STRIDE
from upsnet.structures.categories import VOID

_BAND_VALUES = 1 << 22  # logits that `InputPixels` upsamples at a time
_BLOCK_PIXELS, _BLOCK_CELLS = 512, 256  # the longest side of a block
_FEW_CHANNELS = 8  # up to which it takes longer to rule some out than to resample all


class Peak(NamedTuple):
    """The strongest of some channels at each pixel. Over no channels it is minus infinity."""

    logit: Tensor  # float32 [H, W]
    channel: Tensor  # int64 [H, W], counted from the first of those channels

    @classmethod
    def of_nothing(cls, size: Size, device: torch.device) -> Self:
        return cls(*(torch.full((), value, device=device).expand(size) for value in (-torch.inf, VOID)))


class Taps(NamedTuple):
    """Linear interpolation along one axis: each position lies `weight` of the way from element `low` to `high`."""

    low: Tensor
    high: Tensor
    weight: Tensor

    @classmethod
    def at(cls, positions: Tensor, length: int) -> Self:
        low, high, weight = neighbours(positions, length)
        return cls(low, high, weight.float())

    @classmethod
    def cropped(cls, pixels: slice, step: float, length: int, device: torch.device) -> tuple[slice, Self]:
        """The elements that a range of pixels reads, at `step` elements a pixel, and the taps into those alone."""
        taps = cls.at((torch.arange(pixels.start, pixels.stop, dtype=torch.float64) + 0.5) * step, length)
        first, last = int(taps.low[0]), int(taps.high[-1])
        moved = (part.to(device, non_blocking=True) for part in (taps.low - first, taps.high - first, taps.weight))
        return slice(first, last + 1), cls(*moved)

    def part(self, positions: slice) -> Self:
        return type(self)(self.low[positions], self.high[positions], self.weight[positions])

    def across(self, values: Tensor) -> Tensor:
        return values.index_select(-1, self.low).lerp_(values.index_select(-1, self.high), self.weight)

    def down(self, values: Tensor) -> Tensor:
        return values.index_select(-2, self.low).lerp_(values.index_select(-2, self.high), self.weight[:, None])


class InputPixels:
    """[K, h, w] logits on the whole input of the network, as the published model has them."""

    def __init__(self, semantic: Tensor, size: Size) -> None:
        self.window = slice(0, size[0]), slice(0, size[1])
        self._semantic, self._size = semantic, size
        self._whole = cache(lambda channel: _upsampled(semantic[channel, None].contiguous()[None])[0])

    def peak(self, channels: slice) -> Peak:
        logits = self._semantic[channels]
        count, height, width = logits.shape
        if not count:
            return Peak.of_nothing(self._size, logits.device)
        rows = max(8, _BAND_VALUES // (count * width * SEMANTIC_STRIDE**2))
        bands = []
        for top in range(0, height, rows):
            margin = min(top, 1)
            band = logits[None, :, top - margin : top + rows + 1].contiguous(memory_format=torch.channels_last)
            band = _upsampled(band).permute(1, 2, 0)
            bands.append(band[margin * SEMANTIC_STRIDE : (margin + rows) * SEMANTIC_STRIDE].max(2))
        return Peak(*(torch.cat(parts)[self.window] for parts in zip(*bands, strict=True)))

    def read(self, channel: int, part: Window) -> Tensor:
        return self._whole(channel)[part]


class OutputBlock:
    """Logits on one `window` of an output of any size. `steps` are the cells in a pixel, down and across."""

    def __init__(self, semantic: Tensor | TopLogits, window: Window, steps: tuple[float, float]) -> None:
        self.window = window
        (rows, self._down), (columns, across) = (
            Taps.cropped(*axis, semantic.device) for axis in zip(window, steps, semantic.shape[1:], strict=True)
        )
        cells = semantic[:, rows, columns].float() if isinstance(semantic, Tensor) else semantic.dense((rows, columns))
        self._cells = cells
        self._widened = cache(lambda channel: across.across(cells[channel].contiguous()))
        self._size = len(self._down.low), len(across.low)

    @classmethod
    def cover(cls, semantic: Tensor | TopLogits, size: Size, output: Size) -> Iterator[Self]:
        """The blocks of an `output` that spans an input of `size`."""
        down, across = (seen / shown / SEMANTIC_STRIDE for seen, shown in zip(size, output, strict=True))
        side = max(1, min(_BLOCK_PIXELS, int(_BLOCK_CELLS / max(down, across))))
        for rows in spans(output[0], side):
            for columns in spans(output[1], side):
                yield cls(semantic, (rows, columns), (down, across))

    def peak(self, channels: slice) -> Peak:
        numbers, contenders = range(len(self._cells))[channels], _contenders(self._cells[channels])
        if not contenders:
            return Peak.of_nothing(self._size, self._cells.device)
        best = self._down.down(self._widened(numbers[contenders[0]]))
        winner = torch.full_like(best, contenders[0], dtype=torch.long)
        for channel in contenders[1:]:
            logit = self._down.down(self._widened(numbers[channel]))
            winner.masked_fill_(logit > best, channel)
            best.clamp_(min=logit)
        return Peak(best, winner)

    def read(self, channel: int, part: Window) -> Tensor:
        return self._down.part(part[0]).down(self._widened(channel)[:, part[1]])


def spans(length: int, step: int) -> Iterator[slice]:
    """Consecutive ranges of at most `step` that cover `length`."""
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def _upsampled(logits: Tensor) -> Tensor:
    return F.interpolate(logits, scale_factor=float(SEMANTIC_STRIDE), mode="bilinear")[0]


def _contenders(cells: Tensor) -> list[int]:
    """The channels of [K, h, w] that can be the strongest somewhere. A pixel's value lies between its four cells'."""
    if len(cells) <= _FEW_CHANNELS:
        return list(range(len(cells)))
    most, least = (sign * F.max_pool2d(sign * cells, 2, stride=1, padding=1) for sign in (1, -1))
    is_beaten = (most < least.amax(0)).flatten(1).all(1)
    return is_beaten.logical_not().nonzero()[:, 0].tolist()
