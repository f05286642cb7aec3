"""Working through a large image: cutting it into tiles, and stitching one `ModelOutput` from theirs.

It all happens in NumPy on the host, so it serves every backend, and a GPU's memory sets no limit on the image.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from upsnet.inference.tiling.blending import Blend
from upsnet.inference.tiling.grid import Tiling
from upsnet.inference.tiling.joining import join
from upsnet.io.resizing import resize
from upsnet.structures.arrays import Taps, Window, to_numpy
from upsnet.structures.outputs import Detections, ModelOutput


def cut_tiles(pixels: np.ndarray, tiling: Tiling) -> Iterator[np.ndarray]:
    """Yield the tiles of [H, W, C] pixels that are resized to `tiling.size`, in order.

    An image that grows is enlarged a tile at a time, as it might not fit in memory whole.
    """
    (height, width), count = tiling.size, len(tiling.windows)
    if count > 1 and height * width > pixels.shape[0] * pixels.shape[1]:
        return (_enlarged(pixels, window, tiling) for window in tiling.windows)
    resized = pixels if pixels.shape[:2] == tiling.size else resize(pixels, height, width)
    return (resized[window] for window in tiling.windows)


def stitch(batches: Iterable[ModelOutput], tiling: Tiling) -> ModelOutput:
    """Make one image's output from batches of its tiles' outputs, which are taken one at a time and in order."""
    blend, instances, for_ap = None, _Sightings(), None
    for output in batches:
        blend = blend or Blend(tiling, output.semantic.shape[1], may_thin=True)
        for logits in to_numpy(output.semantic):
            blend.add(logits)
        instances.add(output.instances)
        if output.for_ap is not None:
            for_ap = for_ap or _Sightings()
            for_ap.add(output.for_ap)
    assert blend is not None
    longer = for_ap.joined(tiling, per_class=True) if for_ap else None
    found = instances.joined(tiling, per_class=False)
    return ModelOutput([blend.logits], np.array([tiling.size]), found, longer, tiling.side)


class _Sightings:
    """The detections of tiles, end to end. Keeping small arrays for each tile would fragment the heap."""

    def __init__(self) -> None:
        self._held, self._total = Detections.none(0), 0
        self._counts: list[int] = []

    def add(self, slots: Detections) -> None:
        """Take the [B, D] slots of the next tiles."""
        slots = slots.map(to_numpy)
        is_filled, start = slots.scores > 0, self._total
        self._counts += is_filled.sum(1).tolist()
        self._total += int(is_filled.sum())
        if self._total > len(self._held):
            old, room = self._held[:start], 2 * self._total
            self._held = slots.map(lambda column: np.empty((room, *column.shape[2:]), column.dtype))
            self._store(0, old)
        if self._total:
            self._store(start, slots[is_filled])

    def joined(self, tiling: Tiling, per_class: bool) -> Detections:
        """Return the objects of the whole image, as a batch of one."""
        return join(self._held[: self._total], self._counts, tiling, per_class)[None]

    def _store(self, start: int, found: Detections) -> None:
        for column, part in zip(self._held.columns, found.columns, strict=True):
            column[start : start + len(part)] = part


def _enlarged(pixels: np.ndarray, window: Window, tiling: Tiling) -> np.ndarray:
    """Return a window of the bilinearly enlarged image."""
    sides = zip(window, pixels.shape[:2], tiling.size, strict=True)
    (rows, down), (columns, across) = (Taps.cropped(span, old / new, old) for span, old, new in sides)
    values = down.down(across.across(np.array(pixels[rows, columns].transpose(2, 0, 1), np.float32, order="C")))
    values = values.round().astype(np.uint8) if pixels.dtype == np.uint8 else values
    return np.ascontiguousarray(values.transpose(1, 2, 0))
