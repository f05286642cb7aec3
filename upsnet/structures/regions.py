"""Measuring and relabelling id maps."""

from functools import cached_property

import numpy as np


class Regions:
    """The R distinct values of an id map [H, W], in ascending order.

    The map is held as runs of equal pixels within rows, so each question costs far less than a pass over the pixels,
    whatever the number of regions or the size of their ids.
    """

    def __init__(self, ids: np.ndarray) -> None:
        self.shape = ids.shape
        begins = np.ones(ids.shape, bool)
        np.not_equal(ids[:, 1:], ids[:, :-1], out=begins[:, 1:])
        self._starts = np.flatnonzero(begins)
        self._lengths = np.diff(self._starts, append=ids.size)
        self.values, self._region = np.unique(ids.ravel()[self._starts], return_inverse=True)

    @cached_property
    def areas(self) -> np.ndarray:
        """int64 [R], in pixels."""
        return np.bincount(self._region, self._lengths).astype(np.int64)

    @cached_property
    def boxes(self) -> np.ndarray:
        """float32 [R, 4], continuous `x1 y1 x2 y2`."""
        y, x = np.divmod(self._starts, self.shape[1])
        sides = np.zeros((4, len(self.values)), np.int64)
        sides[:2] = max(self.shape)
        np.minimum.at(sides[0], self._region, x)
        np.minimum.at(sides[1], self._region, y)
        np.maximum.at(sides[2], self._region, x + self._lengths)
        np.maximum.at(sides[3], self._region, y + 1)
        return np.ascontiguousarray(sides.T, np.float32)

    def sample(self, other: np.ndarray) -> np.ndarray:
        """Return [R]: what another map [H, W] holds at one pixel of each region."""
        pixels = np.zeros(len(self.values), np.int64)
        pixels[self._region] = self._starts
        return other.ravel()[pixels]

    def relabel(self, new_ids: np.ndarray) -> np.ndarray:
        """Return an int32 [H, W] map with `new_ids[r]` on the pixels of region r."""
        return np.repeat(new_ids.astype(np.int32)[self._region], self._lengths).reshape(self.shape)
