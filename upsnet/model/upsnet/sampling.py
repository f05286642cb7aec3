"""Matching and random sampling with fixed shapes, so that a GPU never waits for the host.

Shapes: B images, N objects, M candidate boxes.
"""

import random
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from upsnet.model.upsnet.targets import Targets
from upsnet.operators.boxes import area, intersection, iou

Keys = TypeVar("Keys", np.ndarray, Tensor)

_MASK = 2**31 - 1
_MULTIPLIERS = (0x7FEB352D, 0x2C1B3C6D, 0x297A2D39)  # odd, so each round of the hash permutes the 31-bit numbers
_FEW_KEYS = 1 << 13  # the host hashes so many in less time than it takes to launch the work
_PAIRS_AT_ONCE = 1 << 23  # bounds the memory of matching many objects against many anchors
_INSIDE = 0.7  # the fraction of a box that must lie in a crowd for it to count as part of it
_TIE = 1 - 1e-4  # all anchors of one area that hold a small object overlap it equally, but for rounding


class Matches(NamedTuple):
    iou: Tensor  # float32 [B, M]: each candidate's, with the object it overlaps most
    object: Tensor  # int64 [B, M]: that object; 0 if there are none
    is_best: Any  # bool [B, M], if it was asked for: some object overlaps no other candidate more
    shortlists: list[Tensor]  # likewise: the IoU [B, N, K] and the index of each object's best K candidates


class Picks(NamedTuple):
    """A fixed number of slots: positives, then negatives, then unused ones."""

    chosen: Tensor  # int64 [B, slots]
    positive: Tensor  # bool [B, slots]
    used: Tensor  # bool [B, slots]


def match(objects: Tensor, candidates: Tensor, marks_best: bool = False, shortlist: int = 0) -> Matches:
    """Match [B, M, 4] candidates to [B, N, 4] objects. Of equal overlaps, the first object's counts.

    `marks_best` asks for `Matches.is_best`, and `shortlist` for so many of each object's candidates.
    """
    found, lists, chunk = None, [], max(1, _PAIRS_AT_ONCE // (len(objects) * candidates.shape[-2]))
    for start in range(0, objects.shape[1], chunk):
        overlaps = iou(objects[:, start : start + chunk], candidates)
        (best, owner), is_best = overlaps.max(1), None
        if marks_best:
            is_best = (overlaps >= _TIE * overlaps.amax(2, keepdim=True).clamp(min=1e-12)).any(1)
        if found is not None:
            owner = torch.where(best > found.iou, owner + start, found.object)
            best, is_best = best.maximum(found.iou), is_best | found.is_best if marks_best else None
        found = Matches(best, owner, is_best, [])
        if shortlist:
            lists.append(overlaps.topk(min(shortlist, overlaps.shape[2])))
    assert found is not None
    return found._replace(shortlists=[torch.cat(parts, 1) for parts in zip(*lists, strict=True)])


def lies_inside(crowds: Tensor, candidates: Tensor) -> Tensor:
    """Check whether each of [B, M, 4] or [M, 4] candidates lies mostly inside one of [B, N, 4] boxes."""
    return (intersection(crowds, candidates) > _INSIDE * area(candidates)[..., None, :]).any(1)


def lies_on(objects: Tensor, candidates: Tensor, min_iou: float) -> Tensor:
    """Check whether each candidate lies mostly inside an object's box, or overlaps it by `min_iou`."""
    return lies_inside(objects, candidates) | (match(objects, candidates).iou >= min_iou)


def boxes_at(boxes: Tensor, index: Tensor) -> Tensor:
    """Pick [B, S, 4] out of each image's own [B, N, 4] boxes, by [B, S] numbers."""
    return boxes.gather(1, index[:, :, None].expand(-1, -1, 4))


def random_keys(count: int, targets: Targets, purpose: str) -> Tensor:
    """Draw int64 [B, count] keys. Each image's are distinct, non-negative, and do not change with `count`.

    A hash rather than a generator, so that every device draws the same and there is no state to checkpoint.
    """
    if count * len(targets) <= _FEW_KEYS:
        return targets.on_device(host_keys(count, targets, purpose))
    offsets = targets.on_device(_offsets(targets, purpose))
    return _hashed(torch.arange(count, device=offsets.device), offsets)


def host_keys(count: int, targets: Targets, purpose: str) -> np.ndarray:
    """Draw the same as `random_keys`, into the host's memory."""
    return _hashed(np.arange(count, dtype=np.int64), _offsets(targets, purpose))


def _offsets(targets: Targets, purpose: str) -> np.ndarray:
    draws = [random.Random(f"{target.seed}/{purpose}") for target in targets]
    return np.array([[[draw.getrandbits(30)] for draw in draws] for _ in _MULTIPLIERS], np.int64)


def _hashed(keys: Keys, offsets: Keys) -> Keys:
    for multiplier, offset in zip(_MULTIPLIERS, offsets, strict=True):
        keys = keys + offset
        keys *= multiplier
        keys &= _MASK
        keys ^= keys >> 15
    return keys


def uniform_noise(count: int, targets: Targets, purpose: str) -> Tensor:
    """Draw float32 [B, count] numbers strictly between 0 and 1."""
    return targets.on_device((host_keys(count, targets, purpose) / (_MASK + 1)).clip(1e-6, 1 - 1e-6), np.float32)


def normal_noise(count: int, targets: Targets, purpose: str) -> Tensor:
    """Draw float32 [B, count] numbers from the standard normal distribution."""
    return torch.special.ndtri(uniform_noise(count, targets, purpose))


def pick(positive: Tensor, negative: Tensor, keys: Tensor, slots: int, positive_fraction: float) -> Picks:
    """Sample from two bool [B, M] masks: positives up to their fraction of the slots, and negatives for the rest."""
    count, most_positives = min(slots, keys.shape[1]), max(1, int(slots * positive_fraction))
    chosen, index = torch.where(torch.stack([positive, negative], 1), keys[:, None], -1).topk(count)  # [B, 2, count]
    num_positive, num_negative = (chosen >= 0).sum(2, keepdim=True).unbind(1)
    slot = torch.arange(slots, device=keys.device)
    later = slot - num_positive.clamp(max=most_positives)
    is_positive = later < 0
    place = torch.where(is_positive, slot, later.clamp(max=count - 1) + count)
    return Picks(index.flatten(1).gather(1, place), is_positive, later < num_negative)


def sum_of_means(values: Tensor, counted: Tensor, over: Tensor) -> Tensor:
    """Sum [B, slots] values where `counted`, divide by each image's number of `over`, and add up the images."""
    return (torch.where(counted, values, 0) / over.sum(1, keepdim=True).clamp(min=1)).sum()


def slots_to_compute(counts: Tensor, slots: int) -> list[int]:
    """Decide how many of each image's slots to work on, of which the first `counts` [B] are filled.

    A CPU reads the counts for free and skips the empty slots, and so does an exported graph. A GPU would wait for
    them, and a compiled graph would depend on them, so those work on all.
    """
    if torch.jit.is_tracing():  # it records tensors that stand for integers; not every runtime takes empty batches
        return list(counts.clamp(min=1).unbind())  # type: ignore[arg-type]
    return counts.tolist() if reads_for_free(counts) else [slots] * len(counts)


def reads_for_free(values: Tensor) -> bool:
    return values.device.type == "cpu" and not torch.compiler.is_compiling()
