"""The content of `analysis.json`, and the paired bootstrap that compares two models by it.

It has PQ by object size, by score threshold and by image, and the confusion matrix.
Shapes: N images, C classes, R resamples.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from upsnet.data.split import Split
from upsnet.evaluation.metrics import class_names, mean_pq
from upsnet.evaluation.panoptic_quality import PQStat
from upsnet.evaluation.pictures import JudgedImage
from upsnet.evaluation.records import Record
from upsnet.evaluation.verdicts import confusion_matrix, stat_of

SIDES = (0, 8, 16, 32, 64, 128, 256)  # where the size bins begin: the root of an object's area, in pixels
RESAMPLES = 2000
CHUNK = 200  # resamples at a time
TAILS = (2.5, 97.5)  # percentiles


class Analysis:
    """Gathers the verdicts of a split. It holds some 40 bytes for each segment, and no pixels."""

    def __init__(self, split: Split) -> None:
        self._split, self._num_classes, self._num_stuff = split, len(split.categories), split.categories.num_stuff
        self.images: list[JudgedImage] = []
        self._by_threshold: dict[float | None, PQStat] = defaultdict(lambda: PQStat.empty(self._num_classes))
        self._threshold_images = 0

    def add(self, image: JudgedImage, by_threshold: dict[float | None, PQStat]) -> None:
        self.images.append(image)
        self._threshold_images += bool(by_threshold)
        for threshold, stat in by_threshold.items():
            self._by_threshold[threshold] += stat

    def as_record(self) -> Record:
        verdicts = np.concatenate([image.verdicts for image in self.images])
        return {
            "classes": class_names(self._split.categories),
            "confusion": confusion_matrix(verdicts, self._num_classes).tolist(),
            "by_size": self._by_size(verdicts[verdicts["class"] >= self._num_stuff]),
            "by_threshold": [
                {"threshold": threshold, **self._figures(stat)}
                for threshold, stat in sorted(self._by_threshold.items(), key=lambda item: item[0] or 0)
            ],
            "threshold_images": self._threshold_images,
            "images": [self._image_row(image) for image in self.images],
        }

    def _figures(self, stat: PQStat) -> Record:
        """Return PQ, and the counts of things."""
        pq = mean_pq(stat, self._split.categories)
        counts = {name: int(getattr(stat, name)[self._num_stuff :].sum()) for name in ("tp", "fp", "fn")}
        return {"pq": pq.all, "pq_things": pq.things, **counts}

    def _by_size(self, objects: np.ndarray) -> list[Record]:
        rows = []
        for least, limit in itertools.zip_longest(SIDES, SIDES[1:]):
            chosen = objects[(objects["area"] >= least**2) & (objects["area"] < (limit or np.inf) ** 2)]
            if len(chosen):
                rows.append({"from": least, "below": limit, **self._figures(stat_of(chosen, self._num_classes))})
        return rows

    def _image_row(self, image: JudgedImage) -> Record:
        """Return an image's figures, and `[class, IoU, TP, FP, FN]` for each class that it has."""
        info, stat = self._split.info(image.position), stat_of(image.verdicts, self._num_classes)
        sums = [
            [n, round(float(stat.iou[n]), 6), int(stat.tp[n]), int(stat.fp[n]), int(stat.fn[n])]
            for n in np.unique(image.verdicts["class"]).tolist()
        ]
        return {"id": info.id, "file_name": info.file_name, **self._figures(stat), "sums": sums}


class Interval(NamedTuple):
    """A difference in points of PQ, and the range that holds it in 95% of the resamples."""

    difference: float
    low: float
    high: float

    @property
    def is_clear(self) -> bool:
        return self.low > 0 or self.high < 0


def image_sums(images: Sequence[Record], num_classes: int) -> np.ndarray:
    """Return PQ's numerator and denominator, [N, 2, C], from the rows of `images` in `analysis.json`."""
    sums = np.zeros((len(images), 2, num_classes))
    for row, image in zip(sums, images, strict=True):
        for index, iou, tp, fp, fn in image["sums"]:
            row[:, index] = iou, tp + (fp + fn) / 2
    return sums


def paired_intervals(first: np.ndarray, second: np.ndarray, groups: Sequence[Sequence[int]]) -> list[Interval | None]:
    """Estimate the second model's mean PQ less the first's for each group of classes, from their `image_sums`.

    The images are drawn again with replacement, the same ones for both models. A group gets None if either model has
    no PQ for it, or if there is only one image.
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
    """Return PQ in percent, [R, groups], where `draws` [R, N] counts each image. Absent classes are left out."""
    iou, weight = np.tensordot(draws, sums, 1).transpose(1, 0, 2)
    present = weight > 0
    classes = present @ members
    return 100 * (iou / np.where(present, weight, 1)) @ members / np.where(classes > 0, classes, np.nan)
