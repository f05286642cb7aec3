"""`panoptic_argmax` in torch, for a device without our kernels. It makes a GPU wait for each instance.

It keeps a running maximum over a block of pixels at a time, so no tensor has a plane for each instance or class.
`tests/model/reference.py` has the same without any such care.
Shapes: S stuff classes, N instances, H x W pixels.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from upsnet.model.footprints import Footprints
from upsnet.model.outputs import MASK_SIZE, Detections, Size, TopLogits, Window
from upsnet.model.resampling import nearest_pixels
from upsnet.model.upsampling import InputPixels, OutputBlock, Peak, Taps, spans
from upsnet.model.upsnet.geometry import SEMANTIC_STRIDE

_STRIP_PIXELS = 1 << 20  # of one mask, resized at a time


class Rule(NamedTuple):
    """On which pixels the panoptic head works, and how."""

    stuff: int  # S
    classes: int  # stuff and things; further channels stand for unlabelled pixels
    size: Size  # of the input that the semantic logits span
    shown: Size  # of the final segmentation
    overlap_limit: float
    smooth: bool = False  # work on the shown pixels; else on the input's, by the published rule

    @property
    def pixels(self) -> Size:
        return self.shown if self.smooth else self.size

    @property
    def steps(self) -> list[float]:
        """The semantic cells in one of those pixels, down and across."""
        return [seen / labelled / SEMANTIC_STRIDE for seen, labelled in zip(self.size, self.pixels, strict=True)]

    @property
    def zeros_outside(self) -> bool:
        """Whether an instance's channel is 0 outside its box, and so can win there."""
        return not self.smooth


class Winners(NamedTuple):
    """Channel 0 is void, the stuff classes follow, and then all the instances, also those that were dropped."""

    channel: Tensor  # int32 [H, W]
    semantic: Tensor  # int16 [H, W]: the semantic head's own class; empty unless asked for
    votes: Tensor  # int64 [1 + S + N, S + 1]: each channel's pixels by that class, with all things in the last column
    areas: Tensor  # int64 [1 + S + N]: each channel's pixels once the map is resized to be shown

    @classmethod
    def empty(cls, rule: Rule, instances: int, with_semantic: bool, device: torch.device) -> Self:
        return cls(
            torch.empty(rule.pixels, dtype=torch.int32, device=device),
            torch.empty(rule.pixels if with_semantic else (0, 0), dtype=torch.int16, device=device),
            torch.empty(1 + rule.stuff + instances, rule.stuff + 1, dtype=torch.long, device=device),
            torch.empty(1 + rule.stuff + instances, dtype=torch.long, device=device),
        )


def argmax_by_blocks(
    semantic: Tensor | TopLogits, found: Detections, covered: Footprints, rule: Rule, with_semantic: bool
) -> Winners:
    num_stuff, device, instances = rule.stuff, semantic.device, _Instances(found, covered)
    kept = torch.tensor(_drop_overlaps(instances, rule.pixels, rule.overlap_limit), dtype=torch.long, device=device)
    (left, top), (right, bottom) = covered.start[kept].T, covered.stop[kept].T
    winners = Winners.empty(rule, len(found), with_semantic, device)
    winners.votes.zero_()
    if rule.smooth:
        blocks: Iterable[InputPixels | OutputBlock] = OutputBlock.cover(semantic, rule.size, rule.shown)
    else:
        assert isinstance(semantic, Tensor)
        blocks = [InputPixels(semantic, rule.size)]
    for block in blocks:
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
    """[channels]: the pixels that each value of an [H, W] map has once it is resized."""
    axes = zip(channel.shape, size, strict=True)
    rows, columns = (nearest_pixels(old, new, channel.device).bincount(minlength=old) for old, new in axes)
    return rows.new_zeros(channels).index_add_(0, channel.flatten(), (rows[:, None] * columns).flatten())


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
        """Equal to `Footprints.mask_term`, and quicker for taking one axis at a time."""
        across = self._across.part(_shifted(columns, self._x_shifts[index]))
        logits = self._down.part(_shifted(rows, self._y_shifts[index])).down(across.across(self._masks[index]))
        right, bottom = self._mask_stops[index]
        if right < columns.stop or bottom < rows.stop:
            logits[max(0, bottom - rows.start) :] = logits[:, max(0, right - columns.start) :] = 0
        return logits

    def mask(self, index: int) -> Tensor:
        """bool, on the instance's whole window."""
        rows, columns = self.windows[index]
        strips = spans(rows.stop - rows.start, max(1, _STRIP_PIXELS // (columns.stop - columns.start)))
        return torch.cat([self.mask_logits(index, _shifted(strip, rows.start), columns) > 0 for strip in strips])

    def terms(self, index: int, block: InputPixels | OutputBlock) -> _Terms:
        rows, columns = (
            slice(max(own.start, limit.start), min(own.stop, limit.stop))
            for own, limit in zip(self.windows[index], block.window, strict=True)
        )
        part = _shifted(rows, -block.window[0].start), _shifted(columns, -block.window[1].start)
        return _Terms(part, block.read(self.classes[index], part), self.mask_logits(index, rows, columns))


def _mask_taps(covered: Footprints, axis: int) -> tuple[Taps, list[int]]:
    """The taps into the masks along x (0) or y (1), end to end, and each instance's offset from pixels to taps."""
    lengths = covered.stop[:, axis] - covered.start[:, axis]
    instance, shifts = torch.repeat_interleave(lengths), lengths.cumsum(0) - covered.stop[:, axis]
    pixel = torch.arange(len(instance), device=instance.device) - shifts[instance]
    return Taps.at(covered.in_mask(instance, pixel, axis), MASK_SIZE), shifts.tolist()


def _shifted(span: slice, by: int) -> slice:
    return slice(span.start + by, span.stop + by)


def _drop_overlaps(instances: _Instances, size: Size, overlap_limit: float) -> list[int]:
    """Best first, the instances whose masks are neither empty nor too far covered by kept ones of their class."""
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
    stuff: Peak, strongest_thing: Tensor, unlabelled: Tensor, terms: Iterable[_Terms], num_stuff: int, zeros: int
) -> Tensor:
    """int64: the winning channel of each pixel of a block, counting void, stuff, and then the `terms`.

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
