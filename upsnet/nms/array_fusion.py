"""The fusion kernel's equal in array operations, for NumPy or for torch on any device.

It keeps a running maximum over a block of pixels at a time, so that no array has a plane for each instance or class.
A GPU waits for each instance.

Shapes: K channels of h x w cells, S stuff classes, N instances, H x W pixels.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from upsnet.nms.fusion import Rule, Winners
from upsnet.structures.arrays import (
    Array,
    Size,
    Taps,
    Window,
    beside,
    cast,
    contiguous,
    namespace,
    nearest_pixels,
    spans,
    take,
    to_numpy,
)
from upsnet.structures.categories import VOID
from upsnet.structures.masks import Footprints
from upsnet.structures.outputs import Detections, TopLogits

_STRIP_PIXELS = 1 << 20  # of one mask or map, resized at a time
_BLOCK_PIXELS, _BLOCK_CELLS = 512, 256  # the longest side of a block
_FEW_CHANNELS = 8  # up to which it takes longer to rule some out than to resample all


@np.errstate(invalid="ignore", over="ignore")  # logits may be infinite
def array_argmax(semantic: Array, found: Detections, covered: Footprints, rule: Rule, with_semantic: bool) -> Winners:
    """Do what `kernel_argmax` does, with nothing compiled."""
    xp, num_stuff, instances = namespace(found.scores), rule.stuff, _Instances(found, covered)
    kept = np.array(_drop_overlaps(instances, rule.pixels, rule.overlap_limit), np.int64)
    left, top, right, bottom = instances.corners[kept].T
    winners = Winners.empty(rule, found, with_semantic)
    winners.votes[:] = 0
    for block in _blocks(semantic, rule):
        rows, columns = block.window
        here = kept[(top < rows.stop) & (bottom > rows.start) & (left < columns.stop) & (right > columns.start)]
        stuff, things = block.peak(slice(num_stuff)), block.peak(slice(num_stuff, rule.classes))
        unlabelled = block.peak(slice(rule.classes, None)).logit
        terms = (instances.terms(index, block) for index in here.tolist())
        local = _argmax(stuff, things.logit, unlabelled, terms, num_stuff, len(here) * rule.zeros_outside)
        classes = xp.where(stuff.logit >= things.logit, stuff.channel, things.channel + num_stuff)
        channels = beside(local, np.concatenate([np.arange(1 + num_stuff), 1 + num_stuff + here]))
        winners.channel[block.window] = cast(channels, "int32").take(local)
        if with_semantic:
            winners.semantic[block.window] = classes
        pairs = local * (num_stuff + 1) + classes.clip(0, num_stuff)
        votes = xp.bincount(pairs.ravel(), minlength=len(channels) * (num_stuff + 1))
        winners.votes[channels] += votes.reshape(len(channels), -1)
    areas = winners.votes.sum(1) if rule.smooth else _resized_areas(winners.channel, rule.shown, len(winners.votes))
    return winners._replace(areas=areas)


def _resized_areas(channel: Array, size: Size, channels: int) -> Array:
    """Count the pixels [channels] that each value of an [H, W] map has once it is resized."""
    rows, columns = (beside(channel, nearest_pixels(old, new)) for old, new in zip(channel.shape, size, strict=True))
    strips = (take(take(channel, rows[span]), columns, 1) for span in spans(size[0], max(1, _STRIP_PIXELS // size[1])))
    return sum(namespace(channel).bincount(strip.ravel(), minlength=channels) for strip in strips)


class _Peak(NamedTuple):
    """The strongest of some channels at each pixel. Over no channels it is minus infinity."""

    logit: Array  # float32 [H, W]
    channel: Array  # int64 [H, W], counted from the first of those channels


class _Block:
    """The semantic logits on one `window` of the rule's pixels."""

    def __init__(self, semantic: Array, window: Window, rule: Rule) -> None:
        grid = (semantic.values if isinstance(semantic, TopLogits) else semantic).shape[1:]
        (rows, down), (columns, across) = map(Taps.cropped, window, rule.steps, grid)
        cells = _dense(semantic, rows, columns)
        self.window, self._cells, self._down, across = window, cells, down.beside(cells), across.beside(cells)
        self._widened = cache(lambda channel: across.across(contiguous(cells[channel])))
        self._size = len(down.low), len(across.low)

    def peak(self, channels: slice) -> _Peak:
        xp, device = namespace(self._cells), self._cells.device
        numbers, contenders = range(len(self._cells))[channels], _contenders(self._cells[channels])
        winner = xp.full(self._size, contenders[0] if contenders else VOID, dtype=xp.int64, device=device)
        if not contenders:
            return _Peak(xp.full_like(winner, -np.inf, dtype=xp.float32), winner)
        best = self._down.down(self._widened(numbers[contenders[0]]))
        for channel in contenders[1:]:
            logit = self._down.down(self._widened(numbers[channel]))
            winner[logit > best] = channel
            _raise_to(best, logit)
        return _Peak(best, winner)

    def read(self, channel: int, part: Window) -> Array:
        return self._down.part(part[0]).down(self._widened(channel)[:, part[1]])


