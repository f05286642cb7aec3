"""The panoptic head at inference: semantic logits and instances in, one id map out. It has no parameters.

From semantic logits X, and instances i with class c, box B and mask logits M, each pixel takes the argmax of

    Z[s]       = X[s]                                    for each stuff class s
    Z[i]       = S[i] + Y[i]                             in B, S[i] is X[c] and Y[i] is M resized; outside, both are 0
    Z[unknown] = max(X[things]) - max(S[i] over all i)   the second term is 0 with no instances

and unknown becomes void. So does one more channel, Z[unlabelled] = X[unlabelled], in a model that has learnt it.
The published model does this on the pixels of its input, and resizes the id map.

For smooth outlines it is done on the pixels of the output. There an instance cannot win outside its box, and the second
term of Z[unknown] is never below 0, so that no pixel depends on what is found elsewhere in the image.

Shapes: K classes of which S are stuff, N instances, H x W pixels.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from upsnet.config import TestConfig
from upsnet.model.outputs import Detections, Segmentation, Size, TopLogits
from upsnet.model.panoptic_argmax import panoptic_argmax
from upsnet.model.panoptic_blocks import Rule
from upsnet.model.resampling import nearest_pixels
from upsnet.model.upsnet.geometry import Geometry
from upsnet.structures.categories import Categories

_BAND_PIXELS = 1 << 20  # renumbered or counted at a time


def fuse(
    semantic: Tensor | TopLogits,
    found: Detections,
    size: Size,
    original: Size,
    categories: Categories,
    test: TestConfig,
    geometry: Geometry,
    tile: int | None = None,
    with_semantic: bool = True,
) -> Segmentation:
    """Fuse stride-4 logits [K, ., .] with detections on an input of `size`, into a segmentation of the `original` size.

    `tile` is the side of the tiles that the input was worked through in, if it was. A large image saves memory without
    `with_semantic`, which leaves `Segmentation.semantic` empty.
    """
    num_stuff, smooth = categories.num_stuff, test.smooth_outlines or tile is not None
    if smooth:
        boxes = found.resized(size, original).boxes
        covered = replace(geometry, inclusive_boxes=False).footprints(boxes, original, stride=1)
    else:
        covered = geometry.footprints(found.boxes, size, stride=1)
    rule = Rule(num_stuff, len(categories), size, original, test.overlap_limit, smooth)
    channel, classes, votes, pixels = panoptic_argmax(semantic, found, covered, rule, with_semantic)
    owner = _yield_to_stuff(votes)
    areas = torch.zeros_like(pixels).index_add_(0, owner, pixels)[1:]
    if tile is not None:
        areas[:num_stuff] = _stuff_areas_in_a_tile(channel, owner, num_stuff, tile * max(original) / max(size))

    channel_classes = torch.cat([torch.arange(num_stuff, device=owner.device), found.classes])
    channel_scores = F.pad(found.scores, (num_stuff, 0), value=1)
    present = (areas > 0) & ((channel_classes >= num_stuff) | (areas >= test.stuff_area_limit))
    ids = _renumber(channel, F.pad(present.cumsum(0) * present, (1, 0)).int()[owner])
    classes = _resize(classes, original) if with_semantic else classes
    rows = present.nonzero()[:, 0]  # the only wait for the device
    segments = channel_classes[rows], channel_scores[rows]
    return Segmentation(_resize(ids, original), *segments, classes, stuff_areas=areas[:num_stuff])


def _yield_to_stuff(votes: Tensor) -> Tensor:
    """The channel that gets each channel's pixels. An instance yields to a stuff class that has half of its votes."""
    own, num_stuff = torch.arange(len(votes), device=votes.device), votes.shape[1] - 1
    if not num_stuff:
        return own
    most, favourite = votes[:, :num_stuff].max(1)
    return torch.where((own > num_stuff) & (2 * most >= votes.sum(1)), favourite + 1, own)


def _stuff_areas_in_a_tile(channel: Tensor, owner: Tensor, num_stuff: int, side: float) -> Tensor:
    """[S]: the most pixels that each stuff class has in one square of `side`, among squares half a side apart.

    Specks all over a large image would add up to any limit, and a limit that grew with the image would erase a pond.
    """
    step, stuff = max(1, round(side / 2)), owner.clamp(max=1 + num_stuff).int()
    (height, width), slots = channel.shape, 2 + num_stuff
    first_slot = torch.arange(width, dtype=torch.int32, device=channel.device) // step * slots
    counts = owner.new_zeros(-(-height // step) + 1, (-(-width // step) + 1) * slots)
    for row, cells in zip(channel.split(step), counts, strict=False):
        for band in row.split(max(1, _BAND_PIXELS // width)):  # `bincount` would make a GPU wait
            slot = stuff.index_select(0, band.flatten()).view_as(band).add_(first_slot).flatten()
            cells.index_add_(0, slot, cells.new_ones(1).expand(len(slot)))
    counts = counts.unflatten(1, (-1, slots))[:, :, 1:-1]
    return (counts[:-1, :-1] + counts[1:, :-1] + counts[:-1, 1:] + counts[1:, 1:]).amax((0, 1))


def _renumber(channel: Tensor, numbers: Tensor) -> Tensor:
    """Replace each value of an int32 [H, W] map by its entry in `numbers`, in place."""
    for band in channel.view(-1).split(_BAND_PIXELS):
        band.copy_(numbers.index_select(0, band))
    return channel


def _resize(values: Tensor, size: Size) -> Tensor:
    """Nearest-neighbour resizing of an integer [H, W] map."""
    for axis in (1, 0):
        if values.shape[axis] != size[axis]:
            values = values.index_select(axis, nearest_pixels(values.shape[axis], size[axis], values.device))
    return values
