"""The panoptic head's work on each pixel, as one operator. `model/upsnet/panoptic_head.py` states the formula.

The kernels never make a GPU wait. The torch path waits for each instance. It keeps a running maximum over a block of
pixels at a time, so that no tensor has a plane for each instance or class.

Shapes: K channels of h x w cells, S stuff classes, N instances, H x W pixels.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from upsnet.nms import backends
from upsnet.nms.choice import Choice, Inputs, Trial
from upsnet.nms.fusion import Rule, Winners, kernel_argmax
from upsnet.structures.arrays import Size, Taps, Window, beside, nearest_pixels, spans
from upsnet.structures.categories import VOID
from upsnet.structures.masks import MASK_SIZE, Footprints
from upsnet.structures.outputs import SEMANTIC_STRIDE, Detections

_STRIP_PIXELS = 1 << 20  # of one mask, resized at a time
_BLOCK_PIXELS, _BLOCK_CELLS = 512, 256  # the longest side of a block
_FEW_CHANNELS = 8  # up to which it takes longer to rule some out than to resample all


def panoptic_argmax(
    semantic: Tensor, found: Detections, covered: Footprints, rule: Rule, with_semantic: bool
) -> Winners:
    """Run `kernel_argmax` on the tensors' device, or its equal in torch."""
    if not CHOICE.takes_kernel(semantic.device, torch.float32):
        return _torch_argmax(semantic, found, covered, rule, with_semantic)
    kernels = backends.gpu_kernels(semantic.device) or backends.cpu
    return kernel_argmax(kernels, semantic, found, covered, rule, with_semantic)


def _torch_argmax(semantic: Tensor, found: Detections, covered: Footprints, rule: Rule, with_semantic: bool) -> Winners:
    num_stuff, device, instances = rule.stuff, semantic.device, _Instances(found, covered)
    kept = torch.tensor(_drop_overlaps(instances, rule.pixels, rule.overlap_limit), dtype=torch.long, device=device)
    (left, top), (right, bottom) = covered.start[kept].T, covered.stop[kept].T
    winners = Winners.empty(rule, found, with_semantic)
    winners.votes.zero_()
    for block in _blocks(semantic, rule):
        rows, columns = block.window
        here = kept[(top < rows.stop) & (bottom > rows.start) & (left < columns.stop) & (right > columns.start)]
        stuff, things = block.peak(slice(num_stuff)), block.peak(slice(num_stuff, rule.classes))
        unlabelled = block.peak(slice(rule.classes, None)).logit
        terms = (instances.terms(index, block) for index in here.tolist())
        local = _argmax(stuff, things.logit, unlabelled, terms, num_stuff, len(here) * rule.zeros_outside)
        classes = torch.where(stuff.logit >= things.logit, stuff.channel, things.channel + num_stuff)
        channels = torch.cat([torch.arange(1 + num_stuff, device=device), 1 + num_stuff + here])
        winners.channel[block.window] = channels.int().take(local)
        if with_semantic:
            winners.semantic[block.window] = classes
        pairs = local.mul_(num_stuff + 1).add_(classes.clamp_(max=num_stuff)).flatten()
        votes = torch.bincount(pairs, minlength=len(channels) * (num_stuff + 1))
        winners.votes[channels] += votes.view(len(channels), -1)
    areas = winners.votes.sum(1) if rule.smooth else _resized_areas(winners.channel, rule.shown, len(winners.votes))
    return winners._replace(areas=areas)


def _resized_areas(channel: Tensor, size: Size, channels: int) -> Tensor:
    """Count the pixels [channels] that each value of an [H, W] map has once it is resized."""
    axes = zip(channel.shape, size, strict=True)
    rows, columns = (beside(channel, np.bincount(nearest_pixels(old, new), minlength=old)) for old, new in axes)
    return rows.new_zeros(channels).index_add_(0, channel.flatten(), (rows[:, None] * columns).flatten())


class _Peak(NamedTuple):
    """The strongest of some channels at each pixel. Over no channels it is minus infinity."""

    logit: Tensor  # float32 [H, W]
    channel: Tensor  # int64 [H, W], counted from the first of those channels


