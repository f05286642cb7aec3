"""Finding the flips and turns that make one class look like another, as with left and right doors, or 6 and 9.

Each labelled region is given the class of the most similar one in other images, both as it is and after the change. A
change is harmful if it makes two classes trade places.
"""

import re
from collections import Counter
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from upsnet.data.classes import is_background
from upsnet.data.records import read_each, spread
from upsnet.data.split import Split
from upsnet.io.channels import UnreadableImage, to_rgb
from upsnet.structures.regions import Regions

_MEASURED_PIXELS, _MEASURED_IMAGES = 40_000_000, (24, 200)  # so many pixels, but within these numbers of images
_PER_CLASS, _PER_IMAGE = 100, 4  # regions of one class
_PATCH = 16  # pixels a side
_FAR, _PIXEL_NOISE = 2, 0.5  # a squared distance is far beyond this multiple of a class's usual one, plus this much
_LEAST_RISE = 0.1  # in the fraction of each of two classes that is taken for the other
_CLEAR_RISE = 3.5  # standard errors, for both classes together


class Change(NamedTuple):
    """A turn by some degrees, after a left-right flip or none."""

    degrees: int
    mirrored: bool

    @property
    def matrix(self) -> np.ndarray:
        """[2, 2], for (x, y) around the centre."""
        return np.asarray(cv2.getRotationMatrix2D((0, 0), self.degrees, 1)[:, :2] * (-1 if self.mirrored else 1, 1))


class _Region(NamedTuple):
    image: int
    class_: int
    patch: np.ndarray  # float32 [P, P, 2]: the mask and the standardised brightness, in a square around the region
    place: np.ndarray  # [2]: its x and y, from -1 to 1


class Symmetry:
    """Tells which changes a split's classes bear. Images are read once, and only when it is first asked."""

    def __init__(self, split: Split) -> None:
        self._split = split

    def mirrored_pair(self) -> tuple[str, str] | None:
        """Return two classes that a left-right flip exchanges, by their pixels or else by their names."""
        words = {tuple(re.findall(r"[a-z]+|\d+", c.name.lower())): c.name for c in self._split.categories}
        named = (
            (name, words[other])
            for own, name in words.items()
            if (other := tuple("right" if word == "left" else word for word in own)) != own and other in words
        )
        return self._exchanged(Change(0, mirrored=True)) or next(named, None)

    def turned_pair(self, flip: bool) -> tuple[str, str] | None:
        """Return two classes that some turn exchanges. With `flip`, a turn may follow a left-right flip."""
        changes = [Change(degrees, mirrored=False) for degrees in (180, 90, 45)]
        changes += [Change(degrees, mirrored=True) for degrees in (180, 90, 270) if flip]
        return next(filter(None, map(self._exchanged, changes)), None)

    def _exchanged(self, change: Change) -> tuple[str, str] | None:
        if not self._regions:
            return None
        counts = np.bincount([region.class_ for region in self._regions], minlength=len(self._split.categories))
        for with_place in (False, True):  # twins may differ only in where they lie, like the lungs
            plain, there, back = self._confusions([change.matrix, change.matrix.T], with_place)
            back = back.T
            rise = np.minimum((there - plain) / counts.clip(1)[:, None], (back - plain.T) / counts.clip(1))
            errors = (there + back - plain - plain.T) / np.sqrt(there + back + plain + plain.T + 1)
            errors[(rise < _LEAST_RISE) | np.eye(len(counts), dtype=bool)] = 0
            if errors.max() > _CLEAR_RISE:
                first, second = divmod(int(errors.argmax()), len(counts))
                return self._split.categories[first].name, self._split.categories[second].name
        return None

    def _confusions(self, matrices: list[np.ndarray], with_place: bool) -> list[np.ndarray]:
        """Return [K, K] counts of each class's regions that resemble each class: as they are, then after each matrix.

        A changed region that is far even from its nearest one resembles nothing, and so teaches no wrong class.
        """
        regions, size = self._regions, len(self._split.categories)
        images, classes = np.array([region[:2] for region in regions]).T
        features = [np.stack([_features(each, m, with_place) for each in regions]) for m in (np.eye(2), *matrices)]
        known, counts, limits = features[0], [], np.zeros(size)
        for changed in features:
            distances = (changed**2).sum(axis=1)[:, None] + (known**2).sum(axis=1) - 2 * changed @ known.T
            distances[images[:, None] == images] = np.finfo(np.float32).max
            nearest, least = classes[distances.argmin(axis=1)], distances.min(axis=1).astype(float)
            for k in set(classes.tolist()) if changed is known else ():
                limits[k] = _FAR * np.percentile(least[classes == k], 90) + _PIXEL_NOISE
            pairs = (classes * size + nearest)[least <= limits[nearest]]
            counts.append(np.bincount(pairs, minlength=size**2).reshape(size, size))
        return counts

    @cached_property
    def _regions(self) -> list[_Region]:
        """Some regions of every class, or none if there are not two classes to confuse."""
        split, table = self._split, self._split.segment_table()
        classes = [k for k in np.unique(table.classes).tolist() if not is_background(split.categories[k].name)]
        if len(classes) < 2 or len(split) < 2:
            return []
        images = {i for k in classes for i in spread(np.unique(table.image[table.classes == k]).tolist(), _PER_CLASS)}
        count = np.clip(_MEASURED_PIXELS / split.image_sizes().prod(axis=1).mean(), *_MEASURED_IMAGES)
        found = read_each(lambda i: _regions_of(split, i), spread(sorted(images), int(count)))
        regions = [region for each in found if not isinstance(each, UnreadableImage) for region in each]
        return [each for k in classes for each in spread([r for r in regions if r.class_ == k], _PER_CLASS)]


