"""Resizing images and id maps, alike in training and in prediction."""

from collections.abc import Callable

import cv2
import numpy as np

from upsnet.structures.arrays import nearest_pixels

AVERAGED_FROM = 1.5  # bilinear sampling skips pixels once it shrinks by more, so from there on areas are averaged
_MAX_RESIZED_PIXELS = 2**31 - 1  # beyond it OpenCV's sizes overflow, and its error does not speak of memory


def resized_shape(height: int, width: int, size: int, max_size: int) -> tuple[int, int]:
    """Return the shape whose shorter side is `size`, unless the longer would then pass `max_size`."""
    return scaled_shape(height, width, min(size / min(height, width), max_size / max(height, width)))


def scaled_shape(height: int, width: int, scale: float) -> tuple[int, int]:
    """Return both sides times `scale`, in whole pixels."""
    return max(round(height * scale), 1), max(round(width * scale), 1)


def resize_image(pixels: np.ndarray, size: int, max_size: int) -> np.ndarray:
    """Resize [H, W, C] to the shape that `resized_shape` gives."""
    return resize(pixels, *resized_shape(pixels.shape[0], pixels.shape[1], size, max_size))


def resize(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize [H, W, C] into a new array [height, width, C]."""
    method = cv2.INTER_AREA if AVERAGED_FROM * height < image.shape[0] else cv2.INTER_LINEAR
    if height * width > _MAX_RESIZED_PIXELS:
        raise MemoryError(f"an image of {width}x{height} pixels is too large to hold")
    return in_channel_groups(lambda group: cv2.resize(group, (width, height), interpolation=method), image)


def resize_ids(ids: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize an id map to [height, width], where each pixel takes the id under its centre."""
    return ids.take(nearest_pixels(ids.shape[1], width), axis=1).take(nearest_pixels(ids.shape[0], height), axis=0)


def in_channel_groups(operation: Callable[[np.ndarray], np.ndarray], image: np.ndarray) -> np.ndarray:
    """Apply an operation of OpenCV to [H, W, C] pixels. Many of them take at most four channels."""
    parts = [np.atleast_3d(operation(image[..., first : first + 4])) for first in range(0, image.shape[2], 4)]
    return parts[0] if len(parts) == 1 else np.dstack(parts)
