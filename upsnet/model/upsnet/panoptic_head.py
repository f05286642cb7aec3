"""The panoptic head: semantic logits and instances in, one id map out. It has no parameters.

From semantic logits X, and instances i with class c, box B and mask logits M, each pixel takes the argmax of

    Z[s]       = X[s]                                    for each stuff class s
    Z[i]       = S[i] + Y[i]                             in B, S[i] is X[c] and Y[i] is M resized; outside, both are 0
    Z[unknown] = max(X[things]) - max(S[i] over all i)   the second term is 0 with no instances

and unknown becomes void. So does one more channel, Z[unlabelled] = X[unlabelled], in a model that has learnt it.
`panoptic_loss.py` trains the same channels with a cross-entropy.

The published model does this on the pixels of its input, and resizes the id map. For smooth outlines it is done on the
pixels of the output. There an instance cannot win outside its box, and the second term of Z[unknown] is never below 0,
so that no pixel depends on what is found elsewhere in the image.

The head takes tensors on any device, or NumPy arrays, for which it needs no torch.
Shapes: K classes of which S are stuff, N instances, H x W pixels.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from upsnet.config import TestConfig
from upsnet.nms import cpu_kernels
from upsnet.nms.fusion import Rule, Winners, kernel_argmax
from upsnet.structures.arrays import Array, Size, beside, cast, namespace, nearest_pixels, spans, take
from upsnet.structures.categories import Categories
from upsnet.structures.masks import Footprints
from upsnet.structures.outputs import Detections, ModelOutput, Segmentation

_BAND_PIXELS = 1 << 20  # renumbered or counted at a time


class PanopticHead:
    """`inclusive_boxes` is the box convention of published checkpoints."""

    def __init__(self, categories: Categories, inclusive_boxes: bool) -> None:
        self.categories, self.inclusive_boxes = categories, inclusive_boxes

    def __call__(
        self, output: ModelOutput, test: TestConfig, sizes: Sequence[Size], with_semantic: bool = True
    ) -> list[Segmentation]:
        """Segment each image of a batch at its (height, width) of `sizes`.

        The score thresholds apply here, after NMS, so one output serves all that are as high or higher.
        """
        slots, longer, xp = output.instances, output.for_ap, namespace(output.sizes)
        thresholds = beside(slots.scores, np.array(test.thresholds(self.categories), np.float32))
        passes = slots.scores > thresholds[slots.classes]
        passing_first, results = xp.argsort(~passes, stable=True), []
        counts = [passes.sum(1), ((slots if longer is None else longer).scores > 0).sum(1)]
        known = xp.column_stack([output.sizes, *counts]).tolist()  # a GPU waits here, and once more for each image
        for image, ((height, width, count, count_for_ap), shown) in enumerate(zip(known, sizes, strict=True)):
            semantic, found = output.semantic[image], slots[image][passing_first[image, :count]]
            result = self.fuse(semantic, found, (height, width), shown, test, output.tile, with_semantic)
            if longer is not None:
                result = replace(result, detections=longer[image][:count_for_ap].resized((height, width), shown))
            results.append(result)
        return results

    def fuse(
        self,
        semantic: Array,
        found: Detections,
        size: Size,
        shown: Size,
        test: TestConfig,
        tile: int | None = None,
        with_semantic: bool = True,
    ) -> Segmentation:
        """Fuse one image's [K, H / 4, W / 4] logits and instances on an input of `size` into a map of size `shown`.

        `tile` is the side of the tiles that the input was stitched from, if it was.
        """
        xp, num_stuff = namespace(found.scores), self.categories.num_stuff
        smooth = test.smooth_outlines or tile is not None
        rule = Rule(num_stuff, len(self.categories), size, shown, test.overlap_limit, smooth)

        # 1. Drop each instance that better ones of its class overlap, and give each pixel to its strongest channel.
        boxes = found.resized(size, shown).boxes if smooth else found.boxes
        covered = Footprints.of(boxes, rule.pixels, 1, self.inclusive_boxes and not smooth)
        winners = _argmax(semantic, found, covered, rule, with_semantic)

        # 2. An instance that the semantic head mostly takes for one stuff class becomes part of that class.
        owner, areas = _yield_to_stuff(winners)

        # 3. A stuff class with too few pixels becomes void.
        if tile is not None:
            areas[:num_stuff] = _stuff_areas_in_a_tile(winners.channel, owner, rule, tile * max(shown) / max(size))
        classes = xp.concatenate([beside(owner, np.arange(num_stuff)), found.classes])
        scores = xp.concatenate([beside(owner, np.ones(num_stuff, np.float32)), found.scores])
        present = (areas > 0) & ((classes >= num_stuff) | (areas >= test.stuff_area_limit))

        # 4. Number the segments that remain from 1, and bring the map to the size that is shown.
        numbers = xp.concatenate([xp.zeros_like(owner[:1]), present.cumsum(0) * present])
        ids = _resize(_renumber(winners.channel, cast(numbers, "int32")[owner]), shown)
        own_classes = _resize(winners.semantic, shown) if with_semantic else None
        rows = xp.argwhere(present)[:, 0]
        things = found[present[num_stuff:]].resized(size, shown) if test.keep_overlaps else None
        return Segmentation(ids, classes[rows], scores[rows], own_classes, stuff_areas=areas[:num_stuff], things=things)


def _argmax(semantic: Array, found: Detections, covered: Footprints, rule: Rule, with_semantic: bool) -> Winners:
    """Evaluate the formula at every pixel, in one operator. `tests/model/reference.py` has it written out."""
    if isinstance(found.scores, np.ndarray):
        return kernel_argmax(cpu_kernels(), semantic, found, covered, rule, with_semantic)
    from upsnet.operators.panoptic_argmax import panoptic_argmax  # needs torch

    return panoptic_argmax(semantic, found, covered, rule, with_semantic)


def _yield_to_stuff(winners: Winners) -> tuple[Array, Array]:
    """Return the channel [1 + S + N] that gets each channel's pixels, and the areas [S + N] that result.

    An instance yields to a stuff class that has half of its votes.
    """
    votes, xp = winners.votes, namespace(winners.votes)
    own, num_stuff = xp.arange(len(votes), device=votes.device), votes.shape[1] - 1
    if not num_stuff:
        return own, winners.areas[1:]
    yields = (own > num_stuff) & (2 * xp.amax(votes[:, :num_stuff], 1) >= votes.sum(1))
    owner = xp.where(yields, votes[:, :num_stuff].argmax(1) + 1, own)
    stuff_areas = ((owner == own[1 : 1 + num_stuff, None]) * winners.areas).sum(1)
    return owner, xp.concatenate([stuff_areas, (winners.areas * ~yields)[1 + num_stuff :]])


def _stuff_areas_in_a_tile(channel: np.ndarray, owner: np.ndarray, rule: Rule, side: float) -> np.ndarray:
    """Count the most pixels [S] that each stuff class has in one square of `side`, among squares half a side apart.

    Specks all over a large image would add up to any limit, and a limit that grew with the image would erase a pond.
    """
    (height, width), step, slots = channel.shape, max(1, round(side / 2)), 2 + rule.stuff
    stuff, first_slot = owner.clip(max=1 + rule.stuff), np.arange(width) // step * slots
    counts = np.zeros((-(-height // step) + 1, (-(-width // step) + 1) * slots), np.int64)
    for rows, cells in zip(spans(height, step), counts, strict=False):
        for band in spans(rows.stop - rows.start, max(1, _BAND_PIXELS // width)):
            cells += np.bincount((stuff.take(channel[rows][band]) + first_slot).ravel(), minlength=len(cells))
    squares = counts.reshape(len(counts), -1, slots)[:, :, 1:-1]
    return (squares[:-1, :-1] + squares[1:, :-1] + squares[:-1, 1:] + squares[1:, 1:]).max((0, 1))


def _renumber(channel: Array, numbers: Array) -> Array:
    """Replace each value of an int32 [H, W] map by its entry in `numbers`, in place."""
    pixels = channel.reshape(-1)
    for band in spans(len(pixels), _BAND_PIXELS):
        pixels[band] = take(numbers, pixels[band])
    return channel


def _resize(values: Array, size: Size) -> Array:
    """Resize an integer [H, W] map by nearest neighbours."""
    for axis in (1, 0):
        if values.shape[axis] != size[axis]:
            values = take(values, beside(values, nearest_pixels(values.shape[axis], size[axis])), axis)
    return values
