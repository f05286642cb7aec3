"""Comparing an exported graph with the PyTorch model that it was made from."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from upsnet.config import ModelConfig, TestConfig
from upsnet.data.labels import Labelled
from upsnet.data.opening import open_validation
from upsnet.errors import InputError, UpsnetError, is_out_of_memory
from upsnet.evaluation.panoptic_quality import PQStat, pq_stat
from upsnet.evaluation.ranks import evenly_spaced
from upsnet.inference.backends import Backend
from upsnet.inference.backends.onnx_runtime import OnnxBackend
from upsnet.inference.backends.pytorch import TorchBackend
from upsnet.inference.inputs import find_inputs
from upsnet.inference.prediction import Prediction
from upsnet.inference.predictor import Predictor, as_prediction
from upsnet.io.channels import UnreadableImage, for_model
from upsnet.io.images import read_pixels
from upsnet.structures.arrays import to_numpy
from upsnet.weights.model_file import StoredModel
from upsnet.weights.onnx_file import read_exported

log = logging.getLogger(__name__)

NO_TILES = 2**30  # a `test.tile` that no image reaches
GIVEN_IMAGES, FOUND_IMAGES = 16, 4  # to check on, at most
_LEAST_FIDELITY = 0.8  # the PQ of an int8 file's segments against the model's
_ENOUGH_INSTANCES = 10  # with fewer in the checked images, the best detections are compared at no threshold too
_LEAST_AGREEMENT = 0.99  # of an image's pixels
_LEAST_MATCHED = 0.9  # of the detections at no threshold, among which near ties abound
_SCORE_TOLERANCE, _BOX_TOLERANCE, _MASK_TOLERANCE = 0.02, 0.5, 0.05  # boxes in pixels, the others as probabilities
_EXACT_STEPS = 2048  # in a logit of 1; such logits up to 128 are upsampled fourfold without rounding
# Height and width, in units of the model's usual side: tall and enlarged, wide and shrunk by areas, and nearly as is.
_GENERATED_SHAPES = ((0.83, 0.61), (1.63, 2.41), (1.07, 1.11))
_MOST_SIDE = 1280  # pixels; a small `test.scale` would lead to huge images


class CheckFailedError(UpsnetError):
    """The exported graph does not give what the PyTorch model gives."""


class NamedImage(NamedTuple):
    name: str
    pixels: np.ndarray  # [H, W, C]
    is_generated: bool = False


@dataclass(frozen=True)
class Checked:
    images: int
    agreement: float  # the fraction of all their pixels
    instances: int  # that the PyTorch model found in them
    fidelity: float | None = None  # of an int8 file: the PQ of its segments against the model's, as a fraction


def check_file(file: Path, stored: StoredModel, images: list[NamedImage]) -> Checked:
    """Raise `CheckFailedError` unless the file gives what the stored model gives on the images, each run whole."""
    with _predictors(file, stored) as (reference, exported):
        checked = _check_segments(reference, exported, stored.config.test.unfitted, images)
        if checked.instances >= _ENOUGH_INSTANCES or not stored.categories.num_things:
            return checked
        return replace(checked, instances=checked.instances + _check_detections(reference, exported, images[-2:]))


def check_int8_file(file: Path, stored: StoredModel, images: list[NamedImage]) -> Checked:
    """Raise `CheckFailedError` unless a quantised file finds nearly the model's segments in the images.

    Rounding tips some objects over their threshold, so the measure is PQ with the model as the truth. All classes are
    pooled, or one rare object would decide it.
    """
    stat, agreeing, pixels, instances = PQStat.empty(len(stored.categories)), 0, 0, 0
    with _predictors(file, stored) as (reference, exported):
        for image in images:
            wanted = reference_prediction(reference, image.pixels)
            found = whole_graph_prediction(exported.backend, stored.config.test.unfitted, image.pixels)
            stat += pq_stat(Labelled(image.pixels, wanted.ids, wanted.classes, wanted.classes < 0), found)
            agreeing, pixels = agreeing + agreeing_pixels(wanted, found), pixels + wanted.ids.size
            instances += int((wanted.classes >= wanted.categories.num_stuff).sum())
    if not (weight := np.nansum(stat.weights())):
        raise InputError("The model finds nothing in these images, so they cannot check an int8 file. Name others.")
    if (fidelity := float(stat.iou.sum() / weight)) < _LEAST_FIDELITY:
        raise CheckFailedError(
            f"its segments have PQ {100 * fidelity:.1f} against the model's, and need {100 * _LEAST_FIDELITY:.0f}"
        )
    return Checked(len(images), agreeing / pixels, instances, fidelity)


@contextmanager
def _predictors(file: Path, stored: StoredModel) -> Iterator[tuple[Predictor, Predictor]]:
    """Yield the model and the file, which run each image whole. An error of ONNX Runtime fails the check."""
    model = replace(stored, unfinished=False).build()  # building it for the graph has warned of that
    untiled = stored.config.test.unfitted.model_copy(update={"tile": NO_TILES})
    reference = Predictor(TorchBackend(model), untiled, warns=False)
    try:
        yield reference, Predictor(OnnxBackend(read_exported(file)), untiled, warns=False)
    except Exception as error:
        if type(cause := error.__cause__ or error).__module__.startswith("onnxruntime") and not is_out_of_memory(error):
            raise CheckFailedError(f"ONNX Runtime cannot run it ({str(cause).strip()[:400]})") from error
        raise


def agreeing_pixels(wanted: Prediction, found: Prediction) -> int:
    """Count the pixels that are void in both, or in segments that pair up one to one, alike in class and score.

    A pixel does not count if a thing is covered there in only one of them.
    """
    columns = len(found.classes) + 1
    codes = wanted.ids.astype(np.int64) * columns + found.ids
    pairs, areas = np.unique(codes[_covered(wanted) == _covered(found)], return_counts=True)
    paired, total = (set[int](), set[int]()), 0
    for index in np.argsort(-areas):
        first, second = divmod(int(pairs[index]), columns)
        if first and second:
            is_alike = wanted.classes[first - 1] == found.classes[second - 1]
            is_alike &= abs(wanted.scores[first - 1] - found.scores[second - 1]) <= _SCORE_TOLERANCE
        else:
            is_alike = first == second
        if is_alike and first not in paired[0] and second not in paired[1]:
            paired[0].add(first)
            paired[1].add(second)
            total += int(areas[index])
    return total


def _covered(prediction: Prediction) -> np.ndarray:
    """Return bool [H, W]: where one thing covers another."""
    is_covered = np.zeros(prediction.ids.shape, bool)
    for segment in prediction.segments if prediction.things else ():
        for y, x1, x2 in prediction.covered(segment):
            is_covered[y, x1:x2] = True
    return is_covered


def reference_prediction(predictor: Predictor, pixels: np.ndarray) -> Prediction:
    """Run the network and the panoptic head, with the exact ties of the published head settled by its formula.

    Where all other channels are negative, "unknown" ties at 0 with the instances that lie elsewhere. The two terms of
    "unknown" are upsampled separately, so rounding picks the winner, unless the logits need none.
    """
    output = predictor.forward(pixels)
    if not predictor.test.smooth_outlines:
        output = output._replace(semantic=(output.semantic * _EXACT_STEPS).round() / _EXACT_STEPS)
    return as_prediction(pixels, predictor.fuse(output, (pixels.shape[0], pixels.shape[1])), predictor.categories)


def whole_graph_prediction(backend: Backend, test: TestConfig, pixels: np.ndarray) -> Prediction:
    """Run a file from `image` to `ids` as any other program would, however large the image. `test` is its own."""
    found = backend.segment_whole(for_model(pixels, backend.config.pixel_ranges, "the image"), test)
    assert found is not None
    return as_prediction(pixels, found, backend.categories)


def _check_segments(reference: Predictor, exported: Predictor, test: TestConfig, images: list[NamedImage]) -> Checked:
    """Compare the id maps of the whole graph, and those of the network that is cut out of it for tiles.

    Rounding can tip one large instance over a threshold. That does not happen again in the mirrored image, whereas a
    fault does, so an image gets that second chance.
    """
    agreeing = pixels = instances = 0
    for name, image, _ in images:
        for view in (image, np.ascontiguousarray(image[:, ::-1])):
            wanted = reference_prediction(reference, view)
            both = whole_graph_prediction(exported.backend, test, view), reference_prediction(exported, view)
            same = min(agreeing_pixels(wanted, found) for found in both)
            agreeing, pixels = agreeing + same, pixels + wanted.ids.size
            if same >= _LEAST_AGREEMENT * wanted.ids.size:
                break
        else:
            raise CheckFailedError(
                f"on {name} only {same / wanted.ids.size:.1%} of the pixels agree, and {_LEAST_AGREEMENT:.0%} must"
            )
        instances += int((wanted.classes >= wanted.categories.num_stuff).sum())
    return Checked(len(images), agreeing / pixels, instances)


def _check_detections(reference: Predictor, exported: Predictor, images: list[NamedImage]) -> int:
    """Compare the boxes, scores, classes and masks of the best detections, and return how many those are.

    It is for images on which the model finds too little to go by, so no score threshold applies.
    """
    matched = total = 0
    for _, image, _ in images:
        wanted = reference.forward(image, 0).instances[0].above()[:_ENOUGH_INSTANCES].map(to_numpy)
        boxes, scores, classes, masks = exported.forward(image, 0).instances[0].columns
        for box, score, class_, mask in zip(*wanted.columns, strict=True):
            is_alike = (np.abs(boxes - box).max(1) <= _BOX_TOLERANCE) & (classes == int(class_))
            is_alike &= np.abs(scores - float(score)) <= _SCORE_TOLERANCE
            differences = np.abs(np.tanh(masks[is_alike] / 2) - np.tanh(mask / 2)) / 2
            matched, total = matched + bool((differences.max((1, 2)) <= _MASK_TOLERANCE).any()), total + 1
    if matched < _LEAST_MATCHED * total:
        raise CheckFailedError(f"only {matched} of the model's {total} best detections are found alike")
    return total


def trial_images(
    stored: StoredModel, paths: Sequence[Path], output: Path, found: int = FOUND_IMAGES
) -> list[NamedImage]:
    """Choose the images for the check: some under `paths`, or else `found` to validate on, and three generated ones."""
    model, test, images = stored.config.model, stored.config.test, []
    # The side of an image that the network is used to seeing at once, in the image's own pixels.
    side = test.size if test.resize_factor is None else min(test.tile or test.size, test.size) / test.resize_factor
    most = None if test.resize_factor is None else max(1, round(2 * side))  # to run whole in modest memory
    for name, pixels, _ in _given_images(paths, output) if paths else _validation_images(stored, found):
        for_model(pixels, model.pixel_ranges, name)  # refuses an image that the model cannot take
        images.append(NamedImage(name, pixels[:most, :most].copy()))
    return [*images, *_generated_images(model, side)]


def _given_images(paths: Sequence[Path], output: Path) -> Iterator[NamedImage]:
    inputs = find_inputs(paths, output)
    files = [item.path for item in inputs.media if not item.is_video]
    if inputs.problems or not files:
        raise InputError("\n".join(inputs.problems) or "The check takes images, not videos. Give some, or none.")
    return (NamedImage(str(files[i]), read_pixels(files[i])) for i in evenly_spaced(len(files), GIVEN_IMAGES))


def _validation_images(stored: StoredModel, count: int) -> Iterator[NamedImage]:
    try:
        split = open_validation(stored.config.data, stored.categories, stored.config.data)
    except InputError as error:
        log.debug("%s", error)
        log.info("The model's data is not here. To check the file on your own images too, name some.")
        return
    for index in evenly_spaced(len(split), count):
        try:
            yield NamedImage(split.info(index).file_name, split.read(index).image)
        except UnreadableImage as error:
            log.warning("%s", error)


def _generated_images(model: ModelConfig, side: float) -> Iterator[NamedImage]:
    """Draw ovals on a textured ground, with the model's depth and channels, in shapes around `side` pixels."""
    random, ranges = np.random.default_rng(0), model.pixel_ranges
    side, channels = min(side, _MOST_SIDE), model.image_channels
    for shape in _GENERATED_SHAPES:
        height, width = (max(1, round(side * factor)) for factor in shape)
        regions = np.zeros((height, width), np.uint8)
        for number in range(1, 25):
            centre, radii = random.integers((width, height)), np.ceil(random.uniform(0.02, 0.12, 2) * side).astype(int)
            cv2.ellipse(regions, centre.tolist(), radii.tolist(), random.uniform(0, 180), 0, 360, [number], cv2.FILLED)
        pixels = random.integers(0, 216, (25, channels), np.uint8)[regions]
        pixels += random.integers(0, 40, pixels.shape, np.uint8)
        if ranges:
            low, high = np.array(ranges, np.float32).T
            pixels = low + pixels * ((high - low) / 255)
        yield NamedImage(f"a generated image of {width}x{height} pixels", pixels, is_generated=True)
