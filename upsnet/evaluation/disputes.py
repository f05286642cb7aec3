"""Ranking the labels whose class a model disputes.

The model looks at each labelled segment: its box head at the box, and its semantic head at the pixels. Those
opinions alone rank poorly, because a model doubts every label of a class that it has learnt badly. So a linear
classifier is fitted on top, from the opinions and the segment's shape to the labels themselves. A label is then
disputed when it is unlike the others of its class, and like those of another.

Shapes: N segments, F features, K candidate classes.
"""

import logging
import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np
import torch

from upsnet.console import progress
from upsnet.data.labels import Labelled
from upsnet.data.split import Split
from upsnet.evaluation.ranks import Alone, Skipped, map_images
from upsnet.inference.predictor import Predictor
from upsnet.structures.categories import VOID, Categories
from upsnet.structures.regions import Regions

log = logging.getLogger(__name__)

IMAGES_PER_FIT = 5000  # a larger split is ranked in interleaved parts, which bounds the memory
LABEL_NOISE = 0.01  # the fraction of labels that the fit expects to be wrong, and so does not bend to
RIDGE = 1.0  # holds the fit to the model's own opinion where labels are few
FIT_STEPS = 60
_FLOOR = 1e-6  # under probabilities, before their logarithm


class Dispute(NamedTuple):
    log_odds: float  # against the label
    image: int  # in the split
    segment: int  # in the image's id map
    label: int  # the class that it has
    suggestion: int  # the likeliest other class, or VOID for no object at all


class Opinions(NamedTuple):
    """The model's outputs on N labelled segments."""

    image: np.ndarray  # [N]
    segment: np.ndarray  # [N]
    label: np.ndarray  # [N]
    of_box: np.ndarray  # float32 [N, 1 + things]: the box head's probabilities, background first
    of_pixels: np.ndarray  # float32 [N, classes]: the semantic head's, averaged over the segment
    shape: np.ndarray  # float32 [N, 4]


def find_disputes(predictor: Predictor, split: Split, count: int) -> tuple[list[Dispute], int]:
    """Return the `count` most disputed labels of a split, the worst first, and how many labels were ranked."""
    disputes, labels, parts = list[Dispute](), 0, math.ceil(len(split) / IMAGES_PER_FIT)
    with progress(len(split), f"Looking at the labels of {split.name}") as bar:
        for part in range(parts):
            seen = []
            for outcome in map_images(partial(ask_model, predictor), split, range(part, len(split), parts), Alone()):
                if isinstance(outcome, Skipped):
                    log.warning("%s Its labels are not ranked.", outcome.reason)
                elif outcome is not None:
                    seen.append(outcome)
                bar.advance()
            if seen:
                ranked = list(rank(Opinions(*map(np.concatenate, zip(*seen, strict=True))), split.categories))
                disputes, labels = sorted(disputes + ranked, reverse=True)[:count], labels + len(ranked)
    return disputes, labels


def ask_model(predictor: Predictor, index: int, truth: Labelled) -> Opinions | None:
    """Return the model's opinions on an image's segments other than crowds, or None if it has no such segment."""
    regions = Regions(truth.ids)
    chosen = np.append(False, ~truth.crowd)[regions.values]
    if not chosen.any():
        return None
    segments, boxes, areas = regions.values[chosen], regions.boxes[chosen], regions.areas[chosen]
    of_box, logits = predictor.classify(truth.image, boxes)
    odds = np.exp(logits - logits.max(0))
    of_pixels = _segment_means(odds / odds.sum(0), truth.ids, segments, boxes)
    width, height = (boxes[:, 2:] - boxes[:, :2]).T
    level = (boxes[:, 1] + boxes[:, 3]) / 2 / truth.ids.shape[0]
    shape = np.stack([np.log(areas), np.log(width / height), areas / (width * height), level], 1).astype(np.float32)
    labels = truth.classes[segments - 1]
    return Opinions(np.full(len(labels), index), segments, labels, of_box, of_pixels, shape)


def _segment_means(coarse: np.ndarray, ids: np.ndarray, segments: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Average a [K, h, w] map that spans the image over each segment, giving [N, K], without enlarging the map."""
    scale = np.array([coarse.shape[2] / ids.shape[1], coarse.shape[1] / ids.shape[0]])
    means = []
    for segment, box in zip(segments, boxes, strict=True):
        start, stop = np.floor(box[:2] * scale).astype(int), np.ceil(box[2:] * scale - 1e-6).astype(int)
        (x1, y1), (x2, y2) = np.floor(start / scale).astype(int), np.ceil(stop / scale).astype(int)
        mask = (ids[y1:y2, x1:x2] == segment).astype(np.float32)
        weights = cv2.resize(mask, (stop - start).tolist(), interpolation=cv2.INTER_AREA) + np.float32(_FLOOR)
        means.append(np.tensordot(coarse[:, start[1] : stop[1], start[0] : stop[0]], weights / weights.sum()))
    return np.stack(means)


def rank(opinions: Opinions, categories: Categories) -> Iterator[Dispute]:
    """Judge each thing among the thing classes, and each stuff among the stuff classes.

    Where there is one thing class, the only other choice is that no object is there. A lone stuff class has none.
    """
    of_box, of_pixels = (np.log(values + _FLOOR) for values in (opinions.of_box, opinions.of_pixels))
    features, stuff = np.hstack([of_box, of_pixels, opinions.shape]), categories.num_stuff
    is_thing = opinions.label >= stuff
    for rows, first, prior in ((is_thing, stuff, of_box[:, 1:]), (~is_thing, 0, of_pixels[:, :stuff])):
        labels = opinions.label[rows] - first
        if len(labels) and prior.shape[1] > 1:
            logits = _fit(features[rows], prior[rows], labels)
            own = logits[np.arange(len(labels)), labels]
            logits[np.arange(len(labels)), labels] = -np.inf
            log_odds, suggestions = np.logaddexp.reduce(logits, 1) - own, first + logits.argmax(1)
        elif len(labels) and rows is is_thing:
            log_odds, suggestions = of_box[rows, 0] - of_box[rows, 1], np.full(len(labels), VOID)
        else:
            continue
        columns = (log_odds, opinions.image[rows], opinions.segment[rows], opinions.label[rows], suggestions)
        yield from map(Dispute, *(column.tolist() for column in columns))


@torch.inference_mode(False)
@torch.enable_grad()
def _fit(features: np.ndarray, prior: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Fit a linear function of [N, F] features to the labels, added to the logits `prior`. Returns the sum [N, K]."""
    standard = (features - features.mean(0)) / (features.std(0) + _FLOOR)
    inputs = torch.tensor(np.hstack([standard, np.ones((len(labels), 1))]), dtype=torch.float32)
    offsets, targets = torch.tensor(prior, dtype=torch.float32), torch.tensor(labels)[:, None]
    weights = torch.zeros(inputs.shape[1], prior.shape[1], dtype=torch.float32, requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=FIT_STEPS, history_size=20, line_search_fn="strong_wolfe")

    def objective() -> torch.Tensor:
        optimizer.zero_grad()
        right = (offsets + inputs @ weights).softmax(1).gather(1, targets)
        likelihood = (1 - LABEL_NOISE) * right + LABEL_NOISE / prior.shape[1]
        loss = (RIDGE * weights.square().sum() - likelihood.log().sum()) / len(labels)
        loss.backward()
        return loss

    optimizer.step(objective)
    return (offsets + inputs @ weights.detach()).numpy()
