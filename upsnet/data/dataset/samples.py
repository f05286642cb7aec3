"""The endless stream of training samples, in which each is a pure function of its number."""

from collections.abc import Iterator
from contextlib import contextmanager

import cv2
import numpy as np
import torch

from upsnet.config import DataConfig, ModelConfig
from upsnet.data.dataset.augmentation import vary_appearance, vary_geometry
from upsnet.data.dataset.decoded import Decoded, DecodedImages
from upsnet.data.dataset.order import AUGMENTATION, Order
from upsnet.data.labels import Labelled, arrange
from upsnet.data.split import Split
from upsnet.errors import InputError
from upsnet.io.channels import UnreadableImage
from upsnet.structures.batch import Sample, Target
from upsnet.structures.categories import VOID
from upsnet.structures.regions import Regions

MAX_REPLACEMENTS = 20  # unreadable images in a row, after which the disk is taken to be gone


class TrainingSamples:
    """Sample `number` is `step x batch size + position in the batch`. `Order` says which image it comes from."""

    def __init__(self, split: Split, config: DataConfig, seed: int, model: ModelConfig | None = None) -> None:
        self.split, self.config, self.seed, self.model = split, config, seed, model or ModelConfig()
        pixel_bytes = self.model.image_channels * (4 if self.model.pixel_ranges else 1)
        self._order = Order(split, config, seed, pixel_bytes)
        self._images = DecodedImages(split, config, self.model.pixel_ranges, at_least=self._order.images_in_use)

    def name(self, number: int) -> str:
        """Return the file that a sample is meant to come from, without reading it."""
        return str(self.split.info(self._order[number].image).path)

    def draw(self, number: int) -> tuple[Sample, list[str]]:
        """Return the sample, and a message for each unreadable image that had to be replaced by another."""
        rng, visit = np.random.default_rng([self.seed, AUGMENTATION, number]), self._order[number]
        problems: list[str] = []
        with _single_opencv_thread():  # ranks and loader workers fill the cores already
            image, decoded = self._readable(visit.image, rng, problems)
            focus = decoded.choose_object(self._order.class_weights, rng) if visit.on_object else None
            labelled = vary_geometry(decoded, focus, self.config, rng)
            pixels = vary_appearance(labelled.image, self.model.pixel_ranges, self.config, rng)
            unlabelled = len(self.split.categories) if self.model.learn_unlabelled else VOID
            target = _target(labelled, self.split.categories.num_stuff, unlabelled, seed=int(rng.integers(2**63)))
        return Sample(torch.from_numpy(pixels), target, str(self.split.info(image).path)), problems

    def _readable(self, image: int, rng: np.random.Generator, problems: list[str]) -> tuple[int, Decoded]:
        tried = []
        while True:
            try:
                return image, self._images[image]
            except UnreadableImage as error:
                problems.append(str(error))
                tried.append(image)
                if len(tried) == min(MAX_REPLACEMENTS, len(self.split)):
                    text = f"{len(tried)} training images in a row cannot be read. Is their disk still there? The last:"
                    raise InputError(f"{text} {error}") from error
                image = int(rng.choice(np.delete(np.arange(len(self.split)), tried)))


@contextmanager
def _single_opencv_thread() -> Iterator[None]:
    threads = cv2.getNumThreads()
    if threads > 1:
        cv2.setNumThreads(1)
    try:
        yield
    finally:
        if threads > 1:
            cv2.setNumThreads(threads)


def _target(labelled: Labelled, num_stuff: int, unlabelled: int, seed: int) -> Target:
    """Make a `Target` of labels that were read with `mark_ignored`. Unlabelled pixels get the class `unlabelled`.

    Boxes come from the pixels that are left, so each is at least a pixel wide and lies inside the image.
    """
    regions = Regions(labelled.ids)
    classes, crowd = np.append(VOID, labelled.classes)[regions.values], np.append(False, labelled.crowd)[regions.values]
    segments = arrange(regions, classes, crowd, regions.values, num_stuff)
    ids, all_classes = segments.ids, np.append(VOID, segments.classes)
    if unlabelled != VOID or labelled.is_partial:
        ids = np.where(labelled.ids, ids, np.int32(len(all_classes)))
        all_classes = np.append(all_classes, VOID if labelled.is_partial else unlabelled)
    boxes, ignored = regions.boxes[segments.thing_regions], regions.boxes[(classes == VOID) & crowd]
    is_crowd = segments.crowd[: len(boxes)]
    new_ids = np.zeros(1 + len(labelled.classes), np.int32)
    new_ids[regions.values[segments.thing_regions[~is_crowd]]] = 1 + np.arange((~is_crowd).sum())
    covered = np.empty((len(labelled.covered), *ids.shape), np.int32)
    for layer, old in zip(covered, labelled.covered, strict=True):
        parts = Regions(new_ids.take(old, out=layer))
        rows, own = parts.values[parts.values > 0] - 1, parts.boxes[parts.values > 0]
        boxes[rows] = np.hstack([np.minimum(boxes[rows], own)[:, :2], np.maximum(boxes[rows], own)[:, 2:]])
    return Target(
        ids=torch.from_numpy(ids),
        classes=torch.from_numpy(all_classes),
        boxes=torch.from_numpy(boxes[~is_crowd]),
        crowd_boxes=torch.from_numpy(boxes[is_crowd]),
        seed=seed,
        ignored_boxes=torch.from_numpy(ignored),
        covered=torch.from_numpy(covered),
        is_partial=labelled.is_partial,
    )
