"""Random changes of a training image: first its geometry, together with its id map, and then its appearance.

A setting that is off draws no random number, so it changes no sample. Each change of appearance leaves many samples
alone, as most images that a model meets look like those that it was given. Pairs of coordinates are (x, y), and shapes
are (height, width).
"""

import math
from functools import partial

import cv2
import numpy as np

from upsnet.config import DataConfig
from upsnet.data.dataset.decoded import Decoded, training_shape
from upsnet.data.labels import Labelled
from upsnet.io.channels import Ranges
from upsnet.io.resizing import in_channel_groups, resize, resize_ids
from upsnet.structures.categories import VOID

Shape = tuple[int, int]


def vary_geometry(decoded: Decoded, focus: np.ndarray | None, config: DataConfig, rng: np.random.Generator) -> Labelled:
    """Resize, crop, rotate and mirror an image at random, keeping the box `focus` in view. Segments may vanish."""
    size = int(rng.choice(config.sizes))
    jitter = config.scale_jitter ** rng.uniform(-1, 1) if config.scale_jitter > 1 else 1
    shape = training_shape(decoded.original_shape, config, size, jitter)
    turns = int(rng.integers(4)) if config.quarter_turns else 0
    limits = config.crop[:: -1 if turns % 2 else 1] if config.crop else shape  # so that the turned crop is as asked
    crop = min(limits[0], shape[0]), min(limits[1], shape[1])
    degrees = rng.uniform(-config.rotation, config.rotation) if config.rotation and rng.random() < 0.5 else 0
    view = _cropped_and_resized(decoded.labelled, shape, crop, degrees, focus, rng)
    if config.min_visible:
        view = _with_slivers_ignored(view, decoded, shape, config.min_visible)
    flips = [axis for axis, is_on in ((1, config.flip), (0, config.vertical_flip)) if is_on and rng.random() < 0.5]
    image = view.image
    for axis in flips:
        image = cv2.flip(image, axis).reshape(image.shape)
    view = view.with_ids(lambda ids: np.ascontiguousarray(np.rot90(np.flip(ids, tuple(flips)), turns)))
    return view._replace(image=np.ascontiguousarray(np.rot90(image, turns)))


def _cropped_and_resized(
    source: Labelled, shape: Shape, crop: Shape, degrees: float, focus: np.ndarray | None, rng: np.random.Generator
) -> Labelled:
    """Crop the image as if it were resized to `shape` and rotated. Only the pixels under the crop are read."""
    source_sides, sides, crop_sides = (np.array(each[::-1]) for each in (source.ids.shape, shape, crop))
    scale, turn = sides / source_sides, cv2.getRotationMatrix2D((0, 0), degrees, 1)[:, :2]
    box = None if focus is None else focus.reshape(2, 2) * scale
    centre = _centre(sides, crop_sides, turn, box, rng) / scale
    if not degrees:
        extent = np.clip(np.rint(crop_sides / scale), 1, source_sides)
        start = np.clip(np.rint(centre - extent / 2), 0, source_sides - extent)
        return _window(source, start, start + extent, crop_sides)
    reach = (np.abs(turn.T) @ crop_sides / 2 + 1) / scale
    start, stop = np.maximum(np.floor(centre - reach), 0), np.minimum(np.ceil(centre + reach), source_sides)
    window_sides = np.ceil((stop - start) * scale)
    window = _window(source, start, stop, window_sides)
    return _rotated(window, (centre - start) * window_sides / (stop - start), turn, crop)


def _centre(
    sides: np.ndarray, crop: np.ndarray, turn: np.ndarray, box: np.ndarray | None, rng: np.random.Generator
) -> np.ndarray:
    """Draw a random centre for a crop, whose axes are the image's under the rotation matrix `turn`.

    The crop holds the whole of a [2, 2] box of corners, or lies inside a larger one. The box may fall anywhere in the
    crop, so that its position teaches nothing.
    """
    lowest, highest = crop / 2, sides - crop / 2
    if box is None:
        return rng.uniform(lowest, highest)
    middle, slack = box.mean(axis=0), np.abs(crop - np.abs(turn) @ (box[1] - box[0])) / 2
    centre = np.clip(middle + turn.T @ rng.uniform(-slack, slack), lowest, highest)
    return middle + turn.T @ np.clip(turn @ (centre - middle), -slack, slack)  # a rotated crop may have to overhang


def _window(source: Labelled, start: np.ndarray, stop: np.ndarray, sides: np.ndarray) -> Labelled:
    """Cut out the pixels from `start` to `stop`, and resize them to `sides`. All three hold whole numbers."""
    (left, top), (right, bottom), (width, height) = (pair.astype(int).tolist() for pair in (start, stop, sides))
    view = source.with_ids(lambda ids: resize_ids(ids[top:bottom, left:right], height, width))
    return view._replace(image=resize(source.image[top:bottom, left:right], height, width))