def _blocks(semantic: Array, rule: Rule) -> Iterator[_Block]:
    """Cover the rule's pixels. Where every instance has a say in every pixel, one block holds them all."""
    side = max(rule.pixels) if rule.zeros_outside else max(1, min(_BLOCK_PIXELS, int(_BLOCK_CELLS / max(rule.steps))))
    for rows in spans(rule.pixels[0], side):
        for columns in spans(rule.pixels[1], side):
            yield _Block(semantic, (rows, columns), rule)


def _dense(semantic: Array, rows: slice, columns: slice) -> Array:
    """Return float32 [K, h, w]: every channel's logits on some cells."""
    if not isinstance(semantic, TopLogits):
        return cast(semantic[:, rows, columns], "float32")
    values = cast(semantic.values[:, rows, columns], "float32")
    cells = np.repeat(values[-1:], semantic.num_channels, 0)
    np.put_along_axis(cells, semantic.channels[:-1, rows, columns], values[:-1], 0)
    return cells


def _contenders(cells: Array) -> list[int]:
    """List the channels of [K, h, w] that can be the strongest somewhere. A pixel lies between its four cells."""
    if len(cells) <= _FEW_CHANNELS:
        return list(range(len(cells)))

    def of_four(combine: Callable[[Array, Array], Array]) -> Array:
        pairs = combine(cells[:, :-1], cells[:, 1:]) if cells.shape[1] > 1 else cells
        return combine(pairs[..., :-1], pairs[..., 1:]) if cells.shape[2] > 1 else pairs

    xp = namespace(cells)
    is_beaten = (of_four(xp.maximum) < xp.amax(of_four(xp.minimum), 0)).reshape(len(cells), -1).all(1)
    return xp.argwhere(~is_beaten)[:, 0].tolist()


class _Terms(NamedTuple):
    """One instance's part of a block."""

    part: Window
    semantic: Array
    mask: Array


