"""Deriving the settings given as `auto` from the training data: pixel ranges, sizes, crops, flips, anchors and caps."""

import json
import logging
import math
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch

from upsnet.config import Config
from upsnet.config.loading import updated
from upsnet.config.root import settings
from upsnet.data.autoconfig import framing
from upsnet.data.autoconfig.object_layout import ObjectLayout, best_anchor_sizes, resize_factors
from upsnet.data.autoconfig.orientation import has_no_up
from upsnet.data.autoconfig.symmetry import Symmetry
from upsnet.data.dataset.decoded import training_shape
from upsnet.data.records import spread
from upsnet.data.split import Split
from upsnet.errors import InputError
from upsnet.io.channels import UnreadableImage, is_ordinary, range_in_use
from upsnet.io.images import read_pixels

log = logging.getLogger(__name__)

MUCH_UNLABELLED = 0.15  # of the pixels

_MEASURED_IMAGES, _MEASURED_PIXELS = 32, 50_000  # that pixel ranges are taken from; the second is per image
_MAX_PROPOSALS = 10_000
_MAX_WORKERS = 4
_MICRO_BATCH_PIXELS = 800 * 1333  # as in one image of the paper's COCO recipe
_TOKEN_STRIDES = (16, 32)

# For each key, its value under a config in which the earlier keys have theirs.
Rules = dict[str, Callable[[Config], Any]]


def fit_to_data(config: Config, train: Split, on_gpu: bool = False) -> Config:
    """Return the config with a value for each key that was given as `auto`."""
    config = _fitted(
        config,
        {
            "data.workers": lambda _: min(_MAX_WORKERS, max(2, torch.get_num_threads())) if on_gpu else 0,
            "model.pixel_ranges": lambda _: _pixel_ranges(train),
            "model.learn_unlabelled": lambda _: _learns_unlabelled(train),
            "train.sample_reuse": lambda c: 2 if _has_frozen_backbone(c) else 1,
        },
    )
    if not config.model.learn_unlabelled and (advice := unlabelled_advice(train.unlabelled_fraction)):
        log.warning("%s", advice)
    last: Rules = {
        "train.images_per_pass": lambda c: _gpu_micro_batch(c, train) if on_gpu else 1,
        "test.trained_scale": lambda c: _typical_scale(c, train),
    }
    if config.auto - last.keys():
        config = _fit_to_objects(config, train)
    return _fitted(config, last)


def _fitted(config: Config, rules: Rules) -> Config:
    for key, rule in rules.items():
        if key in config.auto:
            config = updated(config, {key: rule(config)})
    return config


def unlabelled_advice(fraction: float) -> str | None:
    """Return the warning for a model that ignores this fraction of unlabelled pixels, or None if it is small."""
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


def _has_frozen_backbone(config: Config) -> bool:
    """Plain DINOv2 always learns its finer maps, and any backbone its first layer for more than three channels."""
    backbone = config.model.backbone
    return backbone.frozen_stages == 5 and backbone.name != "dinov2" and config.model.image_channels <= 3


def _pixel_ranges(split: Split) -> list[tuple[float, float]] | None:
    ranges, deeper = measure_pixel_ranges(split)
    if deeper and not ranges:
        mixed = (
            f"{split.name}: some images are 8-bit grey or RGB and some are not, so each deeper one is stretched to "
            "8-bit RGB on its own. To keep their depth and channels, store all images alike."
        )
        if deeper > 0.5:  # a stray preview must not cost the data set its depth
            raise InputError(f"{mixed} Most are deeper; to stretch them anyway, set `model.pixel_ranges=null`.")
        log.warning("%s", mixed)
    if ranges:
        setting = ",".join(f"[{low},{high}]" for low, high in ranges)
        log.info("Fitted to images of %d channel(s): model.pixel_ranges=[%s]", len(ranges), setting)
    return ranges