def _regions_of(split: Split, i: int) -> list[_Region]:
    labelled, found, taken = split.read(i), [], Counter[int]()
    grey, regions = cv2.cvtColor(to_rgb(labelled.image), cv2.COLOR_RGB2GRAY), Regions(labelled.ids)
    for id_, (x1, y1, x2, y2) in zip(regions.values.tolist(), regions.boxes.astype(int).tolist(), strict=True):
        if not id_ or taken[class_ := int(labelled.classes[id_ - 1])] >= _PER_IMAGE:
            continue
        taken[class_] += 1
        mask = (labelled.ids[y1:y2, x1:x2] == id_).view(np.uint8)
        centre, radius = cv2.minEnclosingCircle(cv2.findNonZero(mask))  # which turns with the region
        place, scale = np.add(centre, (x1, y1)), 2 * _PATCH / (radius + 1)
        layers = []
        for layer, middle, border in ((255 * mask, centre, cv2.BORDER_CONSTANT), (grey, place, cv2.BORDER_REPLICATE)):
            matrix = np.c_[scale * np.eye(2), 2 * _PATCH - 0.5 - scale * np.array(middle)]
            fine = cv2.warpAffine(layer, matrix, (4 * _PATCH, 4 * _PATCH), borderMode=border).astype(np.float32)
            layers.append(cv2.resize(fine, (_PATCH, _PATCH), interpolation=cv2.INTER_AREA))
        patch = np.dstack([layers[0] / 64, (layers[1] - layers[1].mean()) / (layers[1].std() + 4)])
        found.append(_Region(i, class_, patch, (2 * place + 1) / grey.shape[::-1] - 1))
    return found


def _features(region: _Region, matrix: np.ndarray, with_place: bool) -> np.ndarray:
    middle = np.full(2, (_PATCH - 1) / 2)
    moved = np.c_[matrix, middle - matrix @ middle]
    patch = cv2.warpAffine(region.patch, moved, (_PATCH, _PATCH), borderMode=cv2.BORDER_REPLICATE)
    return np.append(patch / _PATCH, 2 * with_place * matrix @ region.place).astype(np.float32)
