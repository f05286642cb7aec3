"""Deriving the settings given as `auto` from the training data: pixel ranges, sizes, anchors and caps."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from upsnet.config import Config, DataConfig
from upsnet.config.loading import updated
from upsnet.data.channels import UnreadableImage, is_ordinary, range_in_use
from upsnet.data.images import read_pixels
from upsnet.data.records import spread
from upsnet.data.split import SegmentTable, Split
from upsnet.structures import ANCHOR_STRIDES

log = logging.getLogger(__name__)

MUCH_UNLABELLED = 0.15  # of the pixels

_STRIDES = np.array(ANCHOR_STRIDES)
_MEASURED_IMAGES, _MEASURED_PIXELS = 32, 50_000  # that pixel ranges are taken from; the second is per image
_MAX_BOXES = 2000  # that anchors are fitted to
_OBJECT_SIDE = 24  # pixels that the median object should measure
_SMALLEST_SIZE, _LARGEST_SIZE = 320, 1024


def fit_to_data(config: Config, train: Split) -> Config:
    """The config with a value for each key that was given as `auto`."""
    for key, fit in {"model.pixel_ranges": _pixel_ranges, "model.learn_unlabelled": _learns_unlabelled}.items():
        if key in config.auto:
            config = updated(config, {key: fit(train)})
    if not config.model.learn_unlabelled and (advice := unlabelled_advice(train.unlabelled_fraction)):
        log.warning("%s", advice)
    return _fit_to_objects(config, train) if config.auto else config


def unlabelled_advice(fraction: float) -> str | None:
    """What to tell a user whose model ignores this fraction of unlabelled pixels, if it is much."""
    if fraction < MUCH_UNLABELLED:
        return None
    return (
        f"{fraction:.0%} of the pixels have no label. Training and PQ ignore them, so the model gives them some class, "
        "and areas come out too large. Train with `model.learn_unlabelled=true` to have them predicted as void."
    )


def _learns_unlabelled(split: Split) -> bool:
    learns = split.unlabelled_fraction >= MUCH_UNLABELLED
    if learns:
        percent = f"{split.unlabelled_fraction:.0%}"
        log.info(
            "%s of the pixels have no label, so the model learns them as void: model.learn_unlabelled=true", percent
        )
    return learns


def _pixel_ranges(split: Split) -> list[tuple[float, float]] | None:
    ranges, is_mixed = measure_pixel_ranges(split)
    if is_mixed:
        log.warning(
            "Some training images are 8-bit grey or RGB and some are not, so each deeper one is stretched to 8-bit RGB "
            "on its own. To keep their depth and channels, store all images alike."
        )
    if ranges:
        setting = ",".join(f"[{low},{high}]" for low, high in ranges)
        log.info("Fitted to images of %d channel(s): model.pixel_ranges=[%s]", len(ranges), setting)
    return ranges


def measure_pixel_ranges(split: Split) -> tuple[list[tuple[float, float]] | None, bool]:
    """The range in use of each channel in a spread of the images, and whether ordinary and deeper ones are mixed there.

    There are no ranges if any of them is ordinary.
    """
    samples, ordinary = [], 0
    for index in spread(range(len(split)), _MEASURED_IMAGES):
        try:
            pixels = read_pixels(split.info(index).path)
        except UnreadableImage:  # training names and counts it
            continue
        if is_ordinary(pixels):
            ordinary += 1
        else:
            rows = pixels.reshape(-1, pixels.shape[2])
            samples.append(rows[np.random.default_rng(index).integers(len(rows), size=_MEASURED_PIXELS)])
        if ordinary == 4:  # enough to tell, so that common data sets start at once
            break
    if ordinary or not samples:
        return None, bool(samples)
    ((channels, _),) = Counter(sample.shape[1] for sample in samples).most_common(1)
    values = np.concatenate([sample for sample in samples if sample.shape[1] == channels], dtype=np.float32)
    ranges = []
    for channel in values.T:
        low, high = (float(str(np.float32(end))) for end in range_in_use(channel))  # in as few digits as float32 needs
        ranges.append((low, high if low < high else low + max(1, abs(low))))
    return ranges, False


def _fit_to_objects(config: Config, train: Split) -> Config:
    """Fit the keys that `fit_to_data` has left in `config.auto`, which follow from the objects' sizes and numbers."""
    table = train.segment_table()
    counts = np.bincount(table.image[table.is_object], minlength=1)
    busy = float(np.percentile(counts[counts > 0], 99, method="higher")) if counts.any() else 0
    sizes = _image_sizes(train, table) if "data.sizes" in config.auto else config.data.sizes
    boxes = training_boxes(train, table, config.data.model_copy(update={"sizes": sizes}))
    rpn = config.model.rpn
    # Several anchors fire on each object, and the cap applies before NMS too.
    proposals = min(_rounded_up(200 + 3 * busy), 10_000)
    fitted: dict[str, Any] = {
        "data.sizes": list(sizes),
        "test.size": round(np.median(sizes)),
        "model.rpn.anchor_sizes": _anchor_sizes(boxes, rpn.anchor_ratios) if len(boxes) else list(rpn.anchor_sizes),
        "model.rpn.train_proposals": proposals,
        "model.rpn.test_proposals": proposals,
        "test.max_instances": min(_rounded_up(1 + 1.25 * busy), proposals),
    }
    values = {key: value for key, value in fitted.items() if key in config.auto}
    settings = " ".join(f"{key}={value}".replace(" ", "") for key, value in values.items())
    log.info("Fitted to %d objects, about %d in a busy image: %s", counts.sum(), busy, settings)
    return updated(config, values)