class _Block:
    """The semantic logits on one `window` of the rule's pixels."""

    def __init__(self, semantic: Tensor, window: Window, rule: Rule) -> None:
        (rows, down), (columns, across) = map(Taps.cropped, window, rule.steps, semantic.shape[1:])
        cells, across = semantic[:, rows, columns].float(), across.beside(semantic)
        self.window, self._cells, self._down = window, cells, down.beside(semantic)
        self._widened = cache(lambda channel: across.across(cells[channel].contiguous()))
        self._size = len(down.low), len(across.low)

    def peak(self, channels: slice) -> _Peak:
        numbers, contenders = range(len(self._cells))[channels], _contenders(self._cells[channels])
        if not contenders:
            device = self._cells.device
            return _Peak(*(torch.full((), value, device=device).expand(self._size) for value in (-torch.inf, VOID)))
        best = self._down.down(self._widened(numbers[contenders[0]]))
        winner = torch.full_like(best, contenders[0], dtype=torch.long)
        for channel in contenders[1:]:
            logit = self._down.down(self._widened(numbers[channel]))
            winner.masked_fill_(logit > best, channel)
            best.clamp_(min=logit)
        return _Peak(best, winner)

    def read(self, channel: int, part: Window) -> Tensor:
        return self._down.part(part[0]).down(self._widened(channel)[:, part[1]])


def _blocks(semantic: Tensor, rule: Rule) -> Iterator[_Block]:
    """Cover the rule's pixels. Where every instance has a say in every pixel, one block holds them all."""
    side = max(rule.pixels) if rule.zeros_outside else max(1, min(_BLOCK_PIXELS, int(_BLOCK_CELLS / max(rule.steps))))
    for rows in spans(rule.pixels[0], side):
        for columns in spans(rule.pixels[1], side):
            yield _Block(semantic, (rows, columns), rule)


def _contenders(cells: Tensor) -> list[int]:
    """List the channels of [K, h, w] that can be the strongest somewhere. A pixel lies between its four cells."""
    if len(cells) <= _FEW_CHANNELS:
        return list(range(len(cells)))
    most, least = (sign * F.max_pool2d(sign * cells, 2, stride=1, padding=1) for sign in (1, -1))
    is_beaten = (most < least.amax(0)).flatten(1).all(1)
    return is_beaten.logical_not().nonzero()[:, 0].tolist()


class _Terms(NamedTuple):
    """One instance's part of a block."""

    part: Window
    semantic: Tensor
    mask: Tensor


