"""The pixels of a thing that other things cover in the id map, and the whole mask that they complete."""

import cv2
import numpy as np

from upsnet.structures.masks import binary_mask
from upsnet.structures.measures import Crop, PixelBox
from upsnet.structures.outputs import Detections

Runs = list[list[int]]  # pixels, as a `y x1 x2` for each run within a row

_RIM = 0.1  # of a mask's greatest depth, and at least a pixel


def covered_runs(ids: np.ndarray, id_: int, box: PixelBox, thing: Detections, first_thing: int) -> Runs:
    """Return the pixels of a thing's own mask that other things have won.

    The thing has `id_` and `box` in the map `ids` [H, W], where the things' ids start from `first_thing`. Left out are
    specks, which its mask does not join to its own pixels, and rims, where it only brushes a neighbour.
    """
    x1, y1, x2, y2 = (max(int(side), 0) for side in thing.boxes.tolist())
    around = ids[y1 : y2 + 1, x1 : x2 + 1]
    if not ((around >= first_thing) & (around != id_)).any():
        return []
    own = Crop(*binary_mask(thing.mask_logits, thing.boxes, (ids.shape[0], ids.shape[1])))
    x1, y1, x2, y2 = frame = _around(box, own.box)
    window = ids[y1:y2, x1:x2]
    mask, is_visible = own.within(frame), window == id_
    covered = mask & (window >= first_thing) & ~is_visible
    if not covered.any():
        return []
    mask |= is_visible
    covered &= _parts_that_meet(mask, is_visible)
    covered = _parts_that_meet(covered, covered & ~_rim(mask))
    rows, columns = np.nonzero(np.diff(covered, axis=1, prepend=False, append=False))
    return np.column_stack([y1 + rows[::2], x1 + columns.reshape(-1, 2)]).tolist()


def whole_box(box: PixelBox, covered: Runs) -> PixelBox:
    """Return the box around a segment's visible pixels, which fill `box`, and its covered ones."""
    return _around(box, *((x1, y, x2, y + 1) for y, x1, x2 in covered))


def whole_mask(ids: np.ndarray, id_: int, box: PixelBox, covered: Runs) -> Crop:
    """Return a segment's pixels in `ids`, which lie within `box`, together with its covered ones."""
    left, top, right, bottom = whole_box(box, covered)
    mask = ids[top:bottom, left:right] == id_
    for y, x1, x2 in covered:
        mask[y - top, x1 - left : x2 - left] = True
    return Crop(mask, left, top)


def _around(*boxes: PixelBox) -> PixelBox:
    x1, y1, x2, y2 = zip(*boxes, strict=True)
    return min(x1), min(y1), max(x2), max(y2)


def _parts_that_meet(mask: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Return the connected parts of a bool mask that hold some of the `seeds`, which lie within it."""
    count, parts = cv2.connectedComponents(mask.view(np.uint8))
    is_met = np.zeros(count, bool)
    is_met[parts[seeds]] = True
    return is_met[np.asarray(parts, np.int32)]


def _rim(mask: np.ndarray) -> np.ndarray:
    """Return the thin margin around a bool mask's body. A hairline has no body, and so no rim."""
    depth = cv2.distanceTransform(np.pad(mask, 1).view(np.uint8), cv2.DIST_L2, 3)[1:-1, 1:-1]
    width = max(1, int(_RIM * depth.max()))
    body = depth > width
    return cv2.dilate(body.view(np.uint8), np.ones((2 * width + 1,) * 2, np.uint8)).view(bool) & ~body
