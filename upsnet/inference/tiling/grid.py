"""Where the tiles of a large input lie. Positions are in the pixels of the resized image."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, product
from typing import Self

import numpy as np

from upsnet.structures.arrays import Size, Window
from upsnet.structures.outputs import SEMANTIC_STRIDE


@dataclass(frozen=True)
class Tiling:
    """A grid of overlapping tiles that covers an input. Each starts on a cell of the semantic logits."""

    side: int
    rows: tuple[slice, ...]
    columns: tuple[slice, ...]

    @classmethod
    def over(cls, size: Size, side: int, overlap: float) -> Self:
        """Return the fewest evenly spread tiles that share at least the fraction `overlap` of their `side`."""
        side += -side % SEMANTIC_STRIDE
        return cls(side, _spread(size[0], side, overlap), _spread(size[1], side, overlap))

    @property
    def size(self) -> Size:
        return self.rows[-1].stop, self.columns[-1].stop

    @cached_property
    def places(self) -> list[tuple[int, int]]:
        """Each tile's row and column. The order runs along the shorter side, so that few tiles wait for a neighbour."""
        places = product(range(len(self.rows)), range(len(self.columns)))
        return sorted(places, key=lambda place: place[len(self.columns) > len(self.rows)])

    @cached_property
    def windows(self) -> list[Window]:
        return [(self.rows[row], self.columns[column]) for row, column in self.places]

    def later_neighbours(self) -> list[tuple[int, int]]:
        """Return the numbers of each two tiles that overlap, the lower first."""
        numbers = {place: number for number, place in enumerate(self.places)}
        rows, columns = _overlapping(self.rows), _overlapping(self.columns)
        pairs = ((own, numbers[other]) for (r, c), own in numbers.items() for other in product(rows[r], columns[c]))
        return [(own, other) for own, other in pairs if own < other]

    def boxes(self) -> np.ndarray:
        """Return the tiles as float32 [T, 4] boxes."""
        return np.array([[x.start, y.start, x.stop, y.stop] for y, x in self.windows], np.float32)

    def owners(self, boxes: np.ndarray) -> np.ndarray:
        """Return the tile [N] that the centre of each of [N, 4] boxes belongs to. Two tiles halve their overlap."""
        numbers = np.empty((len(self.rows), len(self.columns)), np.int64)
        numbers[tuple(np.transpose(self.places))] = range(len(self.places))
        column, row = (
            np.searchsorted([(a.stop + b.start) / 2 for a, b in pairwise(spans)], centres)
            for centres, spans in zip((boxes[:, :2] + boxes[:, 2:]).T / 2, (self.columns, self.rows), strict=True)
        )
        return numbers[row, column]


def _spread(length: int, side: int, overlap: float) -> tuple[slice, ...]:
    if length <= side:
        return (slice(0, length),)
    last = math.ceil((length - side) / SEMANTIC_STRIDE)  # in cells, as is the step
    steps = math.ceil(last / max(1, int(side * (1 - overlap) / SEMANTIC_STRIDE)))
    starts = (SEMANTIC_STRIDE * (last * index // steps) for index in range(steps + 1))
    return tuple(slice(start, min(start + side, length)) for start in starts)


def _overlapping(spans: tuple[slice, ...]) -> list[list[int]]:
    return [[n for n, other in enumerate(spans) if other.start < own.stop and own.start < other.stop] for own in spans]
