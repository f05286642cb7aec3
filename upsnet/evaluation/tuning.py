"""Choosing the score thresholds and the stuff area limit that give the highest PQ.

The network runs once an image, and the panoptic head once for each of T thresholds that all classes share. PQ is a
mean over classes, and a class's PQ hardly depends on the others' thresholds, so that gives each class's curve. The L
area limits need no fusing, as a stuff segment that becomes void changes no other. Shapes: C classes.
"""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from upsnet.config import TestConfig
from upsnet.config.inference import TuneConfig
from upsnet.data.labels import Labelled
from upsnet.data.split import Split
from upsnet.evaluation.metrics import is_made_up
from upsnet.evaluation.panoptic_quality import Matching, PQStat, match_segments
from upsnet.evaluation.ranks import Alone, Later, Ranks, map_images
from upsnet.inference.predictor import Predictor, as_prediction
from upsnet.io.channels import to_rgb
from upsnet.structures.arrays import Size, nearest_pixels, to_numpy
from upsnet.structures.categories import Categories
from upsnet.structures.outputs import ModelOutput, Segmentation

THRESHOLDS = (0.15, 0.3, 0.45, 0.6, 0.75, 0.9)
AREA_LIMITS = (0, *(2**power for power in range(4, 21)))
PRIOR_MATCHES = 20  # a class with this many matches goes half the way from the common threshold to its own
COMMON_PRIOR_MATCHES = 50  # as many of all classes take the common threshold half the way from the untuned one
ENOUGH_OBJECTS = 100  # a sample with fewer may take twice the budget
IMAGE_PIXELS = 400 * 400  # what `tune.images` counts as one image
WINDOW_PIXELS = 1024 * 1024  # no image is cut to fewer
_SMOOTHING = 0.1  # the std of the Gaussian that smooths a curve over thresholds
_DECODING_COST = 1 / 16  # of a pixel of the file, against one that the network sees

Settings = dict[str, Any]  # by their dotted keys


class Trial(NamedTuple):
    """What one image shows."""

    stat: PQStat  # [T, L, C]
    matched_scores: list[float]  # of the things that match a label, at the lowest threshold
    stray_scores: list[float]  # and of those that lie where no thing is labelled


class Tuned(NamedTuple):
    settings: Settings
    images: int  # that were tuned on
    # The objects that score above the median of the labelled ones that were found: with a label, and with none.
    sure_labelled: int
    sure_unlabelled: int


