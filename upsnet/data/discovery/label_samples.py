"""Measuring what a spread of label images hold, for `values` to judge."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import cv2
import numpy as np

from upsnet.data.filenames import suffix_of
from upsnet.data.label_images import (
    JPEG_SUFFIXES,
    is_flat,
    is_soft_mask,
    no_data_value,
    number_components,
    pixel_kind,
    read_values,
)
from upsnet.data.records import read_each, spread
from upsnet.io.images import UnreadableImage, open_image, read_header, read_ids
from upsnet.structures.regions import Regions

JUDGED_IMAGES, _JUDGED_PIXELS = (12, 120), 10_000_000  # as many images as have this many pixels, within these numbers
_SPECK = 0.1  # a part smaller than this fraction of its value's pixels is no second place
_RIM = np.ones((9, 9), np.uint8)  # a pixel of a rim has both of its sides in this window


@dataclass
class LabelSample:
    """What one label image holds. The counters are by value."""

    file: str
    kind: str  # see `pixel_kind`
    is_soft: bool = False  # black and white, with blurred edges
    is_flat: bool = True
    brightest: int = 0
    no_data: int | None = None
    colors: dict[int, int] = field(default_factory=dict)  # empty for a grey image
    areas: Counter[int] = field(default_factory=Counter)
    border: Counter[int] = field(default_factory=Counter)  # pixels on the image's edge
    parts: Counter[int] = field(default_factory=Counter)  # connected ones
    places: Counter[int] = field(default_factory=Counter)  # parts that are no specks
    rims: Counter[int] = field(default_factory=Counter)  # pixels that lie between the value 0 and another
    ramps: int = 0  # edges that pass through the values between their two sides
    steps: int = 0  # edges that skip such values

    def by_color(self) -> "LabelSample":
        """Return the sample with its counters by colour. A grey value is its own colour, as `read_ids` gives it."""
        counters = {name: Counter[int]() for name in ("areas", "border", "parts", "places", "rims")}
        for name, counter in counters.items():
            for value, count in getattr(self, name).items():
                counter[self.colors.get(value, value)] += count
        return replace(self, **counters)  # type: ignore[arg-type]


def sample_labels(files: Sequence[str], *, few: bool = False) -> list[LabelSample]:
    """Look at an even spread of the files. Blank ones show nothing, so while all are blank the next spread is taken."""
    headers = [h for h in read_each(read_header, spread(files, 3)) if not isinstance(h, UnreadableImage)]
    pixels = max((header.height * header.width for header in headers), default=1)
    step = -(-len(files) // (JUDGED_IMAGES[0] if few else int(np.clip(_JUDGED_PIXELS // pixels, *JUDGED_IMAGES))))
    samples: list[LabelSample] = []
    for start in range(step):
        samples = [s for s in read_each(_sample, files[start::step]) if not isinstance(s, UnreadableImage)]
        if any(sample.areas.keys() != {0} or sample.brightest for sample in samples):
            break
    return samples


def _sample(file: str) -> LabelSample:
    sample = LabelSample(os.path.normpath(file), pixel_kind(file), is_soft_mask(file), no_data=no_data_value(file))
    if sample.is_soft:
        with open_image(file) as image:
            grey = np.asarray(image.convert("L"))
        values, sample.brightest = np.where(grey >= 128, 255, 0).astype(np.int32), int(grey.max())
    elif suffix_of(file) in JPEG_SUFFIXES or not is_flat(values := read_values(file)):
        return replace(sample, is_flat=False)
    regions, parts = Regions(values), Regions(number_components(np.where(values == 0, -2, values)))
    found = regions.values.tolist()
    if sample.kind != "grey" and not sample.is_soft:
        sample.colors = dict(zip(found, regions.sample(read_ids(file)).tolist(), strict=True))
    owners = np.searchsorted(regions.values, parts.sample(values))
    sample.areas.update(dict(zip(found, regions.areas.tolist(), strict=True)))
    for value in set(found) - {0} if len(found) == 3 and 255 in found else {255}.intersection(found):
        is_inner = cv2.erode((values == value).view(np.uint8), _RIM[:5, :5]) != 0
        near_ground, near_other = (
            cv2.dilate(m.view(np.uint8), _RIM) for m in (values == 0, (values != 0) & (values != value))
        )
        sample.rims[value] = int(
            np.count_nonzero((values == value) & ~is_inner & (near_ground != 0) & (near_other != 0))
        )
    sample.border.update(np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]]).tolist())
    sample.parts.update(regions.values[owners].tolist())
    sample.places.update(regions.values[owners[parts.areas > _SPECK * regions.areas[owners]]].tolist())
    sample.ramps, sample.steps = _edges(values)
    return sample


def _edges(values: np.ndarray) -> tuple[int, int]:
    """Count the edges along rows [H, W] that pass through the values between their sides, and those that skip."""
    flat = values.ravel()
    starts = np.flatnonzero(np.diff(flat, prepend=flat[0] - 1))
    runs, is_short = flat[starts].astype(np.int64), np.diff(starts, append=flat.size) <= 2
    rises = np.diff(runs)
    ramps = is_short[1:-1] & (rises[:-1] * rises[1:] > 0)
    steps = ~is_short[:-1] & ~is_short[1:] & (np.abs(rises) > 1) & (starts[1:] % values.shape[1] != 0)
    return int(ramps.sum()), int(steps.sum())
