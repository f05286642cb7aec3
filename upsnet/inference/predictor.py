"""From a model file and an image to a `Prediction`."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice
from typing import TypedDict, Unpack, overload

import numpy as np
import torch
from torch import Tensor

from upsnet.config import Config, Overrides, TestConfig, override
from upsnet.config.changes import check_changes, settings
from upsnet.config.loading import updated
from upsnet.config.tuning import TUNABLE
from upsnet.errors import InputError
from upsnet.inference.prediction import Prediction
from upsnet.inference.sizing import Size, input_size, scaled_view_sizes, tile_side, view_sizes
from upsnet.inference.tiles import cut_tiles
from upsnet.inference.tiling.blending import Blend
from upsnet.inference.tiling.grid import Tiling
from upsnet.inference.warnings import InputWarnings
from upsnet.io.channels import for_model, for_training, to_rgb
from upsnet.io.images import ImageSource, as_pixels
from upsnet.io.resizing import resize
from upsnet.model import ModelOutput, Segmentation, UPSNet, merge, stitch
from upsnet.model.precision import check_precision, in_precision, with_tf32
from upsnet.model.upsampling import spans
from upsnet.operators.boxes import centres, clip
from upsnet.structures.batch import Images
from upsnet.structures.categories import Categories
from upsnet.weights.model_file import StoredModel

Device = str | torch.device | None

_BATCH_PIXELS = 1 << 22  # of the resized images in one batch: four at 800x1333
_CPU_TILE_BATCH_PIXELS = 1 << 18  # a CPU gains nothing from more, and a large image needs the memory
_SIGHTING_SCORE = 0.2  # tiles report down to this, as the part of an object that one sees may score less than the whole
_UNNAMED = "the image"


class Thresholds(TypedDict, total=False):
    """The keys of `test` that one call can set."""

    score_threshold: float | None
    class_thresholds: Mapping[str, float] | None
    stuff_area_limit: int | None


class Predictor:
    """Call it with an image, or with a list of them. An image is a path, a file's bytes, a Pillow image or an array.

    A call changes nothing in it, so threads may share one. `warns=False` keeps it quiet about scales and caps.
    """

    def __init__(self, model: UPSNet, test: TestConfig, *, warns: bool = True) -> None:
        self.model, self.test = model, test
        self.device = next(model.parameters()).device
        self._cautions, self._warns = InputWarnings(model.config), warns
        # Settings that this model cannot honour are refused before any image is read.
        model.score_thresholds(test)
        check_precision("test.precision", test.precision, self.device)
        self.input_size((1, 1))

    @overload
    def __call__(self, image: ImageSource, **thresholds: Unpack[Thresholds]) -> Prediction: ...
    @overload
    def __call__(
        self, image: list[ImageSource] | tuple[ImageSource, ...], **thresholds: Unpack[Thresholds]
    ) -> list[Prediction]: ...

    def __call__(
        self, image: ImageSource | Sequence[ImageSource], **thresholds: Unpack[Thresholds]
    ) -> Prediction | list[Prediction]:
        """A prediction for an image, or a list of them for a list, which runs in batches.

        `score_threshold`, `class_thresholds` and `stuff_area_limit` set those keys of `test` for this call alone.
        """
        if not isinstance(image, list | tuple):
            return self([image], **thresholds)[0]  # type: ignore[list-item]
        test = _with_thresholds(self.test, thresholds)
        arrays = [as_pixels(each, float_arrays=self.model.config.pixel_ranges is not None) for each in image]
        names = [each if isinstance(each, str | os.PathLike) else _UNNAMED for each in image]
        predictions: dict[int, Prediction] = {}
        for batch in self._batches(arrays):
            found = self._predict([arrays[index] for index in batch], [names[index] for index in batch], test)
            predictions.update(zip(batch, found, strict=True))
        return [predictions[index] for index in range(len(arrays))]

    def predict(self, pixels: np.ndarray, name: object = _UNNAMED) -> Prediction:
        """The prediction for decoded [H, W, C] pixels, which are not copied. `name` stands for them in messages."""
        return self._predict([pixels], [name], self.test)[0]

    def input_size(self, size: Size) -> Size:
        """The (height, width) at which the network sees an image of `size`, whole or in tiles."""
        return input_size(size, self.test)

    def segment(self, pixels: np.ndarray, detections: bool = False) -> Segmentation:
        """The model's own output for [H, W, C] pixels, on its device. `detections` adds those that AP is scored on."""
        return self.fuse(self.raw(pixels, for_ap=detections), _size(pixels))

    def raw(self, pixels: np.ndarray, min_score: float | None = None, for_ap: bool = False) -> ModelOutput:
        """The heads' outputs for one image. With `min_score`, they can be fused at any score threshold down to that."""
        self._check_scorable(pixels)
        return self._raw([pixels], [_UNNAMED], self.test, 1 if min_score is None else min_score, for_ap)

    def fuse(self, raw: ModelOutput, size: Size, test: TestConfig | None = None) -> Segmentation:
        """The segmentation of one image at (height, width), under the predictor's settings or under `test`."""
        return self.model.fuse(raw, test or self.test, [size])[0]

    @torch.no_grad()
    def classify(self, pixels: np.ndarray, boxes: np.ndarray | Tensor) -> tuple[Tensor, Tensor]:
        """What the model takes [N, 4] boxes of an image for, and each of its pixels.

        Returns probabilities [N, 1 + things], background first, and logits [classes, h, w] that span the whole image.
        In tiles, a box is judged by its part in the tile that its centre belongs to.
        """
        self._check_scorable(pixels)
        categories, (height, width) = self.model.categories, self.input_size(_size(pixels))
        tiling = self._tiling(pixels) or Tiling.over((height, width), max(height, width), overlap=0)
        scale = torch.tensor([width / pixels.shape[1], height / pixels.shape[0]] * 2, device=self.device)
        boxes = torch.as_tensor(boxes).to(scale).reshape(len(boxes), 4) * scale
        owners, corners = tiling.owners(centres(boxes)), tiling.boxes()[:, :2].repeat(1, 2).to(self.device)
        probabilities = boxes.new_empty(len(boxes), 1 + categories.num_things)
        blend = Blend(tiling, len(categories), self.device, may_thin=False)
        for number, tile in enumerate(cut_tiles(self._input(pixels, _UNNAMED, self.test), tiling)):
            images = Images.stack([self._resized(tile, _size(tile))])
            with self._arithmetic():
                pyramid, own = self.model.features(*images), owners == number
                logits, _ = self.model.box_head(pyramid, clip(boxes[own] - corners[number], images.sizes)[None])
                semantic = self.model.semantic_head(pyramid)
            probabilities[own] = logits[0, :, : 1 + categories.num_things].softmax(1)
            blend.add(semantic[0, : len(categories)])
        assert isinstance(blend.logits, Tensor)
        return probabilities, blend.logits

    def _predict(self, arrays: list[np.ndarray], names: list[object], test: TestConfig) -> list[Prediction]:
        found = self.model.fuse(self._raw(arrays, names, test), test, list(map(_size, arrays)), with_semantic=False)
        return [as_prediction(*pair, self.model.categories) for pair in zip(arrays, found, strict=True)]

    @torch.no_grad()
    def _raw(
        self,
        arrays: list[np.ndarray],
        names: list[object],
        test: TestConfig,
        min_score: float = 1,
        for_ap: bool = False,
    ) -> ModelOutput:
        """The heads' outputs for one of `_batches`, down to `min_score` if that is below the thresholds of `test`."""
        inputs = [self._input(pixels, name, test) for pixels, name in zip(arrays, names, strict=True)]
        if tiling := self._tiling(inputs[0]):
            return stitch(self._run_tiles(inputs[0], names[0], tiling, test, min_score, for_ap), tiling)
        raw = self._run(inputs, [view_sizes(_size(pixels), test) for pixels in inputs], test, min_score, for_ap)
        self._check_counts(raw, names, test, in_tile=False)
        return raw

    def _run_tiles(
        self, pixels: np.ndarray, name: object, tiling: Tiling, test: TestConfig, min_score: float, for_ap: bool
    ) -> Iterator[ModelOutput]:
        budget = _CPU_TILE_BATCH_PIXELS if self.device.type == "cpu" else _BATCH_PIXELS
        count = _batch_size(scaled_view_sizes((tiling.side, tiling.side), test), budget)
        tiles = cut_tiles(pixels, tiling)
        while batch := list(islice(tiles, count)):
            sizes = [scaled_view_sizes(_size(tile), test) for tile in batch]
            raw = self._run(batch, sizes, test, min(min_score, _SIGHTING_SCORE), for_ap)
            self._check_counts(raw, [name] * len(batch), test, in_tile=True)
            yield raw

    def _run(
        self, inputs: list[np.ndarray], sizes: list[list[Size]], test: TestConfig, min_score: float, for_ap: bool
    ) -> ModelOutput:
        """Run the network on a batch of images, each at each of its `sizes`, and merge those views."""
        plain = [list(map(self._resized, inputs, view)) for view in zip(*sizes, strict=True)]
        mirrored = [[image.flip(1) for image in images] for images in plain] if test.flip else []
        lowered = test.model_copy(update={"score_threshold": min(min_score, test.score_threshold)})
        with self._arithmetic():
            first = self.model(*Images.stack(plain[0]), lowered, for_ap)
            others = (self.model.semantic_only(*Images.stack(images)) for images in plain[1:] + mirrored)
            return merge(chain([first], others), [False] * len(plain) + [True] * len(mirrored))

    @contextmanager
    def _arithmetic(self) -> Iterator[None]:
        with with_tf32(self.test.tf32, self.device), in_precision(self.test.precision, self.device):
            yield

    def _input(self, pixels: np.ndarray, name: object, test: TestConfig) -> np.ndarray:
        """The pixels as the model takes them, not yet resized."""
        taken = for_model(pixels, self.model.config.pixel_ranges, name)
        self._cautions.check_values(pixels, name)
        if self._warns:
            self._cautions.check_scale(_size(pixels), self.input_size(_size(pixels)), test, name)
        return taken

    def _check_scorable(self, pixels: np.ndarray) -> None:
        """Refuse an image that training would refuse, so that it cannot lower a score."""
        for_training(pixels, self.model.config.pixel_ranges)

    def _check_counts(self, raw: ModelOutput, names: list[object], test: TestConfig, in_tile: bool) -> None:
        if self._warns:
            for count, name in zip((raw.instances.scores > test.lowest_threshold).sum(1).tolist(), names, strict=True):
                self._cautions.check_count(count, test, name, in_tile)

    def _tiling(self, pixels: np.ndarray) -> Tiling | None:
        resized = self.input_size(_size(pixels))
        side = tile_side(resized, self.test)
        return None if side is None else Tiling.over(resized, side, self.test.tile_overlap)

    def _batches(self, arrays: list[np.ndarray]) -> Iterator[list[int]]:
        """Group the images that are padded to the same size. One that is cut into tiles stays alone.

        Padding shows in the features, so any other batch would differ from the single images' results.
        """
        groups: dict[tuple[Size, ...], list[int]] = defaultdict(list)
        for index, pixels in enumerate(arrays):
            if self._tiling(pixels):
                yield [index]
            else:
                groups[tuple(map(self.model.geometry.padded_size, view_sizes(_size(pixels), self.test)))].append(index)
        for padded, indices in groups.items():
            yield from (indices[span] for span in spans(len(indices), _batch_size(padded, _BATCH_PIXELS)))

    def _resized(self, pixels: np.ndarray, size: Size) -> Tensor:
        return torch.from_numpy(resize(pixels, *size)).to(self.device)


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


def _with_thresholds(test: TestConfig, thresholds: Thresholds) -> TestConfig:
    if unknown := thresholds.keys() - Thresholds.__annotations__.keys():
        raise TypeError(f"A call cannot set `{min(unknown)}`. It takes: {', '.join(Thresholds.__annotations__)}.")
    given = {f"test.{name}": value for name, value in thresholds.items() if value is not None}
    return override(Config(test=test), given).test if given else test


def _batch_size(views: Sequence[Size], pixels: int) -> int:
    return max(1, pixels // max(height * width for height, width in views))


def _size(pixels: np.ndarray) -> Size:
    return pixels.shape[0], pixels.shape[1]


def _choose_device(device: Device) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if device is None:
        return torch.device("cuda" if gpus else "cpu")
    present = ["cpu", *(f"cuda:{index}" for index in range(gpus))]
    if str(device).replace("cpu:0", "cpu") not in present and not (gpus and str(device) == "cuda"):
        raise InputError(f"There is no device `{device}` here. Choose from: {', '.join(present)}.")
    return torch.device(device)
