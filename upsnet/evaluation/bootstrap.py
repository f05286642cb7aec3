"""How much of a difference in PQ between two models is owed to the choice of validation images.

The images are drawn again with replacement, the same ones for both models, and PQ is worked out from their sums.
Shapes: N images, C classes, R resamples.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from upsnet.evaluation.records import Record

RESAMPLES = 2000
CHUNK = 200  # resamples at a time
TAILS = (2.5, 97.5)  # percentiles


class Interval(NamedTuple):
    """A difference in points of PQ, and the range that holds it in 95% of the resamples."""

    difference: float
    low: float
    high: float

    @property
    def is_clear(self) -> bool:
        return self.low > 0 or self.high < 0


def image_sums(images: Sequence[Record], num_classes: int) -> np.ndarray:
    """PQ's numerator and denominator, [N, 2, C], from the rows of `images` in `analysis.json`."""
    sums = np.zeros((len(images), 2, num_classes))
    for row, image in zip(sums, images, strict=True):
        for index, iou, tp, fp, fn in image["sums"]:
            row[:, index] = iou, tp + (fp + fn) / 2
    return sums


def paired_intervals(first: np.ndarray, second: np.ndarray, groups: Sequence[Sequence[int]]) -> list[Interval | None]:
    """For each group of classes, the second model's mean PQ less the first's. The sums are of the same images.

    A group has no interval if either model has no PQ for it, or if there is one image alone.
    """
    count, random = len(first), np.random.default_rng(0)
    members = np.array([np.isin(np.arange(first.shape[2]), group) for group in groups], float).T  # [C, groups]

    def differences(draws: np.ndarray) -> np.ndarray:
        return _group_pq(draws, second, members) - _group_pq(draws, first, members)

    chunks = (random.multinomial(count, np.full(count, 1 / count), CHUNK) for _ in range(RESAMPLES // CHUNK))
    resampled = np.concatenate([differences(draws.astype(float)) for draws in chunks])
    return [
        None if np.isnan(whole) or count < 2 else Interval(whole, *np.nanpercentile(column, TAILS).tolist())
        for whole, column in zip(differences(np.ones((1, count)))[0].tolist(), resampled.T, strict=True)
    ]


def _group_pq(draws: np.ndarray, sums: np.ndarray, members: np.ndarray) -> np.ndarray:
    """PQ in percent, [R, groups], where `draws` [R, N] counts each image. As in PQ, absent classes are left out."""
    iou, weight = np.tensordot(draws, sums, 1).transpose(1, 0, 2)
    present = weight > 0
    classes = present @ members
    return 100 * (iou / np.where(present, weight, 1)) @ members / np.where(classes > 0, classes, np.nan)