class _Instances:
    """Each instance's class and window, and its mask logits on any part of that window."""

    def __init__(self, found: Detections, covered: Footprints) -> None:
        covered = Footprints(*map(to_numpy, covered))
        self.classes: list[int] = found.classes.tolist()
        self.corners = np.concatenate([covered.start, covered.stop], 1)
        self.windows = [(slice(top, bottom), slice(left, right)) for left, top, right, bottom in self.corners.tolist()]
        self.masks, self._mask_stops = found.mask_logits, covered.mask_stop.tolist()
        (self._across, self._x_shifts), (self._down, self._y_shifts) = (self._taps(covered, axis) for axis in (0, 1))

    def mask_logits(self, index: int, rows: slice, columns: slice) -> Array:
        """Resize an instance's mask onto some of its pixels, one axis at a time."""
        across = self._across.part(_shifted(columns, self._x_shifts[index]))
        logits = self._down.part(_shifted(rows, self._y_shifts[index])).down(across.across(self.masks[index]))
        right, bottom = self._mask_stops[index]
        if right < columns.stop or bottom < rows.stop:
            logits[max(0, bottom - rows.start) :] = logits[:, max(0, right - columns.start) :] = 0
        return logits

    def mask(self, index: int) -> Array:
        """Return an instance's bool mask on its whole window."""
        rows, columns = self.windows[index]
        strips = spans(rows.stop - rows.start, max(1, _STRIP_PIXELS // (columns.stop - columns.start)))
        parts = [self.mask_logits(index, _shifted(strip, rows.start), columns) > 0 for strip in strips]
        return namespace(self.masks).concatenate(parts)

    def terms(self, index: int, block: _Block) -> _Terms:
        rows, columns = (
            slice(max(own.start, limit.start), min(own.stop, limit.stop))
            for own, limit in zip(self.windows[index], block.window, strict=True)
        )
        part = _shifted(rows, -block.window[0].start), _shifted(columns, -block.window[1].start)
        return _Terms(part, block.read(self.classes[index], part), self.mask_logits(index, rows, columns))

    def _taps(self, covered: Footprints, axis: int) -> tuple[Taps, list[int]]:
        """Return the taps into all masks along x (0) or y (1), end to end, and each one's shift from pixels to taps."""
        grid, lengths = self.masks.shape[-1], covered.stop[:, axis] - covered.start[:, axis]
        shifts = lengths.cumsum() - covered.stop[:, axis]
        origins, scales = covered.mask_origin[:, axis], grid / covered.mask_extent[:, axis]
        pixels = (np.arange(lengths.sum()) - shifts.repeat(lengths)).astype(np.float32)  # to round as the kernels do
        taps = Taps.at((pixels + 0.5 - origins.repeat(lengths)) * scales.repeat(lengths), grid)
        return taps.beside(self.masks), shifts.tolist()


def _shifted(span: slice, by: int) -> slice:
    return slice(span.start + by, span.stop + by)


def _raise_to(values: Array, floor: Array) -> None:
    namespace(values).maximum(values, floor, out=values)


def _drop_overlaps(instances: _Instances, size: Size, overlap_limit: float) -> list[int]:
    """List the instances whose masks are neither empty nor too far covered by kept ones of their class."""
    by_class, xp = defaultdict(list), namespace(instances.masks)
    for index, own_class in enumerate(instances.classes):
        by_class[own_class].append(index)
    kept, taken = [], xp.zeros(size, dtype=xp.bool, device=instances.masks.device)
    for members in by_class.values():
        for index in members:
            mask, under = instances.mask(index), taken[instances.windows[index]]
            area, overlap = xp.stack([xp.count_nonzero(mask), xp.count_nonzero(mask & under)]).tolist()
            if area and overlap / area <= overlap_limit:
                under |= mask
                kept.append(index)
        for index in members:
            taken[instances.windows[index]] = False
    return sorted(kept)


def _argmax(
    stuff: _Peak, strongest_thing: Array, unlabelled: Array, terms: Iterable[_Terms], num_stuff: int, zeros: int
) -> Array:
    """Return int64: the winning channel of each pixel of a block, counting void, stuff, and then the `terms`.

    `zeros` is the number of the terms if their channels are 0 outside their boxes, and else 0.
    """
    xp = namespace(stuff.logit)
    best, channel = xp.asarray(stuff.logit, copy=True), stuff.channel + 1
    strongest_instance = xp.full_like(best, -np.inf if zeros else 0.0)
    first_outside = xp.zeros_like(channel)  # the first instance whose channel is 0 here, for lying elsewhere
    for number, (part, semantic_term, mask_term) in enumerate(terms):
        logit = mask_term + semantic_term
        channel[part][logit > best[part]] = 1 + num_stuff + number
        _raise_to(best[part], logit)
        _raise_to(strongest_instance[part], semantic_term)
        if zeros:
            first_outside[part] += first_outside[part] == number
    if zeros:
        zero_channel = xp.where(first_outside < zeros, 0.0, xp.full_like(best, -np.inf))
        channel = xp.where(zero_channel > best, 1 + num_stuff + first_outside, channel)
        _raise_to(best, zero_channel)
        _raise_to(strongest_instance, zero_channel)
    return xp.where(xp.maximum(strongest_thing - strongest_instance, unlabelled) > best, 0, channel)