def measure_pixel_ranges(split: Split) -> tuple[list[tuple[float, float]] | None, float]:
    """Return each channel's range in a spread of the images, and the fraction of them that are deeper than ordinary.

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
        return None, len(samples) / max(1, len(samples) + ordinary)
    ((channels, _),) = Counter(sample.shape[1] for sample in samples).most_common(1)
    values = np.concatenate([sample for sample in samples if sample.shape[1] == channels], dtype=np.float32)
    ranges = []
    for channel in values.T:
        low, high = (float(str(np.float32(end))) for end in range_in_use(channel))  # in as few digits as float32 needs
        ranges.append((low, high if low < high else low + max(1, abs(low))))
    return ranges, 1


def _gpu_micro_batch(config: Config, train: Split) -> int:
    """Return 1 unless every sample fills its crop, as padding would make the losses depend on the number of ranks."""
    data = config.data
    if data.crop is None:
        return 1
    needed = (max(data.crop),) * 2 if data.quarter_turns else data.crop
    shapes = np.unique(train.image_sizes(), axis=0).tolist()
    smallest = np.array([training_shape(shape, data, min(data.sizes), 1 / data.scale_jitter) for shape in shapes])
    if (smallest < needed).any():
        return 1
    return max(1, min(config.train.batch_size, _MICRO_BATCH_PIXELS // math.prod(data.crop)))


def _typical_scale(config: Config, train: Split) -> float:
    return float(f"{np.median(resize_factors(train.image_sizes(), config.data)):.4g}")


def _fit_to_objects(config: Config, train: Split) -> Config:
    """Fit the keys that follow from the objects' sizes and numbers, and from the way that the images face."""
    objects = ObjectLayout(train)
    no_up = cache(lambda: has_no_up(train, objects))
    symmetry = Symmetry(train)
    may_turn = cache(lambda flip: no_up() and _is_harmless(symmetry.turned_pair(flip), "turned"))
    # Recipes that leave the scale to `data.sizes` have bounded images, and count their objects in whole images.
    any_size = "data.scale" in config.auto or config.data.scale is not None
    rules: Rules = {
        "data.scale": lambda c: framing.fitted_scale(objects, c.data, no_up),
        "data.sizes": lambda c: framing.fitted_sizes(objects, c.data, may_be_large=any_size),
        "data.max_size": lambda c: framing.fitted_max_size(objects, max(c.data.sizes)),
        "data.crop": lambda c: framing.fitted_crop(objects, c.data),
        "data.object_crops": lambda c: framing.fitted_object_crops(objects, c.data),
        "data.crops_per_image": lambda c: framing.fitted_crops_per_image(objects, c.data),
        "data.flip": lambda _: _is_harmless(symmetry.mirrored_pair(), "mirrored"),
        "data.vertical_flip": lambda c: c.data.flip and may_turn(c.data.flip),
        "data.quarter_turns": lambda c: may_turn(c.data.flip),
        "data.rotation": lambda c: 45 * may_turn(c.data.flip),
        "test.size": lambda c: round(np.median(c.data.sizes)),
        "test.max_size": lambda c: framing.fitted_max_size(objects, c.test.size),
        "test.scale": lambda c: "trained" if c.data.scale else None,
        "test.tile": lambda c: framing.fitted_tile(objects, c.data),
        "model.backbone.token_stride": lambda c: _token_stride(c, train),
        "model.rpn.anchor_sizes": lambda c: _anchor_sizes(objects, c),
        "model.rpn.train_proposals": lambda c: _proposals(objects.busy(c.data, c.data.crop if any_size else None)),
        "model.rpn.test_proposals": lambda c: _proposals(_busy_tile(objects, c)),
        "test.max_instances": lambda c: min(_rounded_up(1 + 1.25 * _busy_tile(objects, c)), _MAX_PROPOSALS),
    }
    fitted = _fitted(config, rules)
    values = settings(fitted)
    words = " ".join(f"{key}={json.dumps(values[key], separators=(',', ':'))}" for key in rules if key in config.auto)
    busy = objects.busy(fitted.data)
    log.info("Fitted to %d objects, about %d in a busy image: %s", objects.counts.sum(), busy, words.replace('"', ""))
    return fitted


def _is_harmless(exchanged: tuple[str, str] | None, how: str) -> bool:
    """Return whether a flip or turn exchanges no classes. If it does, log them."""
    if exchanged:
        log.info("A %s `%s` looks like a `%s`, so training images are not %s.", how, *exchanged, how)
    return exchanged is None


def _token_stride(config: Config, train: Split) -> int:
    """Tokens lie 16 of the images' own pixels apart. Around tiny, sparse objects they need only tell the ground."""
    finest, coarsest = _TOKEN_STRIDES
    if config.data.crop and max(config.data.crop) < config.data.max_crop:
        return coarsest
    return int(np.clip(4 * round(finest * _typical_scale(config, train) / 4), finest, coarsest))


def _anchor_sizes(objects: ObjectLayout, config: Config) -> list[int] | tuple[float, ...]:
    boxes, rpn = objects.training_boxes(config.data), config.model.rpn
    return best_anchor_sizes(boxes, rpn.anchor_ratios) if len(boxes) else rpn.anchor_sizes


def _busy_tile(objects: ObjectLayout, config: Config) -> int:
    """Count the objects in a busy tile, or in a busy image where there are no tiles."""
    tile = config.test.tile
    return objects.busy(config.data, (tile, tile) if tile else None)


def _proposals(busy: int) -> int:
    """Return a cap on proposals. Several anchors fire on each object, and the cap applies before NMS too."""
    return min(_rounded_up(200 + 3 * busy), _MAX_PROPOSALS)


def _rounded_up(count: float) -> int:
    return 50 * math.ceil(count / 50)
