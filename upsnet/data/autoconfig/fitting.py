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
from upsnet.data.autoconfig.object_shapes import ObjectShapes
from upsnet.data.autoconfig.orientation import has_no_up
from upsnet.data.autoconfig.symmetry import Symmetry
from upsnet.data.dataset.decoded import training_shape
from upsnet.data.depths import check_one_depth
from upsnet.data.records import spread
from upsnet.data.split import Split
from upsnet.io.channels import UnreadableImage, is_ordinary, range_in_use
from upsnet.io.images import read_pixels
from upsnet.structures.arrays import padded_size

log = logging.getLogger(__name__)

MUCH_UNLABELLED = 0.15  # of the pixels

_MEASURED_IMAGES, _MEASURED_PIXELS = 32, 50_000  # that pixel ranges are taken from; the second is per image
_MAX_PROPOSALS = 10_000
_MAX_WORKERS = 4
_LEAST_SIZE_MULTIPLE = 32  # every model pads its images to a multiple of this
_MICRO_BATCH_PIXELS = 800 * 1333  # as in one image of the paper's COCO recipe
_TOKEN_STRIDES = (16, 32)
_USUAL_NMS, _LENIENT_NMS, _OFTEN_ALIKE = 0.5, 0.75, 0.04
_MASK_GRIDS, _POINTS_ACROSS = (32, 128), 12

# For each key, its value under a config in which the earlier keys have theirs.
Rules = dict[str, Callable[[Config], Any]]


def fit_to_data(config: Config, train: Split, on_gpu: bool = False) -> Config:
    """Return the config with a value for each key that was given as `auto`."""
    shapes = cache(lambda: ObjectShapes.measure(train))
    config = _fitted(
        config,
        {
            "data.workers": lambda _: min(_MAX_WORKERS, max(2, torch.get_num_threads())) if on_gpu else 0,
            "model.pixel_ranges": lambda _: _pixel_ranges(train),
            "model.learn_unlabelled": lambda _: _learns_unlabelled(train),
            "test.keep_overlaps": lambda _: _keeps_overlaps(train, shapes),
            "train.sample_reuse": lambda c: 2 if _has_frozen_backbone(c) else 1,
        },
    )
    if not (config.model.learn_unlabelled or train.is_partial) and (
        advice := unlabelled_advice(train.unlabelled_fraction)
    ):
        log.warning("%s", advice)
    last: Rules = {
        "train.images_per_pass": lambda c: _gpu_micro_batch(c, train) if on_gpu else 1,
        "test.trained_scale": lambda c: _typical_scale(c, train),
    }
    if config.auto - last.keys():
        config = _fit_to_objects(config, train, shapes)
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
    learns = not split.is_partial and split.unlabelled_fraction >= MUCH_UNLABELLED
    if learns:
        percent = f"{split.unlabelled_fraction:.0%}"
        log.info(
            "%s of the pixels have no label, so the model learns them as void: model.learn_unlabelled=true", percent
        )
    return learns


def _keeps_overlaps(split: Split, shapes: Callable[[], ObjectShapes]) -> bool:
    keeps = not all(part.index.has_label_images for part in split.parts) and shapes().overlap_often
    if keeps:
        log.info("Objects overlap in the labels, so predicted ones may too: test.keep_overlaps=true")
    return keeps


def _has_frozen_backbone(config: Config) -> bool:
    """Plain DINOv2 always learns its finer maps, and any backbone its first layer for more than three channels."""
    backbone = config.model.backbone
    return backbone.frozen_stages == 5 and backbone.name != "dinov2" and config.model.image_channels <= 3


def _pixel_ranges(split: Split) -> list[tuple[float, float]] | None:
    if (ranges := measure_pixel_ranges(split)) is None:
        check_one_depth(split)
    else:
        setting = ",".join(f"[{low},{high}]" for low, high in ranges)
        log.info("Fitted to images of %d channel(s): model.pixel_ranges=[%s]", len(ranges), setting)
    return ranges


