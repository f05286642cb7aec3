"""The scores of single images, their totals in `metrics.json`, and those totals as rows of a table.

Shapes: C classes.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from upsnet.data.labels import Labelled
from upsnet.evaluation.average_precision import KINDS, THRESHOLDS, Matches, precision
from upsnet.evaluation.panoptic_quality import Matching, PQStat, count_pairs
from upsnet.evaluation.records import Record
from upsnet.evaluation.verdicts import CAUSES, points_lost
from upsnet.structures.categories import Categories
from upsnet.visualization.colors import class_colors

AREAS = ("labelled_area", "predicted_area", "predicted_on_unlabelled")  # the rows of `class_areas`
COLUMNS = {"pq": "PQ", "sq": "SQ", "rq": "RQ", "iou": "IoU", "box_ap": "box AP", "mask_ap": "mask AP"}  # of a table
_MADE_UP = ("background", False, (60, 60, 60))  # the name, `isthing` and colour that `data.classes` gives it


class Means(NamedTuple):
    """A figure in percent, averaged over all classes, things and stuff. Each is None if nothing was there to score."""

    all: float | None
    things: float | None
    stuff: float | None


@dataclass(frozen=True)
class Scores:
    """What one image adds to each metric."""

    stat: PQStat
    verdicts: np.ndarray  # from `judge`
    areas: np.ndarray  # from `class_areas`
    unlabelled: tuple[int, int]  # the pixels without a label, and all pixels
    semantic: np.ndarray  # from `semantic_overlap`
    matches: Matches  # for AP
    by_threshold: dict[float | None, PQStat]  # at other score thresholds; empty where those are not tried


def class_areas(matching: Matching) -> np.ndarray:
    """Count each class's pixels that are labelled, predicted, and predicted where there is no label: int64 [3, C]."""
    columns = [
        (matching.true_classes, matching.true_area),
        (matching.predicted_classes, matching.predicted_area),
        (matching.predicted_classes, matching.on_void),
    ]
    return np.stack([np.bincount(*column, minlength=matching.num_classes) for column in columns]).astype(np.int64)


def semantic_overlap(truth: Labelled, semantic: np.ndarray, num_classes: int) -> np.ndarray:
    """Return each class's intersection and union, int64 [2, C], for an [H, W] map of classes. Void is left out."""
    ids, predicted, pixels = count_pairs(truth.ids, semantic)
    confusion = np.zeros((num_classes, num_classes), np.int64)
    np.add.at(confusion, (truth.classes[ids[ids > 0] - 1], predicted[ids > 0]), pixels[ids > 0])
    overlap = np.stack([confusion.diagonal(), confusion.sum(0) + confusion.sum(1) - confusion.diagonal()])
    return overlap * ~np.isin(np.arange(num_classes), truth.boxed)


def mean_percent(fractions: np.ndarray) -> float | None:
    """Return the mean of the values that are not NaN, in percent, or None if there are none."""
    known = fractions[~np.isnan(fractions)]
    return round(100 * float(known.mean()), 4) if known.size else None


def is_made_up(categories: Categories) -> np.ndarray:
    """Return bool [C], which marks the background that is added to take unlabelled pixels.

    A class of that name in the user's own labels is not marked.
    """
    return np.array([(c.name, c.isthing, c.color) == _MADE_UP for c in categories])


def group_means(fractions: np.ndarray, categories: Categories) -> Means:
    """Average a figure that each class has, [C], over the user's classes.

    A made-up background is most of each image and easy, so it would lift the mean of a model that finds nothing.
    """
    own, stuff = np.where(is_made_up(categories), np.nan, fractions), categories.num_stuff
    return Means(mean_percent(own), mean_percent(own[stuff:]), mean_percent(own[:stuff]))


def mean_pq(stat: PQStat, categories: Categories) -> Means:
    return group_means(stat.qualities()["pq"], categories)


def class_names(categories: Categories) -> list[str]:
    """Return the classes' names, with the id added to any that is not unique."""
    uses = Counter(category.name for category in categories)
    return [c.name if uses[c.name] == 1 else f"{c.name} ({c.id})" for c in categories]


