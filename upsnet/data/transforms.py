"""Resizing, cropping and mirroring an image together with its id map."""

import cv2
import numpy as np

from upsnet.config import DataConfig
from upsnet.data.labels import Labelled

_MAX_RESIZED_PIXELS = 2**31 - 1  # beyond it OpenCV's sizes overflow, and its error does not speak of memory


def resized_shape(height: int, width: int, size: int, max_size: int) -> tuple[int, int]:
    """The shorter side becomes `size`, unless the longer would then pass `max_size`."""
    scale = min(size / min(height, width), max_size / max(height, width))
    return max(round(height * scale), 1), max(round(width * scale), 1)


def resize_image(pixels: np.ndarray, size: int, max_size: int) -> np.ndarray:
    """[H, W, C] -> [h, w, C], with the filter that training uses."""
    return _resize(pixels, *resized_shape(pixels.shape[0], pixels.shape[1], size, max_size))


def augment(labelled: Labelled, config: DataConfig, rng: np.random.Generator) -> Labelled:
    """Resize, crop and mirror at random. Segments may be left with no pixels."""
    source_height, source_width = labelled.ids.shape
    height, width = resized_shape(source_height, source_width, int(rng.choice(config.sizes)), config.max_size)
    crop_height, crop_width = config.crop or (height, width)
    rows, columns = _window(height, crop_height, rng), _window(width, crop_width, rng)
    image = _resize(labelled.image, height, width)[rows, columns]
    source_rows, source_columns = _nearest(source_height, height)[rows], _nearest(source_width, width)[columns]
    if config.flip and rng.random() < 0.5:
        image, source_columns = cv2.flip(image, 1).reshape(image.shape), source_columns[::-1]
    ids = labelled.ids.take(source_columns, axis=1).take(source_rows, axis=0)
    return labelled._replace(image=np.ascontiguousarray(image), ids=ids)


def _resize(image: np.ndarray, height: int, width: int) -> np.ndarray:
    # Bilinear sampling skips pixels once it shrinks by much, so from there on areas are averaged.
    method = cv2.INTER_AREA if 1.5 * height < image.shape[0] else cv2.INTER_LINEAR
    if height * width > _MAX_RESIZED_PIXELS:
        raise MemoryError(f"an image of {width}x{height} pixels is too large to hold")
    groups = (image[..., first : first + 4] for first in range(0, image.shape[2], 4))  # OpenCV averages at most four
    parts = [cv2.resize(group, (width, height), interpolation=method).reshape(height, width, -1) for group in groups]
    return parts[0] if len(parts) == 1 else np.dstack(parts)


def _window(length: int, limit: int, rng: np.random.Generator) -> slice:
    start = int(rng.integers(max(length - limit, 0) + 1))
    return slice(start, start + limit)


def _nearest(source: int, target: int) -> np.ndarray:
    """For each target pixel, the source pixel under its centre."""
    return (2 * np.arange(target) + 1) * source // (2 * target)
