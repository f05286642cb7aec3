"""Which image each training sample comes from, and whether its crop is to hold an object.

A visit decodes an image once, and takes `data.crops_per_image` samples from it. The samples of a few visits alternate,
so that a batch mixes images. Of the visits, the fraction `data.object_crops` goes through epochs of the images that
have objects, and the rest through epochs of all images.
"""

import math
from typing import NamedTuple

import numpy as np

from upsnet.config import DataConfig
from upsnet.data.split import Split

_ALL_IMAGES, AUGMENTATION, _OBJECT_IMAGES = range(3)  # independent random streams
_MAX_VISITS, _MAX_BYTES = 8, 3 * 2**27  # of the visits whose samples alternate, and of their images together


class Visit(NamedTuple):
    image: int  # a position in the split
    on_object: bool


class Order:
    """`order[number]` is the visit that a sample belongs to."""

    def __init__(self, split: Split, config: DataConfig, seed: int, pixel_bytes: int) -> None:
        self._crops, self._fraction = config.crops_per_image, 0.0
        self.images_in_use = 0  # how many a loader must keep, so as to decode each once a visit
        if self._crops > 1:
            image_bytes = pixel_bytes * split.image_sizes().prod(axis=1).mean()
            self.images_in_use = int(np.clip(_MAX_BYTES / image_bytes, 1, _MAX_VISITS))
        self.class_weights = np.ones(len(split.categories))  # for the choice of an object within an image
        self._all = self._with_objects = _Epochs(len(split), None, seed, _ALL_IMAGES)
        if not (config.repeat_threshold or config.object_crops):
            return
        table = split.segment_table()
        if config.repeat_threshold:
            factors = repeat_factors(table.image, table.classes, len(split), config.repeat_threshold)
            self._all = _Epochs(len(split), np.maximum(factors, 1), seed, _ALL_IMAGES)
        if config.object_crops and table.is_object.any():
            images, classes = table.image[table.is_object], table.classes[table.is_object]
            factors = repeat_factors(images, classes, len(split), threshold=1)
            self._fraction, self._with_objects = config.object_crops, _Epochs(len(split), factors, seed, _OBJECT_IMAGES)
            self.class_weights = np.bincount(classes, minlength=len(split.categories)).clip(min=1) ** -0.5

    def __getitem__(self, number: int) -> Visit:
        width = max(self.images_in_use, 1)
        visit = number // (width * self._crops) * width + number % width
        earlier = math.floor(visit * self._fraction)  # visits on objects, which are spread evenly among the others
        if math.floor((visit + 1) * self._fraction) > earlier:
            return Visit(self._with_objects[earlier], on_object=True)
        return Visit(self._all[visit - earlier], on_object=False)


class _Epochs:
    """An endless sequence of images. Each epoch has every image once, or as often as its factor, in a new order."""

    def __init__(self, count: int, factors: np.ndarray | None, seed: int, stream: int) -> None:
        self._count, self._factors, self._seed = count, factors, (seed, stream)
        self._epoch, self._images = 0, self._shuffled(0)

    def __getitem__(self, number: int) -> int:
        epoch, position = divmod(number, len(self._images))
        if epoch != self._epoch:
            self._epoch, self._images = epoch, self._shuffled(epoch)
        return int(self._images[position])

    def _shuffled(self, epoch: int) -> np.ndarray:
        rng = np.random.default_rng([*self._seed, epoch])
        return rng.permutation(np.arange(self._count) if self._factors is None else repeated(self._factors, rng))


def repeat_factors(images: np.ndarray, classes: np.ndarray, count: int, threshold: float) -> np.ndarray:
    """Return [count]: for each image `sqrt(threshold / f)`, where a fraction f of the images has its rarest class.

    `images` and `classes` have an entry for each segment. An image with no segment gets 0. This is the repeat-factor
    sampling of Gupta et al. (LVIS, 2019).
    """
    span = classes.max(initial=0) + 1
    pairs = np.sort(images.astype(np.int64) * span + classes)  # `np.unique` hashes, which is far slower
    images, classes = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], span)
    fractions = np.bincount(classes)[classes] / count
    factors = np.zeros(count)
    np.maximum.at(factors, images, np.sqrt(threshold / fractions))
    return factors


def repeated(factors: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """List an epoch's images, each as often as its factor, rounded up or down at random. All epochs are as long."""
    ends = np.cumsum(factors)
    length = int(np.ceil(ends[-1]))
    return np.searchsorted(ends[:-1], (np.arange(length) + rng.random()) * ends[-1] / length, side="right")
