"""From an image to a `Prediction`, on any backend: checks, resizing, batches and tiles."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from itertools import chain, islice
from typing import TypedDict, TypeVar, Unpack, overload

import numpy as np

from upsnet.config import Config, TestConfig, override
from upsnet.inference.backends import Backend
from upsnet.inference.fitting import find_scale, large_length, may_need_a_finer_scale, with_more_room
from upsnet.inference.prediction import Prediction
from upsnet.inference.tiling import cut_tiles, stitch
from upsnet.inference.tiling.blending import Blend
from upsnet.inference.tiling.grid import Tiling
from upsnet.inference.views import input_size, merge_views, scaled_view_sizes, tile_side, view_sizes
from upsnet.inference.warnings import InputWarnings
from upsnet.io.channels import for_model, to_rgb
from upsnet.io.images import ImageSource, as_pixels
from upsnet.io.resizing import resize
from upsnet.structures.arrays import Size, padded_size, spans, to_numpy
from upsnet.structures.categories import Categories
from upsnet.structures.outputs import ModelOutput, Segmentation

_SIGHTING_SCORE = 0.2  # tiles report down to this, as the part of an object that one sees may score less than the whole
_UNNAMED = "the image"

T = TypeVar("T")
_Work = Callable[[list[np.ndarray], list[object], TestConfig], list[T]]  # gives a result for each named image


class Thresholds(TypedDict, total=False):
    """The keys of `test` that one call can set."""

    score_threshold: float | None
    class_thresholds: Mapping[str, float] | None
    stuff_area_limit: int | None


class _Crowded(Exception):
    """Ends the work on an image, which is to start again under the settings `test`."""

    def __init__(self, test: TestConfig) -> None:
        self.test = test


class Predictor:
    """Call it with an image, or with a list of them. An image is a path, a file's bytes, a Pillow image or an array.

    A call changes nothing in it, so threads may share one. `warns=False` keeps it quiet about scales and caps.
    """

    def __init__(self, backend: Backend, test: TestConfig, *, warns: bool = True) -> None:
        self.backend, self.categories, self.test = backend, backend.categories, test
        self._warnings, self._warns = InputWarnings(backend.config, backend.is_exported), warns
        self._has_scale = False  # which probes chose, so that there is nothing to warn of
        self._check(test)

    @overload
    def __call__(self, image: ImageSource, **thresholds: Unpack[Thresholds]) -> Prediction: ...

    @overload
    def __call__(
        self, image: list[ImageSource] | tuple[ImageSource, ...], **thresholds: Unpack[Thresholds]
    ) -> list[Prediction]: ...

    def __call__(
        self, image: ImageSource | Sequence[ImageSource], **thresholds: Unpack[Thresholds]
    ) -> Prediction | list[Prediction]:
        """Return a prediction for an image, or a list of them for a list, which runs in batches.

        `score_threshold`, `class_thresholds` and `stuff_area_limit` set those keys of `test` for this call alone.
        """
        if not isinstance(image, list | tuple):
            return self([image], **thresholds)[0]  # type: ignore[list-item]
        self._check(test := _with_thresholds(self.test, thresholds))
        arrays = [as_pixels(each, float_arrays=self.backend.config.pixel_ranges is not None) for each in image]
        names = [each if isinstance(each, str | os.PathLike) else _UNNAMED for each in image]
        predictions: dict[int, Prediction] = {}
        for batch in self._batches(arrays):
            found = self._predict([arrays[index] for index in batch], [names[index] for index in batch], test)
            predictions.update(zip(batch, found, strict=True))
        return [predictions[index] for index in range(len(arrays))]

    def predict(self, pixels: np.ndarray, name: object = _UNNAMED, *, to_score: bool = False) -> Prediction:
        """Return the prediction for decoded [H, W, C] pixels, which are not copied. `name` is for messages."""
        return self._predict([pixels], [name], self._for_scoring() if to_score else self.test)[0]

    def fitted_to(self, pixels: np.ndarray, name: object = _UNNAMED) -> "Predictor":
        """Return a predictor that keeps to the scale which suits these pixels, for the frames of a video."""
        fitted = copy(self)
        fitted.test = self._at_best_scale(self._input(pixels, name), name, self.test)
        fitted._has_scale = True
        return fitted

    def input_size(self, size: Size) -> Size:
        """Return the (height, width) at which the network sees an image of `size`, whole or in tiles."""
        return input_size(size, self.test)

    def forward(self, pixels: np.ndarray, min_score: float = 1, for_ap: bool = False) -> ModelOutput:
        """Return the heads' outputs for an image to score. They can be fused at any threshold down to `min_score`."""
        inputs = [self._input(pixels, _UNNAMED)]
        test = self._at_best_scale(inputs[0], _UNNAMED, self._for_scoring())

        def work(inputs: list[np.ndarray], names: list[object], test: TestConfig) -> list[ModelOutput]:
            return [self._forward(inputs, names, test, min_score, for_ap)]

        return self._with_room(work, inputs, [_UNNAMED], test)[0]

    def fuse(self, output: ModelOutput, size: Size, test: TestConfig | None = None) -> Segmentation:
        """Segment one image at (height, width) from its `forward`, under the predictor's settings or under `test`."""
        return self.backend.fuse(output, test or self.test, [size], with_semantic=True)[0]

    def segment(self, pixels: np.ndarray, for_ap: bool = False) -> Segmentation:
        """Run `forward` and `fuse` on one image."""
        return self.fuse(self.forward(pixels, for_ap=for_ap), _size(pixels))

    def classify(self, pixels: np.ndarray, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Ask the model about given [N, 4] boxes of an image, and about each of its pixels.

        Returns probabilities [N, 1 + things], background first, and logits [classes, h, w] that span the whole image.
        In tiles, a box is judged by its part in the tile that its centre belongs to.
        """
        height, width = self.input_size(_size(pixels))
        tiling = self._tiling(pixels, self.test) or Tiling.over((height, width), max(height, width), overlap=0)
        scale = np.tile([width / pixels.shape[1], height / pixels.shape[0]], 2)
        boxes = (np.reshape(boxes, (-1, 4)) * scale).astype(np.float32)
        owners, corners = tiling.owners(boxes), np.tile(tiling.boxes()[:, :2], 2)
        probabilities = np.empty((len(boxes), 1 + self.categories.num_things), np.float32)
        blend = Blend(tiling, len(self.categories), may_thin=False)
        for number, tile in enumerate(cut_tiles(self._input(pixels, _UNNAMED), tiling)):
            own = owners == number
            probabilities[own], logits = self.backend.classify(tile.copy(), boxes[own] - corners[number], self.test)
            blend.add(logits[: len(self.categories)])
        return probabilities, blend.logits

    def _predict(self, arrays: list[np.ndarray], names: list[object], test: TestConfig) -> list[Prediction]:
        """Predict one of `_batches`."""
        inputs = list(map(self._input, arrays, names))
        # Each image may earn a warning, but only one that is alone in its batch can get another scale.
        fitted = [self._at_best_scale(pixels, name, test) for pixels, name in zip(inputs, names, strict=True)]
        found = self._with_room(self._segment, inputs, names, fitted[0])
        return [as_prediction(*pair, self.categories) for pair in zip(arrays, found, strict=True)]

    def _with_room(self, work: _Work[T], inputs: list[np.ndarray], names: list[object], test: TestConfig) -> list[T]:
        """Do `work` on a batch, and again with more room for as long as it proves crowded."""
        try:
            return work(inputs, names, test)
        except _Crowded as crowded:
            # One by one, so that no image's result depends on the others of its batch.
            test = crowded.test if len(inputs) == 1 else test
        return [self._with_room(work, [pixels], [name], test)[0] for pixels, name in zip(inputs, names, strict=True)]

    def _segment(self, inputs: list[np.ndarray], names: list[object], test: TestConfig) -> list[Segmentation]:
        is_whole = len(inputs) == 1 and not self._tiling(inputs[0], test)
        if is_whole and (whole := self.backend.segment_whole(inputs[0], test)):
            count = int((whole.classes >= self.categories.num_stuff).sum())
            self._check_count(count, math.inf, inputs[0], names[0], test, is_fused=True)
            return [whole]
        output = self._forward(inputs, names, test)
        return self.backend.fuse(output, test, list(map(_size, inputs)), with_semantic=False)

    def _forward(
        self,
        inputs: list[np.ndarray],
        names: list[object],
        test: TestConfig,
        min_score: float = 1,
        for_ap: bool = False,
    ) -> ModelOutput:
        """Run the network on whole images, or on the tiles of one."""
        tiling = self._tiling(inputs[0], test)
        min_score = min(min_score, test.score_threshold, _SIGHTING_SCORE if tiling else 1)
        lowered = test.model_copy(update={"score_threshold": min_score})

        def run(images: list[np.ndarray], names: list[object]) -> ModelOutput:
            sizes = [(scaled_view_sizes if tiling else view_sizes)(_size(image), test) for image in images]
            output = self._forward_views(images, sizes, lowered, for_ap)
            if self._warns or test.raise_caps:
                slots = output.instances
                for boxes, scores, name in zip(to_numpy(slots.boxes), to_numpy(slots.scores), names, strict=True):
                    found = boxes[scores > test.lowest_threshold]
                    self._check_count(len(found), large_length(found), inputs[0], name, test, in_tile=bool(tiling))
            return output

        if not tiling:
            return run(inputs, names)
        count = _batch_size(scaled_view_sizes((tiling.side, tiling.side), test), self.backend.tile_batch_pixels)
        tiles = cut_tiles(inputs[0], tiling)
        batches = iter(lambda: list(islice(tiles, count)), [])
        output = stitch((run(batch, names * len(batch)) for batch in batches), tiling)
        if test.tile == self.test.tile:
            return output
        # `test.stuff_area_limit` counts within one tile, and must not grow stricter as a crowded image's tiles shrink.
        asked = test.model_copy(update={"tile": self.test.tile})
        return output._replace(tile=tile_side(tiling.size, asked) or max(tiling.size))

    def _forward_views(
        self, images: list[np.ndarray], sizes: list[list[Size]], test: TestConfig, for_ap: bool
    ) -> ModelOutput:
        """Run the network on a batch of images, each at each of its `sizes` and perhaps mirrored, and merge those."""
        views = list(zip(*sizes, strict=True))

        def resized(view: Sequence[Size], mirrored: bool = False) -> list[np.ndarray]:
            plain = [resize(image, *size) for image, size in zip(images, view, strict=True)]
            return [each[:, ::-1].copy() for each in plain] if mirrored else plain

        first = self.backend.forward(resized(views[0]), test, for_ap)
        further = chain(((view, False) for view in views[1:]), ((view, True) for view in views if test.flip))
        others = (
            (self.backend.forward(resized(view, mirrored), test, with_instances=False).semantic, view, mirrored)
            for view, mirrored in further
        )
        return first._replace(semantic=merge_views(first.semantic, views[0], others))

    def _check(self, test: TestConfig) -> None:
        """Refuse settings that the model cannot follow, before any image is read."""
        test.thresholds(self.categories)
        input_size((1, 1), test)
        self.backend.check(test)

    def _input(self, pixels: np.ndarray, name: object) -> np.ndarray:
        """Convert pixels to the type and the channels that the model takes."""
        taken = for_model(pixels, self.backend.config.pixel_ranges, name)
        self._warnings.check_values(pixels, name)
        return taken

    def _for_scoring(self) -> TestConfig:
        return self.test.unfitted if self.test.fixed_evaluation else self.test

    def _at_best_scale(self, pixels: np.ndarray, name: object, test: TestConfig) -> TestConfig:
        """Return `test` with the scale that probes of the image choose, if there is a choice."""
        size = _size(pixels)
        if not may_need_a_finer_scale(self.backend, size, test):
            if self._warns and not self._has_scale:
                self._warnings.check_scale(size, input_size(size, test), test, name)
            return test
        factor = find_scale(self.backend, pixels, test)
        if self._warns:
            self._warnings.state_scale(factor, size, name)
        return test.model_copy(update={"scale": factor, "find_scale": False})

    def _check_count(
        self, count: int, length: float, pixels: np.ndarray, name: object, test: TestConfig, **kind: bool
    ) -> None:
        """Raise `_Crowded` if the `count` objects of an image or its tile call for more room, and there is some."""
        if roomier := with_more_room(self.backend, count, length, _size(pixels), test, test.tile != self.test.tile):
            raise _Crowded(roomier)
        if self._warns:
            self._warnings.check_count(count, test, name, **kind)

    def _tiling(self, pixels: np.ndarray, test: TestConfig) -> Tiling | None:
        resized = input_size(_size(pixels), test)
        side = tile_side(resized, test) if self.backend.can_tile else None
        return None if side is None else Tiling.over(resized, side, test.tile_overlap)

    def _batches(self, arrays: list[np.ndarray]) -> Iterator[list[int]]:
        """Group the images that are padded to the same size. One that may be cut into tiles stays alone.

        Padding shows in the features, so any other batch would differ from the single images' results.
        """
        groups: dict[tuple[Size, ...], list[int]] = defaultdict(list)
        for index, pixels in enumerate(arrays):
            if self._tiling(pixels, self.test) or may_need_a_finer_scale(self.backend, _size(pixels), self.test):
                yield [index]
            else:
                views = view_sizes(_size(pixels), self.test)
                groups[tuple(padded_size(view, self.backend.size_multiple) for view in views)].append(index)
        for padded, indices in groups.items():
            yield from (indices[span] for span in spans(len(indices), _batch_size(padded, self.backend.batch_pixels)))


def as_prediction(pixels: np.ndarray, found: Segmentation, categories: Categories) -> Prediction:
    return Prediction(to_rgb(pixels), found.ids, found.classes, found.scores, categories, found.things)


def _with_thresholds(test: TestConfig, thresholds: Thresholds) -> TestConfig:
    if unknown := thresholds.keys() - Thresholds.__annotations__.keys():
        raise TypeError(f"A call cannot set `{min(unknown)}`. It takes: {', '.join(Thresholds.__annotations__)}.")
    given = {f"test.{name}": value for name, value in thresholds.items() if value is not None}
    return override(Config(test=test), given).test if given else test


def _batch_size(views: Sequence[Size], pixels: int) -> int:
    return max(1, pixels // max(height * width for height, width in views))


def _size(pixels: np.ndarray) -> Size:
    return pixels.shape[0], pixels.shape[1]
