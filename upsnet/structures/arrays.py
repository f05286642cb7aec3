"""Helpers for code that takes either NumPy arrays or torch tensors, and that must run where torch is not installed."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

Array: TypeAlias = Any  # a NumPy array, or a tensor on any device
Size = tuple[int, int]  # height and width
Window = tuple[slice, slice]  # rows and columns


def namespace(array: Array) -> Any:
    """Return `numpy` or `torch`, whichever the array belongs to."""
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def to_numpy(array: Array) -> np.ndarray:
    """Return the array in the host's memory. One that is there already is not copied."""
    return array if isinstance(array, np.ndarray) else array.numpy(force=True)


def beside(array: Array, values: np.ndarray) -> Array:
    """Return NumPy values in the library and on the device of `array`. A GPU does not wait for the copy."""
    if isinstance(array, np.ndarray):
        return values
    return namespace(array).from_numpy(values).to(array.device, non_blocking=True)


def cast(array: Array, dtype: str) -> Array:
    """Convert the array to a type such as "float32", unless it has that type."""
    if isinstance(array, np.ndarray):
        return array.astype(dtype, copy=False)
    return array.to(getattr(namespace(array), dtype))


def contiguous(array: Array) -> Array:
    """Return the array in row-major order with no gaps."""
    return np.ascontiguousarray(array) if isinstance(array, np.ndarray) else array.contiguous()


def take(array: Array, index: Array, axis: int = 0) -> Array:
    """Select the entries `index` [N] along an axis. Both libraries do this quicker than indexing."""
    return array.take(index, axis) if isinstance(array, np.ndarray) else array.index_select(axis, index)


def spans(length: int, step: int) -> list[slice]:
    """Cut `length` into consecutive ranges of at most `step`."""
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def padded_size(size: Sequence[int], multiple: int) -> Size:
    """Round a (height, width) up to a multiple."""
    return size[0] + -size[0] % multiple, size[1] + -size[1] % multiple


def nearest_pixels(old: int, new: int) -> np.ndarray:
    """Return int64 [new]: the old pixel under the centre of each new one, along an axis that is resized."""
    return (2 * np.arange(new) + 1) * old // (2 * new)


class Taps(NamedTuple):
    """Linear interpolation along one axis: each position lies `weight` of the way from element `low` to `high`."""

    low: Array
    high: Array
    weight: Array

    @classmethod
    def at(cls, positions: Array, length: int) -> Self:
        """Read an axis at continuous positions. Element `i` spans `i` to `i + 1`, and the border repeats beyond."""
        positions = (positions - 0.5).clip(0, length - 1)
        low = cast(positions, "int64").clip(0, length - 1)  # NaN converts to any integer
        return cls(low, (low + 1).clip(max=length - 1), cast(positions - low, "float32"))

    @classmethod
    def cropped(cls, pixels: slice, step: float, length: int) -> tuple[slice, Self]:
        """Return the elements that a range of pixels reads at `step` elements a pixel, and NumPy taps into those."""
        low, high, weight = cls.at((np.arange(pixels.start, pixels.stop) + 0.5) * step, length)
        return slice(int(low[0]), int(high[-1]) + 1), cls(low - low[0], high - low[0], weight)

    def beside(self, array: Array) -> Self:
        return type(self)(*(beside(array, part) for part in self))

    def part(self, positions: slice) -> Self:
        return type(self)(*(part[positions] for part in self))

    def across(self, values: Array) -> Array:
        """Interpolate float32 values along their last axis."""
        return self._along(values, -1, self.weight)

    def down(self, values: Array) -> Array:
        """Interpolate float32 values along their last axis but one."""
        return self._along(values, -2, self.weight[:, None])

    def _along(self, values: Array, axis: int, weight: Array) -> Array:
        low, result = take(values, self.low, axis), take(values, self.high, axis)
        result -= low
        result *= weight
        result += low
        return result