def tune(predictor: Predictor, split: Split, config: TuneConfig, cluster: Ranks | None = None) -> Tuned:
    """Find the best settings on a bounded sample of a split's images.

    Every rank must call it, and gets the same result, whatever the number of ranks.
    """
    budget = config.images * IMAGE_PIXELS
    window = max(WINDOW_PIXELS, budget // max(1, len(split)))

    def try_image(index: int, truth: Labelled) -> Trial | Later[Trial]:
        part = _window(predictor, truth.ids.shape[0], truth.ids.shape[1], window, index)
        truth = truth._replace(image=np.ascontiguousarray(truth.image[part]), ids=truth.ids[part])
        return try_settings(predictor, predictor.forward(truth.image, min(THRESHOLDS)), truth, split.categories)

    trials, count, matched, strays = PQStat.empty(len(split.categories)), 0, list[float](), list[float]()
    for outcome in map_images(try_image, split, _sample(predictor, split, budget, window), cluster or Alone()):
        if isinstance(outcome, Trial):
            trials, count = trials + outcome.stat, count + 1
            matched += outcome.matched_scores
            strays += outcome.stray_scores
    settings = best_settings(trials, split.categories, predictor.test, config) if count else {}
    median = np.median(matched or 1)
    return Tuned(settings, count, *(int(np.sum(scores > median)) for scores in (matched, strays)))


def try_settings(predictor: Predictor, heads: ModelOutput, truth: Labelled, categories: Categories) -> Later[Trial]:
    """Fuse one image at each threshold, and have it scored at each area limit.

    `heads` must reach down to the lowest threshold. An image that the network saw shrunk is scored at that size, so
    that a large photo takes no longer.
    """
    original, seen = truth.ids.shape, predictor.input_size((truth.ids.shape[0], truth.ids.shape[1]))
    if math.prod(seen) < math.prod(original):
        grid = np.ix_(*map(nearest_pixels, original, seen))
        truth = truth._replace(image=truth.image[grid], ids=truth.ids[grid])
    test = predictor.test.model_copy(update={"stuff_area_limit": 0})
    segmentations = fuse_at_thresholds(predictor, heads, (truth.ids.shape[0], truth.ids.shape[1]), THRESHOLDS, test)
    return Later(partial(_score_limits, list(segmentations), truth, categories, math.prod(original) / truth.ids.size))


def _score_limits(segmentations: list[Segmentation], truth: Labelled, categories: Categories, shrunk: float) -> Trial:
    """Score T segmentations at each area limit. Each of their pixels stands for `shrunk` of the original image."""
    stats: list[np.ndarray] = []
    for found, matching in match_each(segmentations, truth, categories):
        assert found.stuff_areas is not None
        if not stats:
            matched = matching.matches.predicted[found.classes[matching.matches.predicted] >= categories.num_stuff]
            scores = found.scores[matched].tolist(), found.scores[matching.strays].tolist()
        areas = np.full(len(categories), np.inf)  # no limit holds for things
        areas[: categories.num_stuff] = found.stuff_areas * shrunk
        dropped = areas[matching.predicted_classes] < np.array(AREA_LIMITS)[:, None]
        _, firsts, of_limit = np.unique(dropped.sum(1), return_index=True, return_inverse=True)  # most drop the same
        stats.append(np.array([[*vars(matching.without(each).stat()).values()] for each in dropped[firsts]])[of_limit])
    return Trial(PQStat(*np.moveaxis(np.array(stats), 2, 0)), *scores)


def fuse_at_thresholds(
    predictor: Predictor, heads: ModelOutput, size: Size, thresholds: Iterable[float], test: TestConfig
) -> Iterator[Segmentation]:
    """Segment an image at each of some ordered score thresholds, without running the network again.

    Each threshold holds for all classes, and `heads` must reach down to the lowest. If no score lies between two
    thresholds, the same object is yielded again.
    """
    scores, last_count = to_numpy(heads.instances.scores), None
    for threshold in thresholds:
        if (count := int((scores > threshold).sum())) != last_count:
            settings = test.model_copy(update={"score_threshold": threshold, "class_thresholds": {}})
            found, last_count = predictor.fuse(heads, size, settings), count
        yield found


def match_each(
    segmentations: Iterable[Segmentation], truth: Labelled, categories: Categories
) -> Iterator[tuple[Segmentation, Matching]]:
    """Yield each of an image's segmentations with its matching against the labels. A repeated one is matched once."""
    image, last = to_rgb(truth.image), None
    for found in segmentations:
        if found is not last:
            matching, last = match_segments(truth, as_prediction(image, found, categories)), found
        yield found, matching


def best_settings(trials: PQStat, categories: Categories, test: TestConfig, config: TuneConfig) -> Settings:
    """Choose the settings that `config` asks for from the sum of `try_settings`, leaving out any without evidence.

    With N matches at the best common threshold p, and n of a class at its own best threshold t:

        common = untuned + (p - untuned) * N / (N + COMMON_PRIOR_MATCHES)
        own    = common  + (t - p) * n / (n + PRIOR_MATCHES), but never beyond t
    """
    stuff, things = slice(categories.num_stuff), slice(categories.num_stuff, None)
    labelled = (trials.tp + trials.fn)[0, 0]  # [C]
    pq = np.nan_to_num(trials.qualities()["pq"])  # [T, L, C]
    weighted = pq * labelled / (labelled + PRIOR_MATCHES)  # the PQ of a rare class is mostly noise
    counted = ~is_made_up(categories)  # the classes that PQ averages
    settings: Settings = {}
    if config.score_threshold and trials.tp[..., things].any():
        matches, peak = trials.tp[:, 0, things], _best_threshold(weighted[:, 0, counted].sum(1))  # [T, things]
        trust = _trust(peak, matches.sum(1), COMMON_PRIOR_MATCHES)
        common, own = round(test.score_threshold + (peak - test.score_threshold) * trust, 2), {}
        for category, curve, counts in zip(categories.members[things], pq[:, 0, things].T, matches.T, strict=True):
            best = _best_threshold(curve)
            moved = common + (best - peak) * _trust(best, counts, PRIOR_MATCHES)
            own[category.name] = round(min(max(moved, min(common, best)), max(common, best)), 2)
        own = {name: threshold for name, threshold in own.items() if threshold != common}
        settings = {"test.score_threshold": common, "test.class_thresholds": own | test.class_thresholds}
    if config.stuff_area_limit and trials.tp[..., stuff].any():
        nearest = np.abs(np.array(THRESHOLDS) - settings.get("test.score_threshold", test.score_threshold)).argmin()
        # If the background is the only stuff, the limit cannot change PQ, and may as well suit the background.
        judges = counted[stuff] | ~counted[stuff].any()
        curve = np.pad((weighted[nearest, :, stuff] * judges).sum(1), 1, mode="edge")
        smoothed = curve[:-2] + 2 * curve[1:-1] + curve[2:]
        best_limits = np.compress(np.isclose(smoothed, smoothed.max()), AREA_LIMITS).tolist()
        settings["test.stuff_area_limit"] = min(best_limits, key=lambda limit: abs(limit - test.stuff_area_limit))
    return settings


def sampling_order(split: Split) -> np.ndarray:
    """Return the split's positions, shuffled by the images' names, so that adding images keeps the others' order."""
    hashes = np.concatenate([part.index.images["name_hash"][part.rows] for part in split.parts])
    return np.argsort(hashes, kind="stable")[::-1]


def _best_threshold(curve: np.ndarray) -> float:
    """Return the peak of a curve [T] to a hundredth. Smoothing finds the middle of a plateau, and ignores a spike."""
    candidates = np.arange(round(100 * min(THRESHOLDS)), round(100 * max(THRESHOLDS)) + 1) / 100
    kernel = np.exp(-0.5 * ((candidates[:, None] - THRESHOLDS) / _SMOOTHING) ** 2)
    smoothed = (kernel @ curve / kernel.sum(1)).round(9)
    peak = candidates[smoothed == smoothed.max()]
    return float(peak[len(peak) // 2])


def _trust(threshold: float, matches: np.ndarray, prior: int) -> float:
    """Return how far to move towards a threshold, from 0 to 1, given the number of matches at each, [T]."""
    count = float(np.interp(threshold, THRESHOLDS, matches))
    return count / (count + prior)


def _sample(predictor: Predictor, split: Split, budget: int, window: int) -> list[int]:
    """Choose as many images as fit a budget of pixels, and at least one. Those that have objects come first."""
    table, sizes = split.segment_table(), split.image_sizes()
    counts = np.bincount(table.image[table.is_object], minlength=len(split))
    chosen: list[int] = []
    spent = objects = 0.0
    for index in sorted(sampling_order(split).tolist(), key=lambda index: not counts[index]):
        height, width = sizes[index].tolist()
        rows, columns = _window(predictor, height, width, window, index)
        part = rows.stop - rows.start, columns.stop - columns.start
        spent += max(IMAGE_PIXELS, math.prod(predictor.input_size(part)), height * width * _DECODING_COST)
        if chosen and spent > budget * (2 if counts[index] and objects < ENOUGH_OBJECTS else 1):
            break
        chosen.append(index)
        objects += counts[index] * math.prod(part) / (height * width)
    return chosen


def _window(predictor: Predictor, height: int, width: int, pixels: int, number: int) -> tuple[slice, slice]:
    """Choose the part of an image to use, so that the network sees about `pixels` at most.

    It is less than the whole image only under `test.scale`, because `test.size` would enlarge a part.
    """
    seen = math.prod(predictor.input_size((height, width)))
    fraction = 1 if predictor.test.resize_factor is None else min(1, math.sqrt(pixels / seen))
    rows, columns = math.ceil(height * fraction), math.ceil(width * fraction)
    top, left = np.random.default_rng(number).integers([height - rows + 1, width - columns + 1]).tolist()
    return slice(top, top + rows), slice(left, left + columns)
