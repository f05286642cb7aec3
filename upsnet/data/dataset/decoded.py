"""Decoded training images, ready to be cropped, and a bounded cache of them."""

from collections import OrderedDict
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from upsnet.config import DataConfig
from upsnet.data.labels import Labelled
from upsnet.data.split import Split
from upsnet.io.channels import Ranges, for_model
from upsnet.io.resizing import AVERAGED_FROM, resize, resize_ids, resized_shape, scaled_shape
from upsnet.structures.regions import Regions


class Objects(NamedTuple):
    """The N things of an image that are no crowds."""

    segments: np.ndarray  # [N]: each one's id less 1
    boxes: np.ndarray  # float32 [N, 4]
    areas: np.ndarray  # [N], in pixels


@dataclass(frozen=True, eq=False)
class Decoded:
    labelled: Labelled  # read with `mark_ignored`, and with pixels as the model takes them; possibly shrunk
    original_shape: tuple[int, int]
    num_stuff: int

    @cached_property
    def objects(self) -> Objects:
        regions = Regions(self.labelled.ids)
        is_object = np.append(False, (self.labelled.classes >= self.num_stuff) & ~self.labelled.crowd)[regions.values]
        return Objects(regions.values[is_object].astype(int) - 1, regions.boxes[is_object], regions.areas[is_object])

    @property
    def num_bytes(self) -> int:
        return self.labelled.image.nbytes + self.labelled.ids.nbytes * (1 + len(self.labelled.covered))

    def choose_object(self, class_weights: np.ndarray, rng: np.random.Generator) -> np.ndarray | None:
        """Return the box of a random object, if any. The classes that are present are drawn by their weights."""
        classes = self.labelled.classes[self.objects.segments]
        if not len(classes):
            return None
        weights = class_weights[classes] / np.bincount(classes)[classes]
        return self.objects.boxes[rng.choice(len(classes), p=weights / weights.sum())]


class DecodedImages:
    """`images[i]` decodes an image of the split, or finds it among those used last. Raises `UnreadableImage`.

    It keeps what fits into `data.cache_megabytes`, and `at_least` so many images whatever their size.
    """

    def __init__(self, split: Split, config: DataConfig, ranges: Ranges | None, at_least: int) -> None:
        self._split, self._config, self._ranges, self._at_least = split, config, ranges, at_least
        self._kept: OrderedDict[int, Decoded] = OrderedDict()
        self.num_bytes = 0

    def __getitem__(self, i: int) -> Decoded:
        if i not in self._kept:
            self._kept[i] = self._decode(i)
            self.num_bytes += self._kept[i].num_bytes
        self._kept.move_to_end(i)
        decoded = self._kept[i]
        while self.num_bytes > self._config.cache_megabytes << 20 and len(self._kept) > self._at_least:
            self.num_bytes -= self._kept.popitem(last=False)[1].num_bytes
        return decoded

    def _decode(self, i: int) -> Decoded:
        labelled, config = self._split.read(i, mark_ignored=True, with_covered=True), self._config
        image = for_model(labelled.image, self._ranges, self._split.info(i).path)
        shape, id_type = (image.shape[0], image.shape[1]), np.min_scalar_type(len(labelled.classes))
        largest = training_shape(shape, config, max(config.sizes), config.scale_jitter)
        if AVERAGED_FROM * largest[0] < shape[0]:  # no sample needs more detail
            image, labelled = resize(image, *largest), labelled.with_ids(lambda ids: resize_ids(ids, *largest))
        labelled = labelled.with_ids(lambda ids: ids.astype(id_type))
        return Decoded(labelled._replace(image=image), shape, self._split.categories.num_stuff)


def training_shape(shape: tuple[int, int], config: DataConfig, size: int, jitter: float) -> tuple[int, int]:
    """Return an image's shape at `data.scale`, or else at the shorter side `size`, multiplied by `jitter`."""
    if config.scale:
        return scaled_shape(*shape, config.scale * jitter)
    return scaled_shape(*resized_shape(*shape, size, config.max_size), jitter)
