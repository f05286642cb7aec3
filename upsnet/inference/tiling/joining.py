"""One list of objects from the detections of overlapping tiles.

Detections in two tiles are sightings of one object if their masks agree where both tiles see. An object that fits into
a tile is taken from the one that has most room around it, and a larger one is put together from its sightings. What
only one tile sees counts if its centre belongs to that tile, so that overlaps do not collect false objects.

Shapes: T tiles, N detections, P pairs of them, G objects.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from upsnet.inference.tiling.grid import Tiling
from upsnet.model.outputs import MASK_SIZE, Detections
from upsnet.operators.boxes import area, bin_centres, centres, iou, sides

_SAME_IOU = 0.5  # of two masks where both tiles see
_NEAR_IOU = 0.1  # of two boxes there, below which their masks are not compared
_SAMPLES = 16  # along each side of two masks, to compare them
_OUTSIDE = -5.0  # the mask logit beyond a box


def join(found: Detections, counts: Sequence[int], tiling: Tiling, per_class: bool) -> Detections:
    """The objects of the whole input, best first, from so many detections of each tile in turn, in its own pixels.

    With `per_class`, only detections of one class can be the same object.
    """
    if not len(found):
        return found
    tiles = tiling.boxes().to(found.boxes.device)
    tile = torch.repeat_interleave(torch.tensor(counts)).to(tiles.device)
    found = replace(found, boxes=found.boxes + tiles[tile, :2].repeat(1, 2))
    of_tile = torch.arange(len(found), device=tiles.device).split(list(counts))
    matches = [
        match
        for a, b in tiling.later_neighbours()
        for match in _matches(found, of_tile[a], of_tile[b], _within(tiles[a], tiles[b]), per_class)
    ]
    _, group, sightings = torch.tensor(_groups(matches, tile.tolist()), device=tiles.device).unique(
        return_inverse=True, return_counts=True
    )

    outer = _outer_boxes(found.boxes, group, len(sightings))
    room = _room(outer[group], tiles[tile], tiling)
    order = room.argsort(descending=True, stable=True)
    order = order[group[order].argsort(stable=True)]  # by object, and the sighting with most room first
    first = sightings.cumsum(0) - sightings
    objects = found[best := order[first]]
    for index in (room[best] < 0).nonzero()[:, 0].tolist():
        pieces = order[first[index] : first[index] + sightings[index]]
        objects.boxes[index] = outer[index]
        objects.scores[index], objects.classes[index] = _joined_score(found[pieces])
        objects.mask_logits[index] = _joined_mask(found[pieces], tiles[tile[pieces]], outer[index], tiling)

    kept = ((sightings > 1) | (tiling.owners(centres(objects.boxes)) == tile[best])).nonzero()[:, 0]
    return objects[kept[objects.scores[kept].argsort(descending=True, stable=True)]]


def _matches(
    found: Detections, first: Tensor, second: Tensor, shared: Tensor, per_class: bool
) -> list[tuple[float, int, int]]:
    """The pairs of two tiles' detections whose masks agree inside the box `shared`, each with that IoU."""
    ones, others = _within(found.boxes[first], shared), _within(found.boxes[second], shared)
    near = iou(ones, others) > _NEAR_IOU
    if per_class:
        near &= found.classes[first, None] == found.classes[second]
    one, other = near.nonzero().T
    if not len(one):
        return []
    both = torch.cat([ones[one, :2].minimum(others[other, :2]), ones[one, 2:].maximum(others[other, 2:])], 1)
    first, second = first[one], second[other]
    mask, other_mask = (_sampled(found[each], both, _SAMPLES) > 0 for each in (first, second))
    overlap = (mask & other_mask).sum((1, 2)) / (mask | other_mask).sum((1, 2)).clamp(min=1)
    same = overlap > _SAME_IOU
    return list(zip(overlap[same].tolist(), first[same].tolist(), second[same].tolist(), strict=True))


def _groups(matches: list[tuple[float, int, int]], tiles: list[int]) -> list[int]:
    """For each detection, a number that its object's other sightings share.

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


def _outer_boxes(boxes: Tensor, group: Tensor, groups: int) -> Tensor:
    """[G, 4]: the box around each group of [N, 4] boxes."""
    index, empty = group[:, None].expand(-1, 2), boxes.new_empty(groups, 2)
    low = empty.scatter_reduce(0, index, boxes[:, :2], "amin", include_self=False)
    return torch.cat([low, empty.scatter_reduce(0, index, boxes[:, 2:], "amax", include_self=False)], 1)


def _room(boxes: Tensor, tiles: Tensor, tiling: Tiling) -> Tensor:
    """The least distance from [..., 4] boxes to the edges of their tiles, negative for a box that reaches beyond one.

    The edges of the image do not count, as no tile sees beyond them.
    """
    is_outermost = tiles == tiles.new_tensor([0, 0, *tiling.size[::-1]])
    return ((boxes - tiles) * tiles.new_tensor([1, 1, -1, -1])).masked_fill(is_outermost, tiling.side).amin(-1)


def _joined_score(pieces: Detections) -> tuple[Tensor, Tensor]:
    """The score and the class of an object in pieces, which count by their areas."""
    weights = area(pieces.boxes) / area(pieces.boxes).sum()
    votes = (pieces.classes[:, None] == pieces.classes) * (weights * pieces.scores)
    return votes.diagonal().sum(), pieces.classes[votes.sum(1).argmax()]


def _joined_mask(pieces: Detections, tiles: Tensor, box: Tensor, tiling: Tiling) -> Tensor:
    """[28, 28] logits on `box`: the mean of the pieces', each counting by the distance to its tile's edge."""
    x, y = torch.broadcast_tensors(*bin_centres(box[None], MASK_SIZE))
    weights = _room(torch.stack([x, y, x, y], -1), tiles[:, None, None], tiling).clamp(min=0)
    logits = _sampled(pieces, box.expand(len(pieces), 4), MASK_SIZE)
    return ((logits * weights).sum(0) / weights.sum(0)).where(weights.any(0), _OUTSIDE)


def _sampled(found: Detections, boxes: Tensor, bins: int) -> Tensor:
    """[N, bins, bins]: each mask's logits on a grid over another box."""
    points = torch.stack(torch.broadcast_tensors(*bin_centres(boxes, bins)), -1)
    grid = (points - centres(found.boxes)[:, None, None]) / sides(found.boxes)[:, None, None] * 2
    logits = F.grid_sample(found.mask_logits[:, None], grid, padding_mode="border", align_corners=False)[:, 0]
    return logits.where((grid.abs() <= 1).all(-1), _OUTSIDE)


def _within(boxes: Tensor, limit: Tensor) -> Tensor:
    return boxes.clamp(limit[:2].repeat(2), limit[2:].repeat(2))
