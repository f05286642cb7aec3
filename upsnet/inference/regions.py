"""The segments of an id map, as plain Python numbers."""

import numpy as np

from upsnet.data.regions import Regions

PixelBox = tuple[int, int, int, int]  # x1 y1 x2 y2, so that `ids[y1:y2, x1:x2]` holds the segment


def measure(ids: np.ndarray) -> list[tuple[int, int, PixelBox]]:
    """The id, area and box of each segment in an [H, W] map, by id and without void."""
    regions = Regions(ids)
    rows = zip(regions.values.tolist(), regions.areas.tolist(), regions.boxes.astype(int).tolist(), strict=True)
    return [(id_, area, tuple(box)) for id_, area, box in rows if id_]
