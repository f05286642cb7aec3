"""The panoptic head inside the graph. `model/upsnet/panoptic_head.py` states its formula.

The formula is applied as it stands, but to one block of pixels at a time and to the instances that reach into it. So
memory grows with the pixels plus the instances, and not with their product. Bilinear resizing is a product of matrices.

A channel is 0 for void, then a stuff class, then an instance. A vote is the stuff class that the semantic head gives a
pixel, or S for any thing.
Shapes: K classes of which S are stuff, D slots, N instances, H x W pixels of the grid that the head works on.
"""

from typing import NamedTuple

import numpy as np

from upsnet.config import ModelConfig, TestConfig
from upsnet.export.graph import BOOL, FLOAT, INT32, INT64, Value
from upsnet.export.operators import Size
from upsnet.structures.categories import Categories
from upsnet.structures.outputs import SEMANTIC_STRIDE, Detections

_BLOCK = (64, 128)  # rows and columns
_NEVER = -1e30  # a logit that cannot win; unlike minus infinity, it may be multiplied by 0
_EXACT_COUNT = 1 << 24  # float32 holds every whole number up to this


class _Spans(NamedTuple):
    """Where instances lie along one axis of the grid, as `Footprints.of` has it. Each value is float32 [N]."""

    start: Value
    stop: Value
    mask_stop: Value
    mask_origin: Value
    mask_extent: Value
    mask_size: int

    def take(self, rows: Value) -> "_Spans":
        return self._replace(**{name: getattr(self, name)[rows] for name in self._fields[:5]})

    def at(self, length: Value) -> tuple[Value, Value]:
        """Return whether each instance covers each pixel, and where that lies in its mask, as float32 [N, length].

        A pixel that the mask does not cover lies so far outside it that `_weights` gives it none.
        """
        pixel = self.start.graph.arange(length).to(FLOAT)
        start, stop, mask_stop, origin, extent = (column[:, None] for column in self[:5])
        position = ((pixel + 0.5 - origin) * (self.mask_size / extent) - 0.5).maximum(0).minimum(self.mask_size - 1)
        covered = (pixel >= start) & (pixel < stop)
        return covered.to(FLOAT), position.where(covered & (pixel < mask_stop), -1)


class _Instances(NamedTuple):
    """The instances that enter the argmax, and then a blank that covers nothing, so that there is always one."""

    found: Detections
    spans: list[_Spans]  # down and across
    is_real: Value  # bool [N + 1]


def fuse(
    semantic: Value,
    found: Detections | None,
    size: Size,
    original: Size,
    categories: Categories,
    model: ModelConfig,
    test: TestConfig,
) -> list[Value]:
    """Fuse stride-4 logits [K, ., .] with the detections on an input of `size`. A model without things has none.

    Returns int32 ids at the `original` size, and the category id and the score of each segment. Under
    `test.keep_overlaps`, the boxes and the mask logits of `Segmentation.things` follow.
    """
    graph, num_stuff, smooth = semantic.graph, categories.num_stuff, test.smooth_outlines
    grid, instances = original if smooth else size, None
    classes, scores = graph.constant(np.arange(num_stuff), INT64), graph.constant(np.ones(num_stuff))
    if found is not None:
        inclusive, mask_size = model.inclusive_boxes and not smooth, model.mask_head.mask_size
        spans = [_spans(found.boxes, axis, size[axis], grid[axis], inclusive, mask_size) for axis in (0, 1)]
        thresholds = test.thresholds(categories)
        is_kept = _apply_overlap_rule(
            found, spans, found.scores > found.scores.like(thresholds)[found.classes], grid, test
        )
        instances = _with_a_blank(found, spans, is_kept.nonzero())
        classes, scores = (
            graph.concat([of_stuff, of_things] if num_stuff else [of_things])
            for of_stuff, of_things in ((classes, instances.found.classes), (scores, instances.found.scores))
        )

    cells = _argmax(semantic, instances, size, grid, categories, model.learn_unlabelled, smooth)
    channels = classes.size(0) + 1
    votes = counts = _count(cells, channels, num_stuff + 1)
    if not smooth:
        y, x = ((2 * graph.arange(new) + 1) * old / (2 * new) for old, new in zip(size, original, strict=True))
        cells = cells.permute(1, 0)[x].permute(1, 0)[y]  # whole rows are gathered far quicker than single values
        counts = _count(cells, channels, num_stuff + 1)
    owner, areas = _yield_to_stuff(votes, counts.reduce("Sum", 1), num_stuff)
    present = (areas > 0) & ((classes >= num_stuff) | (areas >= test.stuff_area_limit))
    numbers = (present.to(INT64).op("CumSum", 0) * present.to(INT64)).op("Pad", [1, 0])
    id_of_cell = numbers[owner][:, None].op("Expand", [1, num_stuff + 1]).reshape(-1).to(INT32)
    category_ids, segments = graph.constant([category.id for category in categories]), present.nonzero()
    ids = id_of_cell.op("GatherElements", cells.reshape(-1)).reshape(*original)  # far quicker than Gather
    outputs = [ids, category_ids[classes][segments], scores[segments]]
    if instances and test.keep_overlaps:
        things = instances.found[present[num_stuff:].nonzero()]
        new, old = (graph.vector(width, height, width, height).to(FLOAT) for height, width in (original, size))
        outputs += [things.boxes * (new / old), things.mask_logits]
    return outputs


