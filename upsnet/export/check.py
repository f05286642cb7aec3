"""Comparing an exported graph with the PyTorch model that it was made from."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from upsnet.config import ModelConfig
from upsnet.errors import UpsnetError
from upsnet.inference.prediction import Prediction
from upsnet.inference.predictor import Predictor, as_prediction
from upsnet.structures.arrays import to_numpy

ENOUGH_INSTANCES = 10  # with fewer in the checked images, the best detections are compared at no threshold too
LEAST_AGREEMENT = 0.99  # of an image's pixels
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


@dataclass(frozen=True)
class Checked:
    images: int
    agreement: float  # the fraction of all their pixels
    instances: int  # that the PyTorch model found in them


def agreeing_pixels(wanted: Prediction, found: Prediction) -> int:
    """The pixels that are void in both, or in segments that pair up one to one, with the same class and score."""
    columns = len(found.classes) + 1
    pairs, areas = np.unique(wanted.ids.astype(np.int64) * columns + found.ids, return_counts=True)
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


def reference_prediction(predictor: Predictor, pixels: np.ndarray) -> Prediction:
    """The PyTorch model's prediction, with the exact ties of the published panoptic head settled by its formula.

    Where all other channels are negative, "unknown" ties at 0 with the instances that lie elsewhere. PyTorch upsamples
    the two terms of "unknown" with two kernels, so its rounding picks the winner, unless the logits need none.
    """
    output = predictor.forward(pixels)
    if not predictor.test.smooth_outlines:
        output = output._replace(semantic=(output.semantic * _EXACT_STEPS).round() / _EXACT_STEPS)
    return as_prediction(pixels, predictor.fuse(output, (pixels.shape[0], pixels.shape[1])), predictor.categories)


def check_segments(
    reference: Predictor, exported: Callable[[np.ndarray, str], Prediction], images: Iterable[NamedImage]
) -> Checked:
    """Raise `CheckFailedError` unless the id maps agree on each image.

    Rounding can tip one large instance over a threshold. That does not happen again in the mirrored image, whereas a
    fault does, so an image gets that second chance.
    """
    count = agreeing = pixels = instances = 0
    for name, image in images:
        for view in (image, np.ascontiguousarray(image[:, ::-1])):
            wanted = reference_prediction(reference, view)
            same = agreeing_pixels(wanted, exported(view, name))
            agreeing, pixels = agreeing + same, pixels + wanted.ids.size
            if same >= LEAST_AGREEMENT * wanted.ids.size:
                break
        else:
            raise CheckFailedError(
                f"on {name} only {same / wanted.ids.size:.1%} of the pixels agree, and {LEAST_AGREEMENT:.0%} must"
            )
        count, instances = count + 1, instances + int((wanted.classes >= wanted.categories.num_stuff).sum())
    return Checked(count, agreeing / pixels, instances)


def check_detections(reference: Predictor, exported: Predictor, images: Iterable[NamedImage]) -> int:
    """Raise `CheckFailedError` unless boxes, scores, classes and masks agree, and return how many were compared.

    It is for images on which the model finds too little to go by, so it takes the best detections at no threshold.
    """
    matched = total = 0
    for _, image in images:
        wanted = reference.forward(image, 0).instances[0].above()[:ENOUGH_INSTANCES].map(to_numpy)
        boxes, scores, classes, masks = exported.forward(image, 0).instances[0].columns
        for box, score, class_, mask in zip(*wanted.columns, strict=True):
            is_alike = (np.abs(boxes - box).max(1) <= _BOX_TOLERANCE) & (classes == int(class_))
            is_alike &= np.abs(scores - float(score)) <= _SCORE_TOLERANCE
            differences = np.abs(np.tanh(masks[is_alike] / 2) - np.tanh(mask / 2)) / 2
            matched, total = matched + bool((differences.max((1, 2)) <= _MASK_TOLERANCE).any()), total + 1
    if matched < _LEAST_MATCHED * total:
        raise CheckFailedError(f"only {matched} of the model's {total} best detections are found alike")
    return total


def generated_images(model: ModelConfig, side: float) -> Iterator[NamedImage]:
    """Ovals on a textured ground, of the model's depth and channels, in shapes around `side` pixels."""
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
        yield NamedImage(f"a generated image of {width}x{height} pixels", pixels)
