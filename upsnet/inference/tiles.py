"""Cutting an image into the tiles of its resized form."""

from collections.abc import Iterator

import numpy as np
import torch

from upsnet.inference.tiling.grid import Tiling
from upsnet.io.resizing import resize
from upsnet.model.outputs import Window
from upsnet.model.upsampling import Taps


def cut_tiles(pixels: np.ndarray, tiling: Tiling) -> Iterator[np.ndarray]:
    """The tiles of [H, W, C] pixels once those are resized to `tiling.size`, in order.

    An image that grows is enlarged a tile at a time, as it might not fit in memory whole.
    """
    (height, width), count = tiling.size, len(tiling.windows)
    if count > 1 and height * width > pixels.shape[0] * pixels.shape[1]:
        return (_enlarged(pixels, window, tiling) for window in tiling.windows)
    resized = pixels if pixels.shape[:2] == tiling.size else resize(pixels, height, width)
    return (resized[window] for window in tiling.windows)


def _enlarged(pixels: np.ndarray, window: Window, tiling: Tiling) -> np.ndarray:
    """A window of the bilinearly enlarged image."""
    (rows, down), (columns, across) = (
        Taps.cropped(span, old / new, old, torch.device("cpu"))
        for span, old, new in zip(window, pixels.shape[:2], tiling.size, strict=True)
    )
    planes = torch.from_numpy(np.array(pixels[rows, columns].transpose(2, 0, 1), np.float32, order="C"))
    values = down.down(across.across(planes))
    values = values.round_().byte() if pixels.dtype == np.uint8 else values
    return values.permute(1, 2, 0).contiguous().numpy()