def _spans(boxes: Value, axis: int, side: Value, length: Value, inclusive: bool, mask_size: int) -> _Spans:
    """Lay boxes on one axis of a grid of `length`, which spans an input of `side`. Axis 0 runs down."""
    limit = length.to(FLOAT)
    low, high = (boxes[:, column - axis] * (limit / side.to(FLOAT)) for column in (1, 3))
    if inclusive:
        start, stop, mask_stop = low.op("Floor"), (high - 1).op("Round") + 1, (high - 1).op("Floor") + 1
    else:
        start = (low - 0.5).op("Ceil").minimum(((low + high) / 2).op("Floor"))
        stop = mask_stop = (high - 0.5).op("Ceil")
    start = start.maximum(0).minimum(limit - 1)
    stop, mask_stop = (end.maximum(start + 1).minimum(limit) for end in (stop, mask_stop))
    if inclusive:
        low, high = start, mask_stop
    return _Spans(start, stop, mask_stop, low, (high - low).maximum(1e-3), mask_size)


def _weights(positions: Value, cells: Value) -> Value:
    """Return the weights [..., cells] of linear interpolation at `positions` [..., 1] between float32 `cells`."""
    return (1 - (positions - cells).op("Abs")).op("Relu")


def _apply_overlap_rule(found: Detections, spans: list[_Spans], passes: Value, grid: Size, test: TestConfig) -> Value:
    """Keep those of `passes` [D] whose masks are neither empty nor too far covered by better ones of their class.

    The instances come class by class, so one map of the pixels that are taken serves all classes.
    """
    graph, slots = passes.graph, passes.size(0)
    rank = (found.classes * slots + graph.arange(slots)).to(FLOAT)
    count = passes.to(INT64).reduce("Sum").maximum(1)
    _, order = (-1 * rank).where(passes, _NEVER).padded(test.max_instances, 2 * _NEVER).top(test.max_instances)
    order = order[:count]
    classes, masks = found.classes[order], found.mask_logits[order]
    follows_its_class = classes.equals(classes.op("Pad", [1, 0], -1)[:-1])
    down, across = (each.take(order) for each in spans)
    (_, y), (_, x) = down.at(grid[0]), across.at(grid[1])
    starts = graph.concat([down.start[:, None], across.start[:, None]], 1).to(INT64)
    stops = graph.concat([down.stop[:, None], across.stop[:, None]], 1).to(INT64)
    margins = graph.concat([starts, graph.vector(*grid) - stops], 1)
    mask_cells = graph.constant(np.arange(down.mask_size), FLOAT)

    def place(number: Value, taken: Value) -> list[Value]:
        start, stop = starts[number], stops[number]
        rows, columns = (
            _weights(positions[number].op("Slice", start[[axis]], stop[[axis]])[:, None], mask_cells)
            for axis, positions in enumerate((y, x))
        )
        mask, taken = rows @ masks[number] @ columns.permute(1, 0) > 0, taken & follows_its_class[number]
        area, overlap = (
            each.to(INT32).reduce("Sum").to(FLOAT) for each in (mask, mask & taken.op("Slice", start, stop))
        )
        is_kept = (area > 0) & (overlap / area.maximum(1) <= test.overlap_limit)
        return [taken | (mask & is_kept).op("Pad", margins[number]), is_kept.to(INT64)[None]]

    _, is_kept = graph.loop(count, place, [(graph.full(grid, False, BOOL), 2)])
    return passes & ((found.classes * 0).op("ScatterElements", order, is_kept.reshape(-1)) > 0)


