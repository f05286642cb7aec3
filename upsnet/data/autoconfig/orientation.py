"""Telling upright photos from images with no top and bottom, such as micrographs and aerial photos.

In the second kind, any measure that changes its sign when an image is flipped or turned averages zero. In photos, some
such measure leans the same way in most images: the sky is above, people stand upright, light comes from the top.
"""

import numpy as np

from upsnet.data.autoconfig.object_layout import ObjectLayout
from upsnet.data.records import spread
from upsnet.data.split import Split
from upsnet.io.channels import UnreadableImage, to_rgb
from upsnet.io.images import read_pixels
from upsnet.io.resizing import resize_image

_MEASURED_PIXELS, _MEASURED_IMAGES = 200_000_000, (12, 64)  # so many pixels, but within these numbers of images
_MIN_IMAGES = 8  # that a measure needs
_THUMBNAIL = 96
_DARK, _LIT_BORDER = 0.2, 0.25  # fractions of the brightest value, and of the border
_CLEAR_LEAN = 0.45  # a measure's mean over its root mean square; by chance it is about 1 / sqrt(images)
_FAINT = 0.02  # measures span -1 to 1, and a sensor's scan lines or uneven light make differences of this size


def has_no_up(split: Split, objects: ObjectLayout) -> bool:
    """Return whether the images look alike when flipped and turned. In doubt, as with few images, the answer is no."""
    count = np.clip(_MEASURED_PIXELS / objects.shapes.prod(axis=1).mean(), *_MEASURED_IMAGES)
    rows, fields = [], []
    for i in spread(range(len(split)), int(count)):
        try:
            image, field = _field_of_view(read_pixels(split.info(i).path))
        except UnreadableImage:  # training names and counts it
            continue
        rows.append(_image_measures(image))
        fields.append(field)
    if len(rows) < _MIN_IMAGES:
        return False
    measures = [*np.transpose(rows), *_label_measures(objects, middle=float(np.mean(fields)))]
    return all(_lean(values) < _CLEAR_LEAN for values in measures)


def _lean(values: np.ndarray) -> float:
    """Return a number from 0, where the values' signs cancel out, towards 1, where all values are the same."""
    return float(abs(values.mean()) / (np.sqrt(np.mean(values**2)) + _FAINT))


def _field_of_view(pixels: np.ndarray) -> tuple[np.ndarray, float]:
    """Return a float32 RGB thumbnail of an image, and how far down its middle lies, from 0 to 1.

    A microscope or a well may light only part of the frame, and where that lies says nothing of the scene. So of an
    image that is dark on all sides, only the lit part is kept, without its rim.
    """
    step = max(min(pixels.shape[:2]) // (4 * _THUMBNAIL), 1)
    image = resize_image(to_rgb(pixels[::step, ::step]), _THUMBNAIL, 4 * _THUMBNAIL).astype(np.float32)
    is_lit = image.max(axis=2) >= _DARK * image.max()
    if np.mean(np.concatenate([is_lit[0], is_lit[-1], is_lit[:, 0], is_lit[:, -1]])) > _LIT_BORDER:
        return image, 0.5
    (top, bottom), (left, right) = (np.flatnonzero(is_lit.any(axis))[[0, -1]] for axis in (1, 0))
    rim = min(bottom - top, right - left) // 8
    return image[top + rim : bottom + 1 - rim, left + rim : right + 1 - rim], (top + bottom + 1) / (2 * len(image))


def _image_measures(image: np.ndarray) -> list[float]:
    """Compare the top half with the bottom half in brightness, blueness and detail, and rows with columns."""
    if min(image.shape[:2]) < 4:
        return [0] * 4
    grey = image.mean(axis=2)
    down, across = np.abs(np.gradient(grey))
    half = len(grey) // 2
    blueness = (image[..., 2] + 1) / (grey + 1)
    pairs = [(values[:half].mean(), values[-half:].mean()) for values in (grey, blueness, down + across)]
    return [(first - second) / (first + second + 1e-6) for first, second in [*pairs, (down.mean(), across.mean())]]


def _label_measures(objects: ObjectLayout, middle: float) -> list[np.ndarray]:
    """Measure, for each common class and image, how far below `middle` objects lie, and how much taller than wide."""
    x1, y1, x2, y2 = objects.boxes.T
    heights = (y1 + y2) / objects.shapes[objects.image, 0] - 2 * middle
    tallness = (y2 - y1 - x2 + x1) / (y2 - y1 + x2 - x1)
    measures = []
    for class_ in np.unique(objects.classes):
        chosen = objects.classes == class_
        _, rows, counts = np.unique(objects.image[chosen], return_inverse=True, return_counts=True)
        if len(counts) >= _MEASURED_IMAGES[1] // 2:  # of many rare classes, one would lean by chance
            measures += [np.bincount(rows, values[chosen]) / counts for values in (heights, tallness)]
    return measures
