"""From the scores of single images to the content of `metrics.json`."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from upsnet.data.labels import Labelled
from upsnet.evaluation.average_precision import KINDS, THRESHOLDS, Matches, precision
from upsnet.evaluation.panoptic_quality import Matching, PQStat, count_pairs
from upsnet.evaluation.table import CAUSES
from upsnet.evaluation.verdicts import points_lost
from upsnet.inference.coco_format import Record
from upsnet.structures.categories import Categories
from upsnet.visualization.colors import class_colors

AREAS = ("labelled_area", "predicted_area", "predicted_on_unlabelled")  # the rows of `class_areas`

Metrics = dict[str, Any]


@dataclass(frozen=True)
class Scores:
    """One image's part of each metric."""

    tally: PQStat
    verdicts: np.ndarray  # from `judge`
    areas: np.ndarray  # from `class_areas`
    unlabelled: tuple[int, int]  # the pixels without a label, and all pixels
    semantic: np.ndarray  # from `semantic_overlap`
    matches: Matches  # for AP
    by_threshold: dict[float | None, PQStat]  # from `tally_thresholds`; empty for an image that they are not tried on


def class_areas(matching: Matching) -> np.ndarray:
    """The pixels of each class that are labelled, predicted, and predicted where there is no label: int64 [3, C]."""
    columns = [
        (matching.true_classes, matching.true_area),
        (matching.predicted_classes, matching.predicted_area),
        (matching.predicted_classes, matching.on_void),
    ]
    return np.stack([np.bincount(*column, minlength=matching.num_classes) for column in columns]).astype(np.int64)


def semantic_overlap(truth: Labelled, semantic: np.ndarray, num_classes: int) -> np.ndarray:
    """Intersection and union of each class over the labelled pixels: int64 [2, C]."""
    ids, predicted, pixels = count_pairs(truth.ids, semantic)
    confusion = np.zeros((num_classes, num_classes), np.int64)
    np.add.at(confusion, (truth.classes[ids[ids > 0] - 1], predicted[ids > 0]), pixels[ids > 0])
    return np.stack([confusion.diagonal(), confusion.sum(0) + confusion.sum(1) - confusion.diagonal()])


def mean_percent(fractions: np.ndarray) -> float | None:
    """The mean of what is not NaN, in percent; None if that is nothing."""
    known = fractions[~np.isnan(fractions)]
    return round(100 * float(known.mean()), 4) if known.size else None


def class_names(categories: Categories) -> list[str]:
    """The classes' names, with the id added to any that is not unique."""
    uses = Counter(category.name for category in categories)
    return [c.name if uses[c.name] == 1 else f"{c.name} ({c.id})" for c in categories]


class Totals:
    """Adds up the scores of a split's images."""

    def __init__(self, categories: Categories) -> None:
        self._categories = categories
        self._tally = PQStat.empty(len(categories))
        self._lost = np.zeros((len(categories), len(CAUSES)))
        self._areas = np.zeros((len(AREAS), len(categories)), np.int64)
        self._unlabelled = np.zeros(2, np.int64)
        self._semantic = np.zeros((2, len(categories)), np.int64)
        self._matches: dict[tuple[str, int], list[Record]] = defaultdict(list)

    def add(self, scores: Scores) -> None:
        self._tally += scores.tally
        self._lost += points_lost(scores.verdicts, len(self._categories))
        self._areas += scores.areas
        self._unlabelled += scores.unlabelled
        self._semantic += scores.semantic
        for key, matches in scores.matches.items():
            self._matches[key].append(matches)

    def metrics(self) -> Metrics:
        """Every figure in percent, or None where nothing was there to score."""
        qualities, precisions = self._tally.qualities(), self._precisions()
        iou = self._semantic[0] / np.where(self._semantic[1] > 0, self._semantic[1], np.nan)
        stuff, (unlabelled, pixels) = self._categories.num_stuff, self._unlabelled.tolist()
        groups = {"": slice(None), "_things": slice(stuff, None), "_stuff": slice(stuff)}
        return {
            **{
                name + group: mean_percent(qualities[name][part])
                for group, part in groups.items()
                for name in qualities
            },
            **{name: mean_percent(values) for name, values in precisions.items()},
            **{f"miou{group}": mean_percent(iou[part]) for group, part in groups.items()},
            "unlabelled": round(100 * unlabelled / pixels, 4) if pixels else None,
            "per_class": self._per_class({**qualities, **precisions, "iou": iou}),
        }

    def _precisions(self) -> dict[str, np.ndarray]:
        columns = {}
        for kind in KINDS:
            table = np.stack([precision(self._matches[kind, index]) for index in range(len(self._categories))])
            columns[f"{kind}_ap"] = table.mean(1)
            for threshold in (50, 75):
                columns[f"{kind}_ap{threshold}"] = table[:, np.isclose(THRESHOLDS, threshold / 100)][:, 0]
        return columns

    def _per_class(self, columns: dict[str, np.ndarray]) -> dict[str, Record]:
        names, weights = class_names(self._categories), self._tally.weights()
        lost = (100 * self._lost / weights[:, None]).tolist()
        return {
            names[n]: {
                "id": category.id,
                "isthing": category.isthing,
                "color": list(class_colors(self._categories)[n]),
                **{name: mean_percent(values[n : n + 1]) for name, values in columns.items()},
                **{name: int(getattr(self._tally, name)[n]) for name in ("tp", "fp", "fn")},
                "lost": None if np.isnan(weights[n]) else dict(zip(CAUSES, lost[n], strict=True)),
                **dict(zip(AREAS, self._areas[:, n].tolist(), strict=True)),
            }
            for n, category in enumerate(self._categories)
        }