def _image_sizes(split: Split, table: SegmentTable) -> tuple[int, ...]:
    """Shorter sides at which the objects are large enough to learn, up to twice the images' own."""
    own = split.image_sizes().min(axis=1)
    boxes = table.boxes[table.is_object]
    fractions = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(axis=1)) / own[table.image[table.is_object]]
    wanted = _OBJECT_SIDE / np.median(fractions[fractions > 0]) if (fractions > 0).any() else 0
    size = 32 * round(np.clip(min(wanted, 2 * np.median(own)), _SMALLEST_SIZE, _LARGEST_SIZE) / 32)
    return size - size // 12, size, size + size // 12


def training_boxes(split: Split, table: SegmentTable, config: DataConfig) -> np.ndarray:
    """[N, 4]: the boxes of an even spread of the objects, at the middle training size."""
    chosen = np.flatnonzero(table.is_object & (table.boxes[:, 2] > table.boxes[:, 0]))
    chosen = chosen[:: max(math.ceil(len(chosen) / _MAX_BOXES), 1)]
    sides = split.image_sizes()[table.image[chosen]]
    scales = np.minimum(np.median(config.sizes) / sides.min(axis=1), config.max_size / sides.max(axis=1))
    boxes = table.boxes[chosen] * scales[:, None]
    return boxes[(boxes[:, 2:] - boxes[:, :2]).min(axis=1) > 0]


def anchor_overlaps(boxes: np.ndarray, sizes: Sequence[float], ratios: Sequence[float]) -> np.ndarray:
    """[N, 5]: the IoU of each box with its best anchor on each level, which is one of the nearest cell's."""
    extent = (boxes[:, 2:] - boxes[:, :2]).T[:, :, None, None]  # [xy, N, 1, 1]
    centre = (boxes[:, 2:] + boxes[:, :2]).T[:, :, None, None] / 2
    anchor = np.array(sizes)[:, None] * np.array(ratios) ** np.array([-0.5, 0.5]).reshape(2, 1, 1, 1)  # [xy, 1, 5, A]
    offset = np.abs(centre % _STRIDES[:, None] - _STRIDES[:, None] / 2)
    shared = np.clip((extent + anchor) / 2 - offset, 0, np.minimum(extent, anchor)).prod(axis=0)
    return (shared / (extent.prod(axis=0) + anchor.prod(axis=0) - shared)).max(axis=2)


def _anchor_sizes(boxes: np.ndarray, ratios: Sequence[float]) -> list[int]:
    """The geometric series that covers the objects best. The square root favours those that are covered worst."""
    series = [
        [round(first * growth**level) for level in range(len(_STRIDES))]
        for growth in (2, 1.8, 2.2, 1.6)
        for first in (6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48)
    ]
    return max(series, key=lambda sizes: np.sqrt(anchor_overlaps(boxes, sizes, ratios).max(axis=1)).mean().round(3))


def _rounded_up(count: float) -> int:
    return 50 * math.ceil(count / 50)