class _Instances:
    """Each instance's class and window, and its mask logits on any part of that window."""

    def __init__(self, found: Detections, covered: Footprints) -> None:
        self.classes: list[int] = found.classes.tolist()
        corners = torch.cat([covered.start, covered.stop], 1).tolist()
        self.windows = [(slice(top, bottom), slice(left, right)) for left, top, right, bottom in corners]
        self.device, self._masks, self._mask_stops = found.boxes.device, found.mask_logits, covered.mask_stop.tolist()
        (self._across, self._x_shifts), (self._down, self._y_shifts) = (_mask_taps(covered, axis) for axis in (0, 1))

    def mask_logits(self, index: int, rows: slice, columns: slice) -> Tensor:
        """Resize an instance's mask onto some of its pixels, one axis at a time."""
        across = self._across.part(_shifted(columns, self._x_shifts[index]))
        logits = self._down.part(_shifted(rows, self._y_shifts[index])).down(across.across(self._masks[index]))
        right, bottom = self._mask_stops[index]
        if right < columns.stop or bottom < rows.stop:
            logits[max(0, bottom - rows.start) :] = logits[:, max(0, right - columns.start) :] = 0
        return logits

    def mask(self, index: int) -> Tensor:
        """Return an instance's bool mask on its whole window."""
        rows, columns = self.windows[index]
        strips = spans(rows.stop - rows.start, max(1, _STRIP_PIXELS // (columns.stop - columns.start)))
        return torch.cat([self.mask_logits(index, _shifted(strip, rows.start), columns) > 0 for strip in strips])

    def terms(self, index: int, block: _Block) -> _Terms:
        rows, columns = (
            slice(max(own.start, limit.start), min(own.stop, limit.stop))
            for own, limit in zip(self.windows[index], block.window, strict=True)
        )
        part = _shifted(rows, -block.window[0].start), _shifted(columns, -block.window[1].start)
        return _Terms(part, block.read(self.classes[index], part), self.mask_logits(index, rows, columns))


def _mask_taps(covered: Footprints, axis: int) -> tuple[Taps, list[int]]:
    """Return the taps into all masks along x (0) or y (1), end to end, and each one's offset from pixels to taps."""
    lengths = covered.stop[:, axis] - covered.start[:, axis]
    instance, shifts = torch.repeat_interleave(lengths), lengths.cumsum(0) - covered.stop[:, axis]
    pixel = torch.arange(len(instance), device=instance.device) - shifts[instance]
    return Taps.at(covered.in_mask(instance, pixel, axis), MASK_SIZE), shifts.tolist()


def _shifted(span: slice, by: int) -> slice:
    return slice(span.start + by, span.stop + by)


def _drop_overlaps(instances: _Instances, size: Size, overlap_limit: float) -> list[int]:
    """List the instances whose masks are neither empty nor too far covered by kept ones of their class."""
    by_class = defaultdict(list)
    for index, own_class in enumerate(instances.classes):
        by_class[own_class].append(index)
    kept, taken = [], torch.zeros(size, dtype=torch.bool, device=instances.device)
    for members in by_class.values():
        for index in members:
            mask, under = instances.mask(index), taken[instances.windows[index]]
            area, overlap = torch.stack([mask.count_nonzero(), (mask & under).count_nonzero()]).tolist()
            if area and overlap / area <= overlap_limit:
                under |= mask
                kept.append(index)
        for index in members:
            taken[instances.windows[index]] = False
    return sorted(kept)


def _argmax(
    stuff: _Peak, strongest_thing: Tensor, unlabelled: Tensor, terms: Iterable[_Terms], num_stuff: int, zeros: int
) -> Tensor:
    """Return int64: the winning channel of each pixel of a block, counting void, stuff, and then the `terms`.

    `zeros` is the number of the terms if their channels are 0 outside their boxes, and else 0.
    """
    best, channel = stuff.logit.clone(), stuff.channel + 1
    strongest_instance = torch.full_like(best, -torch.inf if zeros else 0.0)
    first_outside = torch.zeros_like(channel)  # the first instance whose channel is 0 here, for lying elsewhere
    for number, (part, semantic_term, mask_term) in enumerate(terms):
        logit, best_here = mask_term.add_(semantic_term), best[part]
        channel[part].masked_fill_(logit > best_here, 1 + num_stuff + number)
        best_here.clamp_(min=logit)
        strongest_instance[part].clamp_(min=semantic_term)
        if zeros:
            first_outside[part] += first_outside[part] == number
    if zeros:
        zero_channel = torch.where(first_outside < zeros, 0.0, -torch.inf)
        channel = torch.where(zero_channel > best, 1 + num_stuff + first_outside, channel)
        best.clamp_(min=zero_channel)
        strongest_instance.clamp_(min=zero_channel)
    return channel.masked_fill_((strongest_thing - strongest_instance).clamp_(min=unlabelled) > best, 0)


def _trial(inputs: Inputs, large: bool) -> Trial:
    """Make a trial. The small one has more instances than a block has threads, and sides at which nothing rounds."""
    stuff, things, count, size, side = (53, 80, 20, (800, 1333), 56) if large else (2, 3, 300, (45, 70), 7)
    semantic = inputs.maps(1, stuff + things, *(length // SEMANTIC_STRIDE + 1 for length in size))[0].float()
    corners = torch.stack([inputs.integers(length, count) for length in size[::-1]], 1)
    boxes = torch.cat([corners, corners + side * 2 ** inputs.integers(3, count, 2)], 1).float()
    masks = inputs.floats(count, 4, 4).float().repeat_interleave(MASK_SIZE // 4, 1).repeat_interleave(MASK_SIZE // 4, 2)
    found = Detections(boxes, boxes.new_ones(count), stuff + inputs.integers(things, count), masks)
    shown: Size = (size[0] // 2, size[1] + 9)
    work = semantic, found, Footprints.of(boxes, size, 1, False), Rule(stuff, stuff + things, size, shown, 0.3), True
    return Trial(lambda kernels: kernel_argmax(kernels, *work), lambda: _torch_argmax(*work))


CHOICE = Choice("fusion", _trial)
