"""How thick the training objects are, and whether they overlap, from the labels of a few images."""

from typing import NamedTuple, Self

import numpy as np

from upsnet.data.labels import Segments
from upsnet.data.records import read_each, spread
from upsnet.data.split import Split
from upsnet.io.channels import UnreadableImage
from upsnet.structures.regions import Regions

_MEASURED_PIXELS, _MEASURED_IMAGES = 15_000_000, (4, 48)  # so many pixels, but within these numbers of images
_CLEARLY_HIDDEN = 0.03  # of an object's area; outlines drawn by hand overlap by less
_OFTEN = 0.02  # of the objects


class ObjectShapes(NamedTuple):
    """N objects, in pixels of their original images."""

    image: np.ndarray  # [N], a position in the split
    extent: np.ndarray  # [N]: the longer side of the box
    thickness: np.ndarray  # [N]: twice the area over the perimeter, which is a line's width and a disc's radius
    hidden: np.ndarray  # [N]: the fraction of the whole mask that others cover

    @classmethod
    def measure(cls, split: Split) -> Self:
        def of_image(i: int) -> np.ndarray:
            part, row = split.locate(i)
            return _measured(i, part.reading.segments(part.index.entry(row), with_covered=True))

        table = split.segment_table()
        count = np.clip(_MEASURED_PIXELS / split.image_sizes().prod(axis=1).mean(), *_MEASURED_IMAGES)
        results = read_each(of_image, spread(np.unique(table.image[table.is_object]).tolist(), int(count)))
        image, *columns = np.hstack([np.zeros((4, 0)), *(r for r in results if not isinstance(r, UnreadableImage))])
        return cls(image.astype(int), *columns)

    @property
    def overlap_often(self) -> bool:
        return bool((self.hidden > _CLEARLY_HIDDEN).sum() > _OFTEN * len(self.hidden))


def _measured(image: int, segments: Segments) -> np.ndarray:
    """Return the four fields of an image's N objects as [4, N]."""
    ids, count = segments.ids, int((~segments.crowd[: len(segments.thing_regions)]).sum())

    def tally(values: np.ndarray) -> np.ndarray:
        return np.bincount(values.ravel(), minlength=1 + count)[1 : 1 + count]

    padded = np.pad(ids, 1)
    neighbours = (padded[1:], padded[:-1]), (padded[:, 1:], padded[:, :-1])
    edges = sum(tally(one[one != other]) + tally(other[one != other]) for one, other in neighbours)
    perimeter = edges * np.pi / 4  # steps along the pixels' edges are so much longer, on average over directions
    regions = Regions(ids)
    is_object = (regions.values > 0) & (regions.values <= count)
    boxes, areas = regions.boxes[is_object], regions.areas[is_object]
    hidden = sum(map(tally, segments.covered), np.zeros(count))
    extent = (boxes[:, 2:] - boxes[:, :2]).max(axis=1)
    return np.stack([np.full(count, image), extent, 2 * (areas + hidden) / perimeter, hidden / (areas + hidden)])