def _rotated(source: Labelled, centre: np.ndarray, turn: np.ndarray, crop: Shape) -> Labelled:
    """Cut a rotated crop around `centre`. What lies beyond the image is plain, and is a last, ignored segment."""
    sides, beyond = crop[::-1], len(source.classes) + 1
    matrix = np.c_[turn, (np.array(sides) - 1) / 2 - turn @ (centre - 0.5)]  # OpenCV counts from pixels' centres
    image = in_channel_groups(
        lambda group: cv2.warpAffine(group, matrix, sides, borderMode=cv2.BORDER_REPLICATE), source.image
    )
    turned = partial(cv2.warpAffine, M=matrix, dsize=sides, flags=cv2.INTER_NEAREST, borderValue=[beyond])
    view = source.with_ids(lambda ids: turned(ids.astype(np.float32)).astype(np.int32))
    image[view.ids == beyond] = np.quantile(source.image[::8, ::8], 0.5, axis=(0, 1), method="lower")
    return view._replace(image=image, classes=np.append(source.classes, VOID), crowd=np.append(source.crowd, False))


def _with_slivers_ignored(view: Labelled, decoded: Decoded, shape: Shape, min_visible: float) -> Labelled:
    """Mark the objects of which too little is left as ignored. A large object is measured against a quarter crop."""
    objects = decoded.objects
    whole = np.minimum(objects.areas * (shape[0] * shape[1] / decoded.labelled.ids.size), view.ids.size / 4)
    visible = np.bincount(view.ids.ravel(), minlength=len(view.classes) + 1)[objects.segments + 1]
    slivers = objects.segments[visible < min_visible * whole]
    classes, crowd = view.classes.copy(), view.crowd.copy()
    classes[slivers], crowd[slivers] = VOID, True
    return view._replace(classes=classes, crowd=crowd)


def vary_appearance(
    pixels: np.ndarray, ranges: Ranges | None, config: DataConfig, rng: np.random.Generator
) -> np.ndarray:
    """Change the brightness, contrast, colour, sharpness and noise of pixels [H, W, C], keeping their type."""
    brightness, contrast = _factor(config.brightness, rng), _factor(config.contrast, rng)
    color = config.color if config.color and rng.random() < 0.5 else 0
    blur, noise = _strength(config.blur, rng), _strength(config.noise, rng)
    if brightness == contrast == 1 and not (color or blur or noise):
        return pixels
    values = pixels.astype(np.float32) if ranges is None else _as_fractions(pixels, ranges)
    spots = values[::4, ::4].reshape(-1, values.shape[2])
    is_grey = bool((spots == spots[:, :1]).all())
    mean, std = spots.mean(axis=0), spots.std(axis=0).mean()
    mixing = np.eye(len(mean)) if is_grey or not color else _color_mixing(len(mean), color, ranges is None, rng)
    # All three changes are linear, so one pass makes them.
    matrix = brightness * mixing @ np.c_[contrast * np.eye(len(mean)), (1 - contrast) * mean]
    values = cv2.transform(values, matrix).reshape(pixels.shape)
    if blur:
        values = in_channel_groups(lambda group: cv2.GaussianBlur(group, (0, 0), blur), values)
    if noise:
        shape = (*values.shape[:2], 1) if is_grey else values.shape
        values += np.float32(noise * std * brightness * contrast) * rng.standard_normal(shape, np.float32)
    if ranges is None:
        return cv2.convertScaleAbs(np.maximum(values, 0, out=values))  # which rounds, and stops at 255
    low, high = np.array(ranges, np.float32).T
    return np.where(np.isnan(pixels), pixels, low + values * (high - low))


def _factor(limits: tuple[float, float], rng: np.random.Generator) -> float:
    """Return 1 for half of the samples, and otherwise a factor within the limits, whose logarithm is uniform."""
    if limits == (1, 1) or rng.random() < 0.5:
        return 1
    return math.exp(rng.uniform(*np.log(limits)))


def _strength(limit: float, rng: np.random.Generator) -> float:
    """Return 0 for three quarters of the samples, and otherwise up to `limit`."""
    return rng.uniform(0, limit) if limit and rng.random() < 0.25 else 0


def _as_fractions(pixels: np.ndarray, ranges: Ranges) -> np.ndarray:
    """Scale pixels so that 0 is black and 1 white. Missing and extreme ones become what the model makes of them."""
    low, high = np.array(ranges, np.float32).T
    span = high - low
    return np.nan_to_num((pixels.clip(low - span, high + span) - low) / span, copy=False)


def _color_mixing(channels: int, strength: float, is_rgb: bool, rng: np.random.Generator) -> np.ndarray:
    """Draw a matrix [C, C] of gains for the channels. Only RGB has a saturation too, as other bands must not mix."""
    saturation = 1 + rng.uniform(-strength, strength) if is_rgb else 1
    gains = 1 + rng.uniform(-strength, strength, (channels, 1)) / 2
    return gains * (saturation * np.eye(channels) + (1 - saturation) / channels)
