"""RoIAlign on a pyramid, NMS and proposals in standard ONNX operators, for one image.

They take float32, and give what `upsnet/operators/` and `upsnet/nms/` give, whose docstrings state the rules.
Shapes: L levels, A anchors a cell, H x W cells, C channels, R or N boxes.
"""

from collections.abc import Callable, Sequence

import numpy as np

from upsnet.export.graph import FLOAT, INT32, INT64, Value
from upsnet.operators.boxes import MAX_LOG_GROWTH
from upsnet.operators.roi_pooling import SIDE_IN_CELLS

DOMAIN = "upsnet"
MAX_TOP_K, MAX_NMS_BOXES = 3839, 5000  # TensorRT's limits
_GATHERED_AT_ONCE = 1 << 18  # values, so that they stay in the cache
_UNUSED = -1e30  # a score below all real ones


def roi_align(
    boxes: Value, *levels: Value, strides: Sequence[int], channels: int, size: int, inclusive: bool
) -> list[Value]:
    """Crop [R, 4] boxes to [R, C, size, size], each from the one of the [1, C, H, W] levels that suits its area.

    A bin is a weighted sum of 16 cells. Gathering those from one table of all levels, all channels at once, takes a
    third of the time of ONNX Runtime's RoiAlign.
    """
    graph, sides = boxes.graph, boxes[:, 2:] - boxes[:, :2]
    least_areas = [-np.inf] + [(SIDE_IN_CELLS * stride) ** 2 for stride in strides[1:]]
    level = ((sides[:, :1] * sides[:, 1:]) >= least_areas).to(INT64).reduce("Sum", 1).maximum(1) - 1
    table = graph.concat([features.reshape(channels, -1).permute(1, 0) for features in levels])
    heights, widths = (graph.vector(*(features.size(axis) for features in levels)) for axis in (2, 3))
    first_cell = (heights * widths).op("CumSum", 0, exclusive=1)[level][:, None, None]
    height, width, stride = heights[level], widths[level], graph.constant(strides, FLOAT)[level][:, None]
    boxes = (boxes - [0, 0, 1, 1]) / stride if inclusive else boxes / stride - 0.5
    rows, row_weights = _taps(boxes[:, 1], boxes[:, 3], height, size, inclusive, np.repeat(range(4), 4))
    columns, column_weights = _taps(boxes[:, 0], boxes[:, 2], width, size, inclusive, np.tile(range(4), 4))
    cells = (first_cell + rows * width[:, None, None]).to(INT32)[:, :, None] + columns.to(INT32)[:, None]
    weights = row_weights[:, :, None] * column_weights[:, None]

    bins, at_once = boxes.size(0) * size**2, max(1, _GATHERED_AT_ONCE // (16 * channels))
    steps = (bins + (at_once - 1)) / at_once
    cells, weights = (
        each.reshape(-1).padded(16 * (steps * at_once - bins)).reshape(-1, at_once, 16) for each in (cells, weights)
    )
    (crops,) = graph.loop(steps, lambda step: [weights[step][:, None] @ table[cells[step]]])
    return [crops.reshape(-1, channels)[:bins].reshape(-1, size, size, channels).permute(0, 3, 1, 2)]


def _taps(low: Value, high: Value, length: Value, size: int, inclusive: bool, order: np.ndarray) -> tuple[Value, Value]:
    """Return the cells that each bin of [R] boxes reads along one axis, and their weights: [R, size, len(order)]."""
    graph, last = low.graph, (length - 1).to(FLOAT)[:, None]
    extent = (high - low).maximum(1) if inclusive else high - low
    position = low[:, None] + (extent / size)[:, None] * ((np.arange(2 * size) + 0.5) / 2)  # two samples a bin
    share = ((position >= -1) & (position <= last + 1)).to(FLOAT) / 2
    position = position.where(position > 0, 0).minimum(last)
    before = position.op("Floor")
    pairs = (before, (before + 1).minimum(last)), ((1 - (position - before)) * share, (position - before) * share)
    cells, weights = (graph.concat([each.reshape(0, size, 2) for each in pair], 2)[:, :, order] for pair in pairs)
    return cells.to(INT64), weights


def nms(
    boxes: Value, scores: Value, min_score: Value, *, candidates: int, iou_threshold: float, limit: int
) -> list[Value]:
    """Suppress [candidates, 4] boxes above `min_score`. Return the kept indices [limit], zero-padded, and their count.

    Of more candidates than TensorRT takes, only the best `MAX_TOP_K` are looked at, unless `limit` asks for more.
    """
    usable = (scores > min_score) & _is_finite(scores) & _is_finite(boxes, axis=1)
    scores, order = scores.where(usable, _UNUSED), None
    if candidates > MAX_NMS_BOXES and limit <= MAX_TOP_K:
        scores, order = scores.top(MAX_TOP_K)
        boxes, candidates = boxes[order], MAX_TOP_K
    settings = [limit], [iou_threshold], [_UNUSED / 2]
    kept = boxes.reshape(1, candidates, 4).op("NonMaxSuppression", scores[None, None], *settings)[:, 2]
    count = kept.size(0)
    return [(kept if order is None else order[kept]).padded(limit - count), count]


def pyramid_proposal(
    anchor_shapes: Value,
    image_sizes: Value,
    *maps: Value,
    strides: Sequence[int],
    anchors: int,
    pre_nms: int,
    post_nms: int,
    iou_threshold: float,
    min_size: float,
) -> list[Value]:
    """Return boxes [1, post_nms, 4], their logits and their count [1]. `maps` are the levels' logits, then deltas."""
    graph, levels = anchor_shapes.graph, len(strides)
    found = [
        _candidates(maps[level], maps[levels + level], anchor_shapes[level], stride, anchors, pre_nms)
        for level, stride in enumerate(strides)
    ]
    boxes, scores, finite = (graph.concat(column) for column in zip(*found, strict=True))
    boxes = boxes.maximum(0).minimum(image_sizes[0][[1, 0, 1, 0]])
    usable = finite & ((boxes[:, 2:] - boxes[:, :2]).reduce("Min", 1) > min_size)
    # Each level is one of NMS's images. It ranks by place, not by logit, so that every runtime breaks ties alike.
    ranks = usable.to(FLOAT).reshape(levels, 1, pre_nms) * np.linspace(1, 0.5, pre_nms)
    kept = boxes.reshape(levels, pre_nms, 4).op("NonMaxSuppression", ranks, [pre_nms], [iou_threshold], [0.25])
    kept = kept[:, 0] * pre_nms + kept[:, 2]
    scores, order = scores[kept].padded(post_nms, _UNUSED).top(post_nms)
    filled = scores > _UNUSED
    boxes = boxes[kept.padded(post_nms)[order]].where(filled[:, None], 0)
    return [boxes[None], scores.where(filled, 0)[None], filled.to(INT64).reduce("Sum")[None]]


def _candidates(
    logits: Value, deltas: Value, shapes: Value, stride: int, anchors: int, count: int
) -> tuple[Value, Value, Value]:
    """Decode a level's best anchors into unclipped boxes [count, 4], logits, and whether each is real and finite."""
    graph, width = logits.graph, logits.size(3)
    flat = logits.permute(0, 2, 3, 1).reshape(-1)
    scores, order = flat.padded(count, _UNUSED).top(count)  # padded, as a small level has fewer anchors
    order = order.minimum(flat.size(0) - 1)
    deltas = deltas.permute(0, 2, 3, 1).reshape(-1, 4)[order]
    cell, sides = (order / anchors)[:, None], shapes[order % anchors]
    centres = (graph.concat([cell % width, cell / width], 1).to(FLOAT) + 0.5) * stride + deltas[:, :2] * sides
    half = 0.5 * deltas[:, 2:].minimum(MAX_LOG_GROWTH).op("Exp") * sides
    boxes = graph.concat([centres - half, centres + half], 1)
    return boxes, scores, (scores > _UNUSED) & _is_finite(graph.concat([scores[:, None], deltas, boxes], 1), axis=1)


def _is_finite(values: Value, axis: int | None = None) -> Value:
    """Test whether each value is finite, or whether all along an axis are."""
    finite = values.op("Abs") < np.inf
    return finite if axis is None else finite.to(FLOAT).reduce("Min", axis) > 0


OPERATORS: dict[str, Callable[..., list[Value]]] = {
    operator.__name__: operator for operator in (roi_align, nms, pyramid_proposal)
}