def _with_a_blank(found: Detections, spans: list[_Spans], kept: Value) -> _Instances:
    rows = kept.padded(1)
    is_real = kept.graph.arange(rows.size(0)) < kept.size(0)
    spans = [each.take(rows) for each in spans]
    spans = [each._replace(stop=each.stop.where(is_real, 0)) for each in spans]
    return _Instances(found[rows], spans, is_real)


def _argmax(
    semantic: Value,
    instances: _Instances | None,
    size: Size,
    grid: Size,
    categories: Categories,
    has_unlabelled: bool,
    smooth: bool,
) -> Value:
    """Return each pixel's cell in the table of votes, as int32 [H, W]: its channel * (S + 1) + its vote."""
    graph, num_stuff = semantic.graph, categories.num_stuff
    blocks = [(length + (side - 1)) / side for length, side in zip(grid, _BLOCK, strict=True)]
    lengths = [count * side for count, side in zip(blocks, _BLOCK, strict=True)]
    positions = []
    for axis in (0, 1):
        step = size[axis].to(FLOAT) / (SEMANTIC_STRIDE * grid[axis]).to(FLOAT)
        position = (graph.arange(lengths[axis]).to(FLOAT) + 0.5) * step - 0.5
        positions.append(position.maximum(0).minimum(semantic.size(1 + axis).to(FLOAT) - 1).reshape(-1, _BLOCK[axis]))
    tables = []  # for each axis, `_Spans.at` as [blocks, N + 1, pixels of a block]
    for axis, spans in enumerate(instances.spans if instances else ()):
        tables.append([table.reshape(0, -1, _BLOCK[axis]).permute(1, 0, 2) for table in spans.at(lengths[axis])])

    def block(number: Value) -> list[Value]:
        row, column = number / blocks[1], number % blocks[1]
        logits = _upsampled(semantic, positions[0][row], positions[1][column])
        stuff = void = strongest_thing = graph.full(_BLOCK, _NEVER, FLOAT)
        stuff_class = graph.full(_BLOCK, 0, INT32)
        if num_stuff:
            stuff, stuff_class = _peak(logits[:num_stuff], graph.constant(np.arange(num_stuff), FLOAT))
        best, channel = stuff, stuff_class + 1
        if instances:
            strongest_thing = _maximum(logits[num_stuff : len(categories)])
            down, across = [table[row] for table in tables[0]], [table[column] for table in tables[1]]
            instance, index, semantic_term = _best_instance(logits, instances, down, across, smooth)
            channel = channel + (instance > stuff).to(INT32) * (index + (1 + num_stuff) - channel)
            best, void = best.maximum(instance), strongest_thing - semantic_term
        if has_unlabelled:
            void = void.maximum(logits[len(categories)])
        vote = stuff_class + (strongest_thing > stuff).to(INT32) * (num_stuff - stuff_class)
        return [channel * (void <= best).to(INT32) * (num_stuff + 1) + vote]

    (cells,) = graph.loop(blocks[0] * blocks[1], block)
    return cells.reshape(*blocks, *_BLOCK).permute(0, 2, 1, 3).reshape(*lengths)[: grid[0], : grid[1]]


def _upsampled(semantic: Value, y: Value, x: Value) -> Value:
    """Interpolate the logits to [K, rows, columns], at a block's rising positions `y` and `x`, counted in cells."""
    (top, bottom), (left, right) = ((each[0].to(INT64), each[-1].to(INT64) + 2) for each in (y, x))
    window = semantic[:, top:bottom, left:right]
    rows, columns = (
        _weights(positions[:, None], (first + semantic.graph.arange(window.size(axis))).to(FLOAT))
        for axis, positions, first in ((1, y, top), (2, x, left))
    )
    return rows @ (window @ columns.permute(1, 0))


