"""Reading maps bilinearly in boxes, in standard ONNX operators, for one image.

ONNX Runtime's RoiAlign and GridSample work out one value at a time. Here each box gathers the rows and columns that it
reads, once each, and two matrix products interpolate. Boxes of like size go together, a few at a time, so that little
is padding and what was gathered stays in the cache.

Shapes: R boxes, of which n go together; S samples, B bins and T taps along an axis; H x W cells with C channels.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from upsnet.export.graph import FLOAT, INT32, INT64, Value
from upsnet.operators.roi_pooling import SIDE_IN_CELLS

_MOST_GATHERED, _MOST_BOXES = 1 << 21, 32  # values and boxes at a time
_SIZE_CLASSES = 8  # along each axis


class _Taps(NamedTuple):
    """The cells that boxes read along one axis, without those that lie between their samples and so are skipped."""

    places: Value  # float32 [R, S]: where each sample lies among the taps
    skips: Value  # float32 [R, S]: the cells that are skipped just before it
    last: Value  # float32 [R, 1]: the map's last cell
    shares: Value | None  # float32 [R, S]: each sample's weight in its bin, if a bin has two

    @classmethod
    def at(cls, positions: Value, last: Value, shares: Value | None = None) -> "_Taps":
        """Find the taps of rising [R, S] positions, which are counted in cells. Beyond the map, its border repeats."""
        positions = positions.where(positions > 0, 0).minimum(last)
        before = positions.op("Floor")
        steps = before - before[:, :-1].op("Pad", [0, 1, 0, 0])
        taken = steps.maximum(0).minimum(2)[:, 1:].op("Pad", [0, 1, 0, 0])
        return cls(taken.op("CumSum", 1) + (positions - before), steps - taken, last, shares)

    @property
    def counts(self) -> Value:
        """The number of each box's taps, as int64 [R]."""
        return self.places[:, -1].op("Ceil").to(INT64) + 1

    def of(self, rows: Value, count: Value) -> tuple[Value, Value]:
        """Return the int32 cells [n, T] of the boxes `rows`, with T = `count`, and their weights [n, B, T]."""
        taps = rows.graph.arange(count).to(FLOAT)
        beyond = self.places[rows][:, :, None] - taps
        cells = taps + (self.skips[rows][:, None] @ (beyond < 1).to(FLOAT))[:, 0]
        weights = (1 - beyond.op("Abs")).op("Relu")
        if self.shares is not None:
            weights = (weights * self.shares[rows][:, :, None]).reshape(0, -1, 2, count).reduce("Sum", 2)
        return cells.minimum(self.last[rows]).to(INT32), weights


def roi_align(
    boxes: Value, *levels: Value, strides: Sequence[int], channels: int, size: int, inclusive: bool
) -> list[Value]:
    """Crop [R, 4] boxes to [R, C, size, size], each from the one of the [1, C, H, W] levels that suits its area."""
    graph, sides = boxes.graph, boxes[:, 2:] - boxes[:, :2]
    least_areas = [-np.inf] + [(SIDE_IN_CELLS * stride) ** 2 for stride in strides[1:]]
    level = ((sides[:, :1] * sides[:, 1:]) >= least_areas).to(INT64).reduce("Sum", 1).maximum(1) - 1
    table = graph.concat([features.reshape(channels, -1).permute(1, 0) for features in levels])
    heights, widths = (graph.vector(*(features.size(axis) for features in levels)) for axis in (2, 3))
    first_cell = (heights * widths).op("CumSum", 0, exclusive=1).to(INT32)[level][:, None]
    height, width = (lengths.to(INT32)[level][:, None] for lengths in (heights, widths))
    stride = graph.constant(strides, FLOAT)[level][:, None]
    boxes = (boxes - [0, 0, 1, 1]) / stride if inclusive else boxes / stride - 0.5

    def taps(low: Value, high: Value, length: Value) -> _Taps:
        extent, last = (high - low).maximum(1) if inclusive else high - low, (length - 1).to(FLOAT)
        positions = low + extent / size * ((np.arange(2 * size) + 0.5) / 2)
        return _Taps.at(positions, last, ((positions >= -1) & (positions <= last + 1)).to(FLOAT) / 2)

    def crop(own: Value, rows: Value, down: Value, columns: Value, across: Value) -> Value:
        window = table[(first_cell[own] + rows * width[own])[:, :, None] + columns[:, None]]
        return across[:, None] @ (down @ window.reshape(0, 0, -1)).reshape(0, 0, -1, channels)

    y, x = taps(boxes[:, 1:2], boxes[:, 3:], height), taps(boxes[:, :1], boxes[:, 2:3], width)
    return [_in_groups(crop, y, x, 2 * size, channels).reshape(-1, size, size, channels).permute(0, 3, 1, 2)]


