"""From a model file and an image to a `Prediction`."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import overload

import numpy as np
import torch
from torch import Tensor

from upsnet.config import Config, Overrides, TestConfig, override
from upsnet.config.changes import check_changes, settings
from upsnet.config.loading import updated
from upsnet.config.tuning import TUNABLE
from upsnet.data.channels import for_model, for_training, is_out_of_range, to_rgb
from upsnet.data.images import ImageSource, as_pixels
from upsnet.data.transforms import resize_image, resized_shape
from upsnet.errors import InputError
from upsnet.inference.prediction import Prediction
from upsnet.model import Raw, Segmentation, UPSNet, merge
from upsnet.model.geometry import semantic_grid
from upsnet.structures import Categories, Images
from upsnet.weights.model_file import StoredModel, read_model

log = logging.getLogger(__name__)

Device = str | torch.device | None

_BATCH_PIXELS = 1 << 22  # of the resized images in one batch: four at 800x1333


class Predictor:
    """Call it with an image, or with a list of them. An image is a path, a file's bytes, a Pillow image or an array."""

    def __init__(self, model: UPSNet, test: TestConfig) -> None:
        self.model, self.test = model, test
        self.device = next(model.parameters()).device
        self._has_warned = False

    @overload
    def __call__(self, image: ImageSource) -> Prediction: ...
    @overload
    def __call__(self, image: list[ImageSource] | tuple[ImageSource, ...]) -> list[Prediction]: ...

    def __call__(self, image: ImageSource | Sequence[ImageSource]) -> Prediction | list[Prediction]:
        """A prediction for an image, or a list of them for a list, which runs in batches."""
        if not isinstance(image, list | tuple):
            return self([image])[0]  # type: ignore[list-item]
        arrays = [as_pixels(each, float_arrays=self.model.config.pixel_ranges is not None) for each in image]
        names = [each if isinstance(each, str | os.PathLike) else "the image" for each in image]
        predictions = {}
        for batch in self._batches(arrays):
            raw = self._raw([self._input(arrays[index], names[index]) for index in batch], self.test, for_ap=False)
            found = self.model.fuse(raw, self.test, [_size(arrays[index]) for index in batch])
            for index, segmentation in zip(batch, found, strict=True):
                predictions[index] = as_prediction(arrays[index], segmentation, self.model.categories)
        return [predictions[index] for index in range(len(arrays))]

    def predict(self, pixels: np.ndarray, name: object = "the image") -> Prediction:
        """The prediction for decoded [H, W, C] pixels, which are not copied. `name` stands for them in messages."""
        found = self.fuse(self._raw([self._input(pixels, name)], self.test, for_ap=False), _size(pixels))
        return as_prediction(pixels, found, self.model.categories)

    def input_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """The (height, width) at which the network sees an image of `size`."""
        return resized_shape(*size, self.test.size, self.test.max_size)

    def segment(self, pixels: np.ndarray, detections: bool = False) -> Segmentation:
        """The model's own output for [H, W, C] pixels, on its device. `detections` adds those that AP is scored on."""
        return self.fuse(self.raw(pixels, for_ap=detections), _size(pixels))

    def raw(self, pixels: np.ndarray, min_score: float | None = None, for_ap: bool = False) -> Raw:
        """The heads' outputs for one image. With `min_score`, they can be fused at any score threshold down to that."""
        threshold = self.test.lowest_threshold if min_score is None else min(min_score, self.test.lowest_threshold)
        return self._raw(
            [self._scored_input(pixels)], self.test.model_copy(update={"score_threshold": threshold}), for_ap
        )

    def fuse(self, raw: Raw, size: tuple[int, int], test: TestConfig | None = None) -> Segmentation:
        """The segmentation of one image at (height, width), under the predictor's settings or under `test`."""
        return self.model.fuse(raw, test or self.test, [size])[0]

    @torch.no_grad()
    def classify(self, pixels: np.ndarray, boxes: np.ndarray | Tensor) -> tuple[Tensor, Tensor]:
        """What the model takes [N, 4] boxes of an image for, and each of its pixels.

        Returns probabilities [N, 1 + things], background first, and logits [classes, h, w] that span the whole image.
        """
        images = Images.stack([self._resized(self._scored_input(pixels), self.test.size)])
        pyramid, (height, width), categories = (
            self.model.features(*images),
            images.pixels.shape[1:3],
            self.model.categories,
        )
        scale = torch.tensor([width / pixels.shape[1], height / pixels.shape[0]] * 2, device=self.device)
        logits, _ = self.model.box_head(pyramid, torch.as_tensor(boxes).to(scale).reshape(1, len(boxes), 4) * scale)
        rows, columns = semantic_grid((height, width))
        semantic = self.model.semantic_head(pyramid)[0, : len(categories), :rows, :columns]
        return logits[0, :, : 1 + categories.num_things].softmax(1), semantic

    @torch.no_grad()
    def _raw(self, arrays: list[np.ndarray], test: TestConfig, for_ap: bool) -> Raw:
        plain = [[self._resized(pixels, size) for pixels in arrays] for size in self._sizes()]
        mirrored = [[image.flip(1) for image in images] for images in plain] if test.flip else []
        first = self.model(*Images.stack(plain[0]), test, for_ap)
        others = (self.model.semantic_only(*Images.stack(images)) for images in plain[1:] + mirrored)
        return merge(chain([first], others), [False] * len(plain) + [True] * len(mirrored))

    def _input(self, pixels: np.ndarray, name: object = "the image") -> np.ndarray:
        """The pixels as the model takes them. The first image on another scale than in training gets a warning."""
        ranges = self.model.config.pixel_ranges
        taken = for_model(pixels, ranges, name)
        if ranges and not self._has_warned and is_out_of_range(pixels, ranges):
            self._has_warned = True
            log.warning(
                "%s has values far from those that the model was trained on, %s (`model.pixel_ranges`). "
                "Give images of the same depth and units.",
                *(name, ", ".join(f"{low:g} to {high:g}" for low, high in ranges)),
            )
        return taken

    def _scored_input(self, pixels: np.ndarray) -> np.ndarray:
        """As `_input`, but an image that training would refuse is refused, so that it cannot lower a score."""
        for_training(pixels, self.model.config.pixel_ranges)
        return self._input(pixels)

    def _batches(self, arrays: list[np.ndarray]) -> Iterator[list[int]]:
        """Group the images that are padded to the same size.

        Padding shows in the features, so any other batch would differ from the single images' results.
        """
        groups: dict[tuple[tuple[int, int], ...], list[int]] = defaultdict(list)
        for index, pixels in enumerate(arrays):
            shapes = (resized_shape(*_size(pixels), size, self._max_size(size)) for size in self._sizes())
            groups[tuple(map(self.model.geometry.padded_size, shapes))].append(index)
        for padded, indices in groups.items():
            count = max(1, _BATCH_PIXELS // max(height * width for height, width in padded))
            yield from (indices[start : start + count] for start in range(0, len(indices), count))

    def _sizes(self) -> list[int]:
        return list(dict.fromkeys([self.test.size, *self.test.extra_sizes]))

    def _max_size(self, size: int) -> int:
        return max(1, round(self.test.max_size * size / self.test.size))

    def _resized(self, pixels: np.ndarray, size: int) -> Tensor:
        return torch.from_numpy(resize_image(pixels, size, self._max_size(size))).to(self.device)


def load(path: str | os.PathLike[str], device: Device = None, overrides: Overrides = ()) -> Predictor:
    """Load a model file onto `device`, or else onto a GPU where there is one.

    `overrides` are like `["test.size=512"]` or `{"test.size": 512}`.
    """
    stored = read_model(Path(path))
    return build_predictor(stored, configure(stored, stored.config, overrides), device)


def configure(stored: StoredModel, config: Config, overrides: Overrides) -> Config:
    """`config` with the stored model's network and its fitted and tuned values, under `overrides`."""
    trained = settings(stored.config)
    tuned = [f"test.{name}" for name in TUNABLE if getattr(config.tune, name) and getattr(stored.config.tune, name)]
    tuned += ["test.class_thresholds"] * ("test.score_threshold" in tuned)
    config = updated(config.model_copy(update={"model": stored.config.model}), {key: trained[key] for key in tuned})
    config = override(config, overrides)
    config = updated(config, {key: trained[key] for key in config.auto})
    check_changes(stored.config, config, stored.source)
    return config


def build_predictor(stored: StoredModel, config: Config, device: Device) -> Predictor:
    chosen = _choose_device(device)
    return Predictor(replace(stored, config=config).build().to(chosen), config.test)


def as_prediction(pixels: np.ndarray, found: Segmentation, categories: Categories) -> Prediction:
    ids, classes, scores = (tensor.cpu().numpy() for tensor in (found.ids, found.classes, found.scores.float()))
    return Prediction(to_rgb(pixels), ids, classes, scores, categories)


def _size(pixels: np.ndarray) -> tuple[int, int]:
    return pixels.shape[0], pixels.shape[1]


def _choose_device(device: Device) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if device is None:
        return torch.device("cuda" if gpus else "cpu")
    present = ["cpu", *(f"cuda:{index}" for index in range(gpus))]
    if str(device).replace("cpu:0", "cpu") not in present and not (gpus and str(device) == "cuda"):
        raise InputError(f"There is no device `{device}` here. Choose from: {', '.join(present)}.")
    return torch.device(device)