def measure_pixel_ranges(split: Split) -> list[tuple[float, float]] | None:
    """Return each channel's range in a spread of the images, or None if any of them is ordinary."""
    samples = []
    for index in spread(range(len(split)), _MEASURED_IMAGES):
        try:
            pixels = read_pixels(split.info(index).path)
        except UnreadableImage:  # training names and counts it
            continue
        if is_ordinary(pixels):
            return None
        rows = pixels.reshape(-1, pixels.shape[2])
        samples.append(rows[np.random.default_rng(index).integers(len(rows), size=_MEASURED_PIXELS)])
    if not samples:
        return None
    ((channels, _),) = Counter(sample.shape[1] for sample in samples).most_common(1)
    values = np.concatenate([sample for sample in samples if sample.shape[1] == channels], dtype=np.float32)
    ranges = []
    for channel in values.T:
        low, high = (float(str(np.float32(end))) for end in range_in_use(channel))  # in as few digits as float32 needs
        ranges.append((low, high if low < high else low + max(1, abs(low))))
    return ranges


def _gpu_micro_batch(config: Config, train: Split) -> int:
    """Return 1 unless every sample is padded to one size, or the losses would depend on the number of ranks."""
    data = config.data
    if data.crop is None:
        return 1
    needed = (max(data.crop),) * 2 if data.quarter_turns else data.crop
    shapes = np.unique(train.image_sizes(), axis=0).tolist()
    smallest = np.array([training_shape(shape, data, min(data.sizes), 1 / data.scale_jitter) for shape in shapes])
    if any(np.less(padded_size(shape, _LEAST_SIZE_MULTIPLE), needed).any() for shape in smallest):
        return 1
    return max(1, min(config.train.batch_size, _MICRO_BATCH_PIXELS // math.prod(data.crop)))


def _typical_scale(config: Config, train: Split) -> float:
    return float(f"{np.median(resize_factors(train.image_sizes(), config.data)):.4g}")


def _fit_to_objects(config: Config, train: Split, shapes: Callable[[], ObjectShapes]) -> Config:
    """Fit the keys that follow from the objects' sizes, shapes and numbers, and from the way that the images face."""
    objects = ObjectLayout(train)
    no_up = cache(lambda: has_no_up(train, objects))
    symmetry = Symmetry(train)
    may_turn = cache(lambda flip: no_up() and _is_harmless(symmetry.turned_pair(flip), "turned"))
    # Recipes that leave the scale to `data.sizes` have bounded images, and count their objects in whole images.
    any_size = "data.scale" in config.auto or config.data.scale is not None
    rules: Rules = {
        "data.scale": lambda c: framing.fitted_scale(objects, shapes(), c.data, no_up),
        "data.sizes": lambda c: framing.fitted_sizes(objects, shapes(), c.data, may_be_large=any_size),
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
        "model.backbone.token_stride": lambda c: _token_stride(c, train, objects, shapes()),
        "model.mask_head.grid": lambda c: _mask_grid(objects, shapes(), c),
        "model.rpn.anchor_sizes": lambda c: _anchor_sizes(objects, c),
        "model.rpn.train_proposals": lambda c: _proposals(objects.busy(c.data, c.data.crop if any_size else None)),
        "model.rpn.test_proposals": lambda c: _proposals(_busy_tile(objects, c)),
        "test.nms_threshold": lambda c: _nms_threshold(objects, c),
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


def _token_stride(config: Config, train: Split, objects: ObjectLayout, shapes: ObjectShapes) -> int:
    """Tokens lie 16 of the images' own pixels apart. Around tiny, sparse objects they need only tell the ground.

    Nor does an image get more of them for being kept large because its objects are thin.
    """
    finest, coarsest = _TOKEN_STRIDES
    if config.data.crop and max(config.data.crop) < config.data.max_crop:
        return coarsest
    factor = max(_typical_scale(config, train), framing.enlargement_for_thinness(objects, shapes, config.data))
    return int(np.clip(4 * round(finest * factor / 4), finest, coarsest))


def _mask_grid(objects: ObjectLayout, shapes: ObjectShapes, config: Config) -> int:
    """Return enough points for nearly all objects: several across their thickness, but about one to a pixel at most."""
    if not len(shapes.image):
        return config.model.mask_head.grid
    factors = resize_factors(objects.shapes, config.data)[shapes.image]
    wanted = np.minimum(_POINTS_ACROSS * shapes.extent / shapes.thickness, factors * shapes.extent)
    return int(np.clip(16 * round(np.percentile(wanted, 90) / 16), *_MASK_GRIDS))


def _nms_threshold(objects: ObjectLayout, config: Config) -> float:
    """Where objects have like boxes, let more boxes through, if the mask head can tell its duplicates."""
    is_needed = objects.fraction_in_like_boxes(_USUAL_NMS - 0.1) > _OFTEN_ALIKE  # detected boxes are not exact
    return _LENIENT_NMS if is_needed and config.model.mask_head.kind == "dynamic" else _USUAL_NMS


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
