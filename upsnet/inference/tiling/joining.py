"""One list of objects from the detections of overlapping tiles.

Detections in two tiles are sightings of one object if their masks agree where both tiles see. An object that fits into
a tile is taken from the one that has most room around it, and a larger one is put together from its sightings. What
only one tile sees counts if its centre belongs to that tile, so that overlaps do not collect false objects.

Shapes: T tiles, N detections, P pairs of them, G objects.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from upsnet.inference.tiling.grid import Tiling
from upsnet.structures.masks import OUTSIDE, grid_in, mask_from, paste
from upsnet.structures.outputs import Detections

_SAME_IOU = 0.5  # of two masks where both tiles see
_NEAR_IOU = 0.1  # of two boxes there, below which their masks are not compared
_LEAST_SAMPLES = 16  # along each side of two masks, to compare them


def join(found: Detections, counts: Sequence[int], tiling: Tiling, per_class: bool) -> Detections:
    """Return the objects of the whole input, best first.

    `found` has `counts` detections of each tile in turn, in that tile's own pixels. With `per_class`, only detections
    of one class can be the same object.
    """
    if not len(found):
        return found
    tiles, tile = tiling.boxes(), np.repeat(np.arange(len(counts)), counts)
    found = replace(found, boxes=found.boxes + np.tile(tiles[tile, :2], 2))
    of_tile = np.split(np.arange(len(found)), np.cumsum(counts)[:-1])
    matches = [
        match
        for a, b in tiling.later_neighbours()
        for match in _matches(found, of_tile[a], of_tile[b], _within(tiles[a], tiles[b]), per_class)
    ]
    _, group, sightings = np.unique(_groups(matches, tile.tolist()), return_inverse=True, return_counts=True)
    first, grouped = sightings.cumsum() - sightings, found.boxes[group.argsort()]
    outer = np.hstack([np.minimum.reduceat(grouped[:, :2], first), np.maximum.reduceat(grouped[:, 2:], first)])

    room = _room(outer[group], tiles[tile], tiling)
    order = np.lexsort((-room, group))  # by object, and the sighting with most room first
    objects = found[best := order[first]]
    for index in np.flatnonzero(room[best] < 0):
        rows = order[first[index] : first[index] + sightings[index]]
        pieces, objects.boxes[index] = found[rows], outer[index]
        objects.scores[index], objects.classes[index] = _joined_score(pieces)
        logits_at = partial(_joined_logits, pieces, tiles[tile[rows]], tiling)
        objects.mask_logits[index] = mask_from(logits_at, outer[index], objects.mask_logits.shape[1])

    kept = np.flatnonzero((sightings > 1) | (tiling.owners(objects.boxes) == tile[best]))
    return objects[kept[np.argsort(-objects.scores[kept], stable=True)]]


def _matches(
    found: Detections, first: np.ndarray, second: np.ndarray, shared: np.ndarray, per_class: bool
) -> list[tuple[float, int, int]]:
    """List the pairs of two tiles' detections whose masks agree inside the box `shared`, each after that IoU."""
    ones, others = _within(found.boxes[first], shared), _within(found.boxes[second], shared)
    common = _area(_within(ones[:, None], others))
    near = common > _NEAR_IOU * (_area(ones)[:, None] + _area(others) - common)
    if per_class:
        near &= found.classes[first, None] == found.classes[second]
    one, other = near.nonzero()
    both = np.hstack([np.minimum(ones[one, :2], others[other, :2]), np.maximum(ones[one, 2:], others[other, 2:])])
    samples = max(_LEAST_SAMPLES, found.mask_logits.shape[1] // 2)
    first, second, grid = first[one], second[other], grid_in(both, samples)
    mask, other_mask = (paste(found.mask_logits[each], found.boxes[each], *grid) > 0 for each in (first, second))
    overlap = (mask & other_mask).sum((1, 2)) / (mask | other_mask).sum((1, 2)).clip(min=1)
    same = overlap > _SAME_IOU
    return list(zip(overlap[same].tolist(), first[same].tolist(), second[same].tolist(), strict=True))


def _groups(matches: list[tuple[float, int, int]], tiles: list[int]) -> list[int]:
    """Give each detection a number that its object's other sightings share.

    The best matches come first. An object takes one sighting from a tile, so what any tile tells apart stays apart.
    """
    group = list(range(len(tiles)))
    members = [{tile: index} for index, tile in enumerate(tiles)]
    for _, first, second in sorted(matches, reverse=True):
        smaller, larger = sorted((group[first], group[second]), key=lambda number: len(members[number]))
        if members[smaller].keys().isdisjoint(members[larger].keys()):
            members[larger] |= members[smaller]
            for index in members[smaller].values():
                group[index] = larger
    return group


def _room(boxes: np.ndarray, tiles: np.ndarray, tiling: Tiling) -> np.ndarray:
    """Measure the least distance from [..., 4] boxes to the edges of their tiles, negative for one that reaches beyond.

    The edges of the image do not count, as no tile sees beyond them.
    """
    is_outermost = tiles == [0, 0, *tiling.size[::-1]]
    return np.where(is_outermost, tiling.side, (boxes - tiles) * [1, 1, -1, -1]).min(-1)


def _joined_score(pieces: Detections) -> tuple[float, int]:
    """Return the score and the class of an object in pieces, which count by their areas."""
    weights = _area(pieces.boxes) / _area(pieces.boxes).sum()
    votes = (pieces.classes[:, None] == pieces.classes) * (weights * pieces.scores)
    return votes.trace(), pieces.classes[votes.sum(1).argmax()]


def _joined_logits(pieces: Detections, tiles: np.ndarray, tiling: Tiling, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Average the pieces' mask logits on a grid. Each counts by the distance to its tile's edge."""
    points = np.stack(np.meshgrid(x, y) * 2, -1)
    weights = _room(points, tiles[:, None, None], tiling).clip(min=0)
    total = (paste(pieces.mask_logits, pieces.boxes, x[None], y[None]) * weights).sum(0)
    return np.divide(total, weights.sum(0), out=np.full_like(total, OUTSIDE), where=weights.any(0))


def _within(boxes: np.ndarray, limits: np.ndarray) -> np.ndarray:
    return boxes.clip(np.tile(limits[..., :2], 2), np.tile(limits[..., 2:], 2))


def _area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).prod(-1)
