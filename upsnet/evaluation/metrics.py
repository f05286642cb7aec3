"""From the scores of single images to the content of `metrics.json`."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from upsnet.data.splits import Labelled
from upsnet.evaluation.average_precision import KINDS, THRESHOLDS, Matches, precision
from upsnet.evaluation.panoptic_quality import Tally, count_pairs
from upsnet.inference.coco_format import Record
from upsnet.inference.drawing import class_color
from upsnet.structures import Categories

Metrics = dict[str, Any]


@dataclass(frozen=True)
class Scores:
    """One image's part of each metric."""

    tally: Tally
    pixels: np.ndarray | None = None  # from `semantic_overlap`
    matches: Matches = field(default_factory=dict)


def semantic_overlap(truth: Labelled, semantic: np.ndarray, num_classes: int) -> np.ndarray:
    """Intersection and union of each class over the labelled pixels: int64 [2, C]."""
    by_segment = count_pairs(truth.ids, semantic, (len(truth.classes) + 1, num_classes))[1:]
    confusion = np.zeros((num_classes, num_classes), np.int64)
    np.add.at(confusion, truth.classes, by_segment)
    return np.stack([confusion.diagonal(), confusion.sum(0) + confusion.sum(1) - confusion.diagonal()])


def mean_percent(fractions: np.ndarray) -> float | None:
    """The mean of what is not NaN, in percent; None if that is nothing."""
    known = fractions[~np.isnan(fractions)]
    return round(100 * float(known.mean()), 4) if known.size else None


class Totals:
    def __init__(self, categories: Categories) -> None:
        self._categories = categories
        self._tally = Tally.empty(len(categories))
        self._pixels = np.zeros((2, len(categories)), np.int64)
        self._matches: dict[tuple[str, int], list[Record]] = defaultdict(list)

    def add(self, scores: Scores) -> None:
        self._tally += scores.tally
        if scores.pixels is not None:
            self._pixels += scores.pixels
        for key, matches in scores.matches.items():
            self._matches[key].append(matches)

    def metrics(self) -> Metrics:
        """Every figure in percent, or None where nothing was there to score."""
        qualities, precisions = self._tally.qualities(), self._precisions()
        iou = self._pixels[0] / np.where(self._pixels[1] > 0, self._pixels[1], np.nan)
        stuff = self._categories.num_stuff
        groups = {"": slice(None), "_things": slice(stuff, None), "_stuff": slice(stuff)}
        return {
            **{
                name + group: mean_percent(qualities[name][part])
                for group, part in groups.items()
                for name in qualities
            },
            **{name: mean_percent(values) for name, values in precisions.items()},
            **{f"miou{group}": mean_percent(iou[part]) for group, part in groups.items()},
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
        uses = Counter(category.name for category in self._categories)
        return {
            category.name if uses[category.name] == 1 else f"{category.name} ({category.id})": {
                "id": category.id,
                "isthing": category.isthing,
                "color": list(class_color(self._categories, n)),
                **{name: mean_percent(values[n : n + 1]) for name, values in columns.items()},
                **{name: int(getattr(self._tally, name)[n]) for name in ("tp", "fp", "fn")},
            }
            for n, category in enumerate(self._categories)
        }
