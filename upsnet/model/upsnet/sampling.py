"""Matching and random sampling with fixed shapes, so that a GPU never waits for the host."""

import random
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from upsnet.operators.boxes import area, intersection, iou
from upsnet.structures.batch import Target

_MASK = 2**31 - 1
_FEW_KEYS = 1 << 13  # the host hashes so many in less time than it takes to launch the work
_PAIRS_AT_ONCE = 1 << 23  # bounds the memory of matching many objects against many anchors
_INSIDE = 0.7  # the fraction of a box that must lie in a crowd for it to count as part of it
_TIE = 1 - 1e-4  # all anchors of one area that hold a small object overlap it equally, but for rounding


class Matches(NamedTuple):
    """For each of M candidate boxes."""

    iou: Tensor  # float32 [M]: with the object it overlaps most
    object: Tensor  # int64 [M]: that object; 0 if there are none
    is_best: Tensor  # bool [M]: some object overlaps no other candidate more


class Picks(NamedTuple):
    """A fixed number of slots: positives, then negatives, then unused ones."""

    chosen: Tensor  # int64 [slots]
    positive: Tensor  # bool [slots]
    used: Tensor  # bool [slots]


def match(objects: Tensor, candidates: Tensor) -> Matches:
    """Match [M, 4] candidates to [N, 4] objects. Of equal overlaps, the first object's counts."""
    if not len(objects):
        best = candidates.new_zeros(len(candidates))
        return Matches(best, best.long(), best.bool())
    found, chunk = None, max(1, _PAIRS_AT_ONCE // len(candidates))
    for start in range(0, len(objects), chunk):
        overlaps = iou(objects[start : start + chunk], candidates)
        best, owner = overlaps.max(0)
        is_best = (overlaps >= _TIE * overlaps.amax(1, keepdim=True).clamp(min=1e-12)).any(0)
        if found is not None:
            owner = torch.where(best > found.iou, owner + start, found.object)
            best, is_best = best.maximum(found.iou), is_best | found.is_best
        found = Matches(best, owner, is_best)
    assert found is not None
    return found


def lies_inside(crowds: Tensor, candidates: Tensor) -> Tensor:
    """Check whether each of [M, 4] candidates lies mostly inside one of [N, 4] boxes."""
    return (intersection(crowds, candidates) > _INSIDE * area(candidates)).any(0)


def lies_on(objects: Tensor, candidates: Tensor, min_iou: float) -> Tensor:
    """Check whether each of M candidates lies mostly inside an object's box, or overlaps it by `min_iou`."""
    return lies_inside(objects, candidates) | (match(objects, candidates).iou >= min_iou)


def rows(table: Tensor, index: Tensor) -> Tensor:
    """Return `table[index]`, or zeros from an empty table: an image with no objects still has slots to fill."""
    return table[index] if len(table) else table.new_zeros(len(index), *table.shape[1:])


def random_keys(count: int, seed: int, purpose: str, device: torch.device) -> Tensor:
    """Draw `count` distinct, non-negative int64 keys in random order.

    A hash rather than a generator, so that every device draws the same and there is no state to checkpoint.
    """
    draw = random.Random(f"{seed}/{purpose}")
    keys = np.arange(count, dtype=np.int64) if count <= _FEW_KEYS else torch.arange(count, device=device)
    for multiplier in (0x7FEB352D, 0x2C1B3C6D, 0x297A2D39):  # odd, so each round permutes the 31-bit numbers
        keys += draw.getrandbits(30)
        keys *= multiplier
        keys &= _MASK
        keys ^= keys >> 15
    return torch.as_tensor(keys).to(device, non_blocking=True)


def uniform_noise(count: int, target: Target, purpose: str) -> Tensor:
    """Draw float32 [count] numbers strictly between 0 and 1."""
    return (random_keys(count, target.seed, purpose, target.boxes.device) / (_MASK + 1)).clamp(1e-6, 1 - 1e-6)


def normal_noise(count: int, target: Target, purpose: str) -> Tensor:
    """Draw float32 [count] numbers from the standard normal distribution."""
    return torch.special.ndtri(uniform_noise(count, target, purpose))


def pick(positive: Tensor, negative: Tensor, keys: Tensor, slots: int, positive_fraction: float) -> Picks:
    """Sample from two bool [M] masks: positives up to their fraction of the slots, and negatives for the rest."""

    count, most_positives = min(slots, len(keys)), max(1, int(slots * positive_fraction))
    chosen, index = torch.where(torch.stack([positive, negative]), keys, -1).topk(count)  # [2, count]
    num_positive, num_negative = (chosen >= 0).sum(1)
    num_positive = num_positive.clamp(max=most_positives)
    slot = torch.arange(slots, device=keys.device)
    is_positive, later = slot < num_positive, slot - num_positive
    place = torch.where(is_positive, slot, later.clamp(max=count - 1) + count)
    return Picks(index.take(place), is_positive, later < num_negative)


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
    is_free = counts.device.type == "cpu" and not torch.compiler.is_compiling()
    return counts.tolist() if is_free else [slots] * len(counts)