class Totals:
    """Adds up the scores of a split's images."""

    def __init__(self, categories: Categories) -> None:
        self._categories = categories
        self._stat = PQStat.empty(len(categories))
        self._lost = np.zeros((len(categories), len(CAUSES)))
        self._areas = np.zeros((len(AREAS), len(categories)), np.int64)
        self._unlabelled = np.zeros(2, np.int64)
        self._semantic = np.zeros((2, len(categories)), np.int64)
        self._matches: dict[tuple[str, int], list[Record]] = defaultdict(list)

    def add(self, scores: Scores) -> None:
        self._stat += scores.stat
        self._lost += points_lost(scores.verdicts, len(self._categories))
        self._areas += scores.areas
        self._unlabelled += scores.unlabelled
        self._semantic += scores.semantic
        for key, matches in scores.matches.items():
            self._matches[key].append(matches)

    def metrics(self) -> Record:
        """Return the figures of `metrics.json`. Each is in percent, or None if nothing was there to score."""
        qualities, precisions = self._stat.qualities(), self._precisions()
        iou = self._semantic[0] / np.where(self._semantic[1] > 0, self._semantic[1], np.nan)
        unlabelled, pixels = self._unlabelled.tolist()
        return {
            **{
                name + suffix: mean
                for name, values in (qualities | {"miou": iou}).items()
                for suffix, mean in zip(("", "_things", "_stuff"), group_means(values, self._categories), strict=True)
            },
            **{name: mean_percent(values) for name, values in precisions.items()},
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
        names, weights = class_names(self._categories), self._stat.weights()
        lost, made_up = (100 * self._lost / weights[:, None]).tolist(), is_made_up(self._categories).tolist()
        return {
            names[n]: {
                "id": category.id,
                "isthing": category.isthing,
                "made_up": made_up[n],
                "color": list(class_colors(self._categories)[n]),
                **{name: mean_percent(values[n : n + 1]) for name, values in columns.items()},
                **{name: int(getattr(self._stat, name)[n]) for name in ("tp", "fp", "fn")},
                "lost": None if np.isnan(weights[n]) else dict(zip(CAUSES, lost[n], strict=True)),
                **dict(zip(AREAS, self._areas[:, n].tolist(), strict=True)),
            }
            for n, category in enumerate(self._categories)
        }


def percent(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.2f}"


def headline_key(metrics: Record) -> str:
    """Return the figure to lead with: `pq`, or `pq_things` if the only stuff is a background that the user labelled.

    It is `box_ap` if the things were labelled with boxes alone.
    """
    if metrics["pq_things"] is None and metrics["box_ap"] is not None:
        return "box_ap"
    stuff = [name for name, row in metrics["per_class"].items() if _kind(row) == "stuff"]
    return "pq_things" if stuff == ["background"] and metrics["pq_things"] is not None else "pq"


def summary(metrics: Record) -> str:
    """Return the main figures as one line for the log."""
    pq, things, stuff = (percent(metrics[key]) for key in ("pq", "pq_things", "pq_stuff"))
    where = f"on {metrics['images']} images of {metrics['split']}"
    if headline_key(metrics) == "box_ap":
        return f"Box AP {percent(metrics['box_ap'])} {where}, whose things have no masks to give a PQ"
    if headline_key(metrics) == "pq_things":
        return f"Things PQ {things} {where} (PQ {pq} with the background)"
    return f"PQ {pq} (things {things}, stuff {stuff}) {where}"


def group_rows(metrics: Record) -> dict[str, Record]:
    """Return the means over things, stuff and all classes, with the keys of a class's row. One of them `leads`."""
    groups = [("things", "_things", ["things"]), ("stuff", "_stuff", ["stuff"]), ("all", "", ["things", "stuff"])]
    return {
        name: {
            **{key: metrics[key + suffix] for key in ("pq", "sq", "rq")},
            "iou": metrics[f"miou{suffix}"],
            **{key: None if name == "stuff" else metrics[key] for key in ("box_ap", "mask_ap")},
            "lost": _mean_lost([row for row in class_rows(metrics).values() if _kind(row) in kinds]),
            "leads": headline_key(metrics) in (f"pq{suffix}", name == "things" and "box_ap"),
        }
        for name, suffix, kinds in groups
    }


def class_rows(metrics: Record) -> dict[str, Record]:
    """Return the rows of the classes that were labelled or predicted, things first."""
    seen = [item for item in metrics["per_class"].items() if {item[1]["pq"], item[1]["box_ap"]} != {None}]
    return dict(sorted(seen, key=lambda item: not item[1]["isthing"]))


def _kind(row: Record) -> str:
    return "made up" if row["made_up"] else "things" if row["isthing"] else "stuff"


def _mean_lost(rows: list[Record]) -> dict[str, float] | None:
    """Average the points of PQ that some classes lose to each cause. Returns None if those were not measured."""
    if not (rows := [row for row in rows if row["lost"] is not None]):
        return None
    return {cause: sum(row["lost"][cause] for row in rows) / len(rows) for cause in CAUSES}
