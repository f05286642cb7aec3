"""Fitting the `test` settings to one image: the scale at which the model reads it best, and room for its objects."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from upsnet.config import TestConfig
from upsnet.inference.backends import Backend
from upsnet.inference.views import input_size, tile_side
from upsnet.io.resizing import resize, scaled_shape
from upsnet.structures.arrays import Size, to_numpy
from upsnet.structures.outputs import semantic_grid

_FAR_SHRUNK = 1.8  # times more than the training images; the model bears less
_PLACES = ((0.5, 0.5), (0.15, 0.85), (0.85, 0.15))  # of the probes, as fractions of the room around one
_PROBE_SCORE = 0.1  # doubtful detections are evidence too, against a scale
_MARGIN = 1.05  # by which tiles must be more confident than the whole image, as they take longer
_FURTHER_MARGIN = 0.92  # from there on: a model is about as sure at half its scale, but clearly less so at twice it
_CAUTIOUS_MARGIN, _STUFF_MARGIN = 1.3, 1.1  # over the whole image; an enlarged photo gained up to 1.15 and 1.05
_CLEARLY_SEEN = 0.25  # the confidence from which a fall at the next scale shows that the best is behind
PROPOSALS_AN_OBJECT = 3  # several fall on each, so with fewer some objects get none
_CROWDED = 0.75  # of the objects that there is room for; the proposals run short before the slots are full
_FAMILIAR = 0.5  # of the same: what the tiles of a crowded image are brought down to
_MOST_INSTANCES, _LEAST_TILE = 2500, 64


def loses_objects(factor: float, test: TestConfig) -> bool:
    """Check whether resizing by `factor` leaves objects too small to find, if they are as large as in training."""
    if test.trained_scale is None:
        return test.scale is None and factor < 1 / 3
    return factor < min(1, test.trained_scale / 2.5)


def may_need_a_finer_scale(backend: Backend, size: Size, test: TestConfig) -> bool:
    """Check whether `test.size` would shrink an image far more than the training images, and probes could say more."""
    if not (test.find_scale and test.scale is None and backend.can_tile):
        return False
    factor = _factor(size, test)
    if test.find_scale is True and test.trained_scale:
        return factor < min(1, test.trained_scale / _FAR_SHRUNK)
    return loses_objects(factor, test)


def find_scale(backend: Backend, pixels: np.ndarray, test: TestConfig) -> float | None:
    """Return the factor at which the model is most confident of [H, W, C] pixels, or None if that is `test.size`.

    A larger photo of a familiar scene must be shrunk, and a mosaic must not, and only their content tells them apart.
    So a few probes are tried at each doubling, from the whole image up to the scale of the training images, or to the
    image's own where that is not recorded.
    """
    size = pixels.shape[0], pixels.shape[1]
    whole, finest = _factor(size, test), test.trained_scale or 1
    margin = _MARGIN if test.find_scale is True and test.trained_scale else _CAUTIOUS_MARGIN
    margin = margin if backend.categories.num_things else _STUFF_MARGIN
    best, highest = None, _confidence(backend, [resize(pixels, *input_size(size, test))], test)
    for factor in np.geomspace(whole, finest, 1 + round(math.log2(finest / whole)))[1:].tolist():
        confidence = _confidence(backend, _probes(pixels, factor, test.tile or test.size), test)
        if confidence > margin * highest:
            best, highest, margin = factor, max(highest, confidence), _FURTHER_MARGIN
        elif confidence < highest >= _CLEARLY_SEEN:
            break
    return best


def with_more_room(
    backend: Backend, count: int, length: float, size: Size, test: TestConfig, is_cut: bool = False
) -> TestConfig | None:
    """Return settings that can find more than the `count` objects of an image or a tile, if it may hold more.

    `length` is the longer side of a large one of them, in input pixels. `is_cut` says that the image is in smaller
    tiles already. A full image needs those, because among more objects than in training the heads take some for
    background, whatever the caps. A nearly full one, or one whose objects tiles would cut, gets higher caps unless
    they are built in.
    """
    if not test.raise_caps:
        return None
    usual = min(test.max_instances / test.room, backend.config.rpn.test_proposals / PROPOSALS_AN_OBJECT)
    resized = input_size(size, test)
    side = round(0.6 * (tile_side(resized, test) or max(resized)))  # two such tiles cover a side
    smaller = test.model_copy(update={"tile": side}) if backend.can_tile and side >= _LEAST_TILE else None
    is_whole_in_a_tile = length <= test.tile_overlap * side
    if smaller and is_whole_in_a_tile and count >= usual * (_FAMILIAR if is_cut else 1):
        return smaller
    waits = test.raise_caps == "last_resort" and not (is_cut or test.room > 1 or backend.is_exported)
    crowded = usual * (1 if waits else _CROWDED)
    if not backend.is_exported and 4 * test.max_instances <= _MOST_INSTANCES:
        # Further proposals fall more and more on the objects already found.
        return test.with_caps_raised(4) if count >= crowded * math.sqrt(test.room) else None
    return smaller if count >= crowded * test.room else None  # repeated detections must not shrink the tiles


def large_length(boxes: np.ndarray) -> float:
    """Return the longer side that nine in ten of [N, 4] boxes stay within."""
    return float(np.quantile((boxes[:, 2:] - boxes[:, :2]).max(1), 0.9)) if len(boxes) else 0


def _factor(size: Size, test: TestConfig) -> float:
    return max(input_size(size, test)) / max(size)


def _probes(pixels: np.ndarray, factor: float, side: int) -> Iterator[np.ndarray]:
    """Yield a few parts of an image, resized by `factor` to at most `side` pixels."""
    height, width = (min(length, math.ceil(side / factor)) for length in pixels.shape[:2])
    for down, across in _PLACES:
        top, left = round(down * (pixels.shape[0] - height)), round(across * (pixels.shape[1] - width))
        yield resize(pixels[top : top + height, left : left + width], *scaled_shape(height, width, factor))


def _confidence(backend: Backend, images: Iterable[np.ndarray], test: TestConfig) -> float:
    """Measure from 0 to 1 how sure the model is of some images, however many objects they show.

    It is the mean probability of each pixel's likeliest class. With thing classes, that is multiplied by the
    detections' mean score, weighted by itself.
    """
    lowered, scores, certainties = test.model_copy(update={"score_threshold": _PROBE_SCORE}), [], []
    for image in images:
        output, (rows, columns) = backend.forward([image], lowered), semantic_grid(image.shape)
        logits = to_numpy(output.semantic[0, :, :rows, :columns])
        scores.append(to_numpy(output.instances.scores[0]))
        certainties.append((1 / np.exp(logits - logits.max(0)).sum(0)).mean())
    found = np.concatenate(scores)
    of_things = (found**2).sum() / (found.sum() + 1)  # the 1 discounts a lone detection
    return float(np.mean(certainties) * (of_things if backend.categories.num_things else 1))
