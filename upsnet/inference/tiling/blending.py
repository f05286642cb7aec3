"""One map of semantic logits from those of overlapping tiles. Shapes: K channels, h x w cells."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from upsnet.inference.tiling.grid import Tiling
from upsnet.structures.arrays import Array
from upsnet.structures.outputs import SEMANTIC_STRIDE, TopLogits, semantic_grid

_HUGE_VALUES = 1 << 24  # in a map
_TOP_CHANNELS = 6  # each takes the room of two in float16


class Blend:
    """The weighted mean of the tiles' logits. A tile's weight falls toward its edges, where it lacks context.

    The map is cut into blocks where tiles start. Tiles come in order, so each completes the block at its own corner,
    and only unfinished blocks are held in full. With `may_thin`, a huge map is kept in float16, and as `TopLogits`
    where that is smaller.
    """

    def __init__(self, tiling: Tiling, channels: int, *, may_thin: bool) -> None:
        grid = semantic_grid(tiling.size)
        self._places = iter(tiling.places)
        self._rows, self._columns = _Axis(tiling.rows), _Axis(tiling.columns)
        self._unfinished: dict[tuple[int, int], np.ndarray] = {}
        self.logits: Array  # [K, h, w], or `TopLogits`
        thins = may_thin and channels * grid[0] * grid[1] > _HUGE_VALUES
        if thins and channels > 2 * _TOP_CHANNELS:
            shape = _TOP_CHANNELS, *grid
            self.logits = TopLogits(np.empty(shape, np.float16), np.empty(shape, np.int16), channels)
        else:
            self.logits = np.empty((channels, *grid), np.float16 if thins else np.float32)

    def add(self, logits: np.ndarray) -> None:
        """Take the next tile's [K, h, w] logits, which may be padded."""
        row, column = next(self._places)
        down, across = self._rows.weights[row], self._columns.weights[column]
        weighted = logits[:, : len(down), : len(across)] * (down[:, None] * across)
        for (r, rows), (c, columns) in product(self._rows.parts(row), self._columns.parts(column)):
            if (r, c) not in self._unfinished:
                self._unfinished[r, c] = np.zeros((len(logits), self._rows.side(r), self._columns.side(c)), np.float32)
            part = weighted[:, rows, columns]
            self._unfinished[r, c][:, : part.shape[1], : part.shape[2]] += part
        block, window = self._unfinished.pop((row, column)), (self._rows.block(row), self._columns.block(column))
        if isinstance(self.logits, np.ndarray):
            self.logits[:, *window] = block
        else:
            strongest = np.argsort(-block, axis=0)[:_TOP_CHANNELS]
            self.logits.channels[:, *window] = strongest
            self.logits.values[:, *window] = np.take_along_axis(block, strongest, 0)


class _Axis:
    """The tiles along one side, in cells."""

    def __init__(self, spans: tuple[slice, ...]) -> None:
        self._tiles = [slice(span.start // SEMANTIC_STRIDE, -(-span.stop // SEMANTIC_STRIDE)) for span in spans]
        self._cuts = [*(tile.start for tile in self._tiles), self._tiles[-1].stop]
        total, ramps = np.zeros(self._cuts[-1]), []
        for tile in self._tiles:
            inward = np.arange(tile.stop - tile.start) + 0.5
            ramps.append(np.minimum(inward, inward[::-1]) ** 2)
            total[tile] += ramps[-1]
        self.weights = [(ramp / total[tile]).astype(np.float32) for ramp, tile in zip(ramps, self._tiles, strict=True)]

    def block(self, index: int) -> slice:
        return slice(self._cuts[index], self._cuts[index + 1])

    def side(self, index: int) -> int:
        return self._cuts[index + 1] - self._cuts[index]

    def parts(self, index: int) -> Iterator[tuple[int, slice]]:
        """Return the blocks that a tile reaches, and its own cells in each."""
        tile = self._tiles[index]
        for block in range(index, len(self._tiles)):
            if self._cuts[block] >= tile.stop:
                return
            yield block, slice(self._cuts[block] - tile.start, self._cuts[block + 1] - tile.start)