def read_frames(frames: Value, *maps: Value, channels: Sequence[int], grid: int) -> list[Value]:
    """Do what the dynamic mask head's `read_frames` does."""
    steps = (np.arange(grid) + 0.5) / grid
    y, x = (frames[:, axis : axis + 1] + (frames[:, axis + 2] - frames[:, axis])[:, None] * steps for axis in (1, 0))
    return [_read(values, count, y, x, grid) for values, count in zip(maps, channels, strict=True)]


def _read(values: Value, channels: int, y: Value, x: Value, grid: int) -> Value:
    """Read a [1, C, H, W] map of few channels at the [R, G] fractions `y` and `x` of its sides, as [R, C, G x G]."""
    graph, planes, width = values.graph, values.reshape(channels, -1), values.size(3).to(INT32)

    def taps(fractions: Value, axis: int) -> _Taps:
        length = values.size(axis).to(FLOAT)
        return _Taps.at(fractions * length - 0.5, (length - 1).op("Expand", graph.vector(y.size(0), 1)))

    def crop(own: Value, rows: Value, down: Value, columns: Value, across: Value) -> Value:
        cells = ((rows * width)[:, :, None] + columns[:, None]).reshape(1, -1).op("Expand", [channels, 1])
        window = planes.op("GatherElements", cells, axis=1).reshape(channels, -1, rows.size(1), columns.size(1))
        return (down @ window @ across.permute(0, 2, 1)).permute(1, 0, 2, 3)

    return _in_groups(crop, taps(y, 2), taps(x, 3), grid, channels).reshape(-1, channels, grid * grid)


def _in_groups(crop: Callable[..., Value], y: _Taps, x: _Taps, samples: int, channels: int) -> Value:
    """Return [R, values]: what `crop` gives for each box.

    It takes the numbers [n] of some boxes, and then what `_Taps.of` gives for them, down and across.
    """
    graph, most_taps, heights, widths = y.places.graph, 2 * samples + 1, y.counts, x.counts
    together = max(1, min(_MOST_BOXES, _MOST_GATHERED // (channels * (2 * samples) ** 2)))
    down, across = ((counts - 1) * _SIZE_CLASSES / most_taps for counts in (heights, widths))
    is_in_class = (down * _SIZE_CLASSES + across).equals(np.arange(_SIZE_CLASSES**2)[:, None])
    order = is_in_class.op("NonZero")[1]  # a sort, for any number of boxes
    boxes = order.size(0)
    steps = (boxes + (together - 1)) / together
    together_now = (boxes + steps - 1) / steps
    groups = order[graph.arange(steps * together_now).minimum(boxes - 1)].reshape(steps, -1)

    def body(step: Value) -> list[Value]:
        own = groups[step]
        return [crop(own, *y.of(own, heights[own].reduce("Max")), *x.of(own, widths[own].reduce("Max")))]

    (crops,) = graph.loop(steps, body)
    return crops.reshape(steps * together_now, -1)[order.op("ScatterElements", order, graph.arange(boxes))]
