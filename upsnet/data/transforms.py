"""Resizing, cropping and mirroring an image together with its id map."""

import cv2
import numpy as np

from upsnet.config import DataConfig
from upsnet.data.labels import Labelled


def resized_shape(height: int, width: int, size: int, max_size: int) -> tuple[int, int]:
    """The shorter side becomes `size`, unless the longer would then pass `max_size`."""
    scale = min(size / min(height, width), max_size / max(height, width))
    return max(round(height * scale), 1), max(round(width * scale), 1)


def resize_image(rgb: np.ndarray, size: int, max_size: int) -> np.ndarray:
    """uint8 [H, W, 3] -> [h, w, 3], with the filter that training uses."""
    return _resize(rgb, *resized_shape(rgb.shape[0], rgb.shape[1], size, max_size))


def augment(labelled: Labelled, config: DataConfig, rng: np.random.Generator) -> Labelled:
    """Resize, crop and mirror at random. Segments may be left with no pixels."""
    source_height, source_width = labelled.ids.shape
    height, width = resized_shape(source_height, source_width, int(rng.choice(config.sizes)), config.max_size)
    crop_height, crop_width = config.crop or (height, width)
    rows, columns = _window(height, crop_height, rng), _window(width, crop_width, rng)
    image = _resize(labelled.image, height, width)[rows, columns]
    source_rows, source_columns = _nearest(source_height, height)[rows], _nearest(source_width, width)[columns]
    if config.flip and rng.random() < 0.5:
        image, source_columns = cv2.flip(image, 1), source_columns[::-1]
    ids = labelled.ids.take(source_columns, axis=1).take(source_rows, axis=0)
    return labelled._replace(image=np.ascontiguousarray(image), ids=ids)


def _resize(image: np.ndarray, height: int, width: int) -> np.ndarray:
    # Bilinear sampling skips pixels once it shrinks by much, so from there on areas are averaged.
    method = cv2.INTER_AREA if 1.5 * height < image.shape[0] else cv2.INTER_LINEAR
    return cv2.resize(image, (width, height), interpolation=method)


def _window(length: int, limit: int, rng: np.random.Generator) -> slice:
    start = int(rng.integers(max(length - limit, 0) + 1))
    return slice(start, start + limit)


def _nearest(source: int, target: int) -> np.ndarray:
    """For each target pixel, the source pixel under its centre."""
    return (2 * np.arange(target) + 1) * source // (2 * target)
