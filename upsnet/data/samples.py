"""The endless stream of training samples, in which each is a pure function of its number."""

import cv2
import numpy as np
import torch

from upsnet.config import DataConfig, ModelConfig
from upsnet.data.images import UnreadableImage
from upsnet.data.labels import Labelled, arrange
from upsnet.data.regions import Regions
from upsnet.data.repeat_factors import repeat_factors, repeated
from upsnet.data.split import Split
from upsnet.data.transforms import augment
from upsnet.errors import InputError
from upsnet.structures import VOID, Sample, Target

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
        cv2.setNumThreads(0)  # ranks and loader workers fill the cores already
        rng = np.random.default_rng([self.seed, _AUGMENTATION, number])
        problems: list[str] = []
        image, labelled = self._augmented(self._image(number), rng, problems)
        target = _target(labelled, self.split.categories.num_stuff, seed=int(rng.integers(2**63)))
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
                return image, augment(self.split.read(image), self.config, rng)
            except UnreadableImage as error:
                problems.append(str(error))
                tried.append(image)
                if len(tried) == min(MAX_REPLACEMENTS, len(self.split)):
                    text = f"{len(tried)} training images in a row cannot be read. Is their disk still there? The last:"
                    raise InputError(f"{text} {error}") from error
                image = int(rng.choice(np.delete(np.arange(len(self.split)), tried)))


def _target(labelled: Labelled, num_stuff: int, seed: int) -> Target:
    """Boxes come from the pixels that are left, so each is at least a pixel wide and lies inside the image."""
    regions = Regions(labelled.ids)
    classes, crowd = np.append(VOID, labelled.classes), np.append(False, labelled.crowd)
    segments = arrange(regions, classes[regions.values], crowd[regions.values], regions.values, num_stuff)
    boxes = regions.boxes[segments.thing_regions]
    is_crowd = segments.crowd[: len(boxes)]
    arrays = segments.ids, np.append(VOID, segments.classes), boxes[~is_crowd], boxes[is_crowd]
    ids, all_classes, object_boxes, crowd_boxes = map(torch.from_numpy, arrays)
    return Target(ids, all_classes, object_boxes, crowd_boxes, seed)
