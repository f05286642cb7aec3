"""The endless stream of training samples, in which each is a pure function of its number."""

from collections.abc import Iterator
from contextlib import contextmanager

import cv2
import numpy as np
import torch

from upsnet.categories import VOID
from upsnet.config import DataConfig, ModelConfig
from upsnet.data.channels import UnreadableImage, for_training
from upsnet.data.labels import Labelled, arrange
from upsnet.data.regions import Regions
from upsnet.data.repeat_factors import repeat_factors, repeated
from upsnet.data.split import Split
from upsnet.data.transforms import augment
from upsnet.errors import InputError
from upsnet.structures import Sample, Target

MAX_REPLACEMENTS = 20  # unreadable images in a row, after which the disk is taken to be gone
_ORDER, _AUGMENTATION = 0, 1  # independent random streams


class TrainingSamples:
    """Sample `number` is `step x batch size + position in the batch`. Each epoch has every image, in a new order."""

    def __init__(self, split: Split, config: DataConfig, seed: int, model: ModelConfig | None = None) -> None:
        self.split, self.config, self.seed, self.model = split, config, seed, model or ModelConfig()
        self._factors = repeat_factors(split, config.repeat_threshold) if config.repeat_threshold else None
        self._epoch, self._order = 0, self._shuffled(0)

    def name(self, number: int) -> str:
        """The file that a sample is meant to come from, found without reading it."""
        return str(self.split.info(self._image(number)).path)

    def draw(self, number: int) -> tuple[Sample, list[str]]:
        """The sample, and a message for each unreadable image that had to be replaced by another."""
        rng = np.random.default_rng([self.seed, _AUGMENTATION, number])
        problems: list[str] = []
        with _single_opencv_thread():  # ranks and loader workers fill the cores already
            image, labelled = self._augmented(self._image(number), rng, problems)
            unlabelled = len(self.split.categories) if self.model.learn_unlabelled else VOID
            target = _target(labelled, self.split.categories.num_stuff, unlabelled, seed=int(rng.integers(2**63)))
        return Sample(torch.from_numpy(labelled.image), target, str(self.split.info(image).path)), problems

    def _image(self, number: int) -> int:
        epoch, position = divmod(number, len(self._order))
        if epoch != self._epoch:
            self._epoch, self._order = epoch, self._shuffled(epoch)
        return int(self._order[position])

    def _shuffled(self, epoch: int) -> np.ndarray:
        rng = np.random.default_rng([self.seed, _ORDER, epoch])
        return rng.permutation(np.arange(len(self.split)) if self._factors is None else repeated(self._factors, rng))

    def _augmented(self, image: int, rng: np.random.Generator, problems: list[str]) -> tuple[int, Labelled]:
        tried = []
        while True:
            try:
                labelled = self.split.read(image, mark_ignored=True)
                pixels = for_training(labelled.image, self.model.pixel_ranges, self.split.info(image).path)
                return image, augment(labelled._replace(image=pixels), self.config, rng)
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
    """The model's form of labels that were read with `mark_ignored`. Unlabelled pixels get the class `unlabelled`.

    Boxes come from the pixels that are left, so each is at least a pixel wide and lies inside the image.
    """
    regions = Regions(labelled.ids)
    classes, crowd = np.append(VOID, labelled.classes)[regions.values], np.append(False, labelled.crowd)[regions.values]
    segments = arrange(regions, classes, crowd, regions.values, num_stuff)
    ids, all_classes = segments.ids, np.append(VOID, segments.classes)
    if unlabelled != VOID:
        ids, all_classes = np.where(labelled.ids, ids, np.int32(len(all_classes))), np.append(all_classes, unlabelled)
    boxes, ignored = regions.boxes[segments.thing_regions], regions.boxes[(classes == VOID) & crowd]
    is_crowd = segments.crowd[: len(boxes)]
    return Target(
        ids=torch.from_numpy(ids),
        classes=torch.from_numpy(all_classes),
        boxes=torch.from_numpy(boxes[~is_crowd]),
        crowd_boxes=torch.from_numpy(boxes[is_crowd]),
        seed=seed,
        ignored_boxes=torch.from_numpy(ignored),
    )