def _best_instance(
    logits: Value, instances: _Instances, down: list[Value], across: list[Value], smooth: bool
) -> tuple[Value, Value, Value]:
    """Return, for each pixel of a block, the largest Z[i], its i, and the largest S[i]."""
    graph = logits.graph
    is_away = (down[0].reduce("Max", 1) * across[0].reduce("Max", 1)).equals(0)
    # All instances that lie elsewhere have the same channel here, so the first stands for them all.
    takes_part = ~is_away | is_away.to(INT64).op("CumSum", 0).equals(1)
    if not smooth:  # the blank's S of 0 counts only where there are no instances
        takes_part = takes_part & (instances.is_real | ~instances.is_real[0])
    chosen, cells = takes_part.nonzero(), graph.constant(np.arange(instances.spans[0].mask_size), FLOAT)
    (in_rows, y), (in_columns, x) = ([table[chosen] for table in tables] for tables in (down, across))
    in_rows, in_columns = in_rows[:, :, None], in_columns[:, None, :]
    semantic_term = logits[instances.found.classes[chosen]] * in_rows * in_columns
    rows, columns = _weights(y[:, :, None], cells), _weights(x[:, None, :], cells[:, None])
    channels = semantic_term + rows @ instances.found.mask_logits[chosen] @ columns
    for may_win in (in_rows, in_columns) if smooth else [instances.is_real[chosen].to(FLOAT)[:, None, None]]:
        channels = channels + (1 - may_win) * _NEVER
    return *_peak(channels, chosen.to(FLOAT)), _maximum(semantic_term)


def _maximum(channels: Value) -> Value:
    """Return the maximum over a block's [N, rows, columns] channels.

    ONNX Runtime is five times as quick over a middle axis. The reshaping keeps it from undoing the transposition.
    """
    return channels.permute(1, 0, 2).reshape(_BLOCK[0], -1, _BLOCK[1]).reduce("Max", 1)


def _peak(channels: Value, numbers: Value) -> tuple[Value, Value]:
    """Return the maximum over [N, rows, columns] channels, and the least of their `numbers` [N] that has it.

    This takes a fraction of the time of ONNX Runtime's ArgMax.
    """
    best, last = _maximum(channels), numbers[-1]
    return best, (last - _maximum((channels >= best).to(FLOAT) * (last - numbers)[:, None, None])).to(INT32)


def _count(cells: Value, rows: Value, columns: int) -> Value:
    """Count the pixels in each cell of the table of votes, as int64 [rows, columns].

    ONNX Runtime's CUDA provider before 1.32 adds up int32 wrongly in ScatterElements. So this counts in float32, in
    bands of so few pixels that it is exact.
    """
    graph, flat, spare = cells.graph, cells.reshape(-1), rows * columns
    bands = (flat.size(0) + (_EXACT_COUNT - 1)) / _EXACT_COUNT
    banded = flat.padded((bands - flat.size(0) % bands) % bands, spare.to(INT32)).reshape(bands, -1)
    ones, zeros = graph.full([bands, banded.size(1)], 1, FLOAT), graph.full([bands, spare + 1], 0, FLOAT)
    counts = zeros.op("ScatterElements", banded, ones, axis=1, reduction="add")
    return counts.to(INT64).reduce("Sum", 0)[:-1].reshape(-1, columns)


def _yield_to_stuff(votes: Value, areas: Value, num_stuff: int) -> tuple[Value, Value]:
    """Return the channel that gets each one's pixels, and what then becomes of their `areas`, without void's.

    An instance yields to a stuff class that has half of its votes.
    """
    own = votes.graph.arange(votes.size(0))
    if not num_stuff:
        return own, areas[1:]
    for_stuff = votes[:, :num_stuff]
    yields = (own > num_stuff) & (2 * for_stuff.reduce("Max", 1) >= votes.reduce("Sum", 1))
    owner = (for_stuff.to(FLOAT).op("ArgMax", axis=1, keepdims=0) + 1).where(yields, own)
    stuff_areas = (owner.equals(own[1 : 1 + num_stuff, None]).to(INT64) * areas).reduce("Sum", 1)
    return owner, votes.graph.concat([stuff_areas, areas.where(~yields, 0)[1 + num_stuff :]])
