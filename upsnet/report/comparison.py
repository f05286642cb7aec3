"""Several evaluations side by side: their scores, the keys in which they differ, and how sure the differences are."""

import json
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from upsnet.config.root import settings
from upsnet.errors import InputError
from upsnet.evaluation.analysis import Interval, image_sums, paired_intervals
from upsnet.evaluation.evaluate import Evaluation
from upsnet.evaluation.metrics import class_rows, group_rows, headline_key
from upsnet.evaluation.ranks import Alone
from upsnet.evaluation.records import ANALYSIS_JSON, METRICS_JSON, MODEL_FILE, Record, read_if_sound, read_record
from upsnet.evaluation.results import stated_identity, stored_results, weights_if_held
from upsnet.evaluation.verdicts import CAUSES
from upsnet.inference.backends import Device
from upsnet.inference.loading import read_weights
from upsnet.report.page import fill_template, update_reports
from upsnet.storage.ownership import open_output

log = logging.getLogger(__name__)

PAGE = "compare.html"
_TITLES = {"pq": "PQ", "pq_things": "PQ things", "pq_stuff": "PQ stuff"}
_TITLES |= {"sq": "SQ", "rq": "RQ", "box_ap": "box AP", "mask_ap": "mask AP", "miou": "mIoU"}


@dataclass(frozen=True)
class Entrant:
    """One side of a comparison."""

    path: Path  # as the user gave it
    metrics: Record
    analysis: Record  # empty if the results have no scores by image
    keys: dict[str, Any]  # the config that it was trained with, if its weights are at hand, under those of the scoring


class Row(NamedTuple):
    title: str
    values: list[float | None]  # of each entrant
    intervals: list[Interval | None]  # of each entrant against the first, whose own is None


@dataclass(frozen=True)
class Comparison:
    names: list[str]
    entrants: list[Entrant]
    warnings: list[str]
    scores: list[Row]  # the first is the one to lead with
    classes: list[Row]
    lost: list[Row]
    differing: dict[str, list[str]]  # each key's values, as text

    def verdicts(self) -> list[str]:
        """Return a sentence on each entrant that can be set against the first."""
        title, _, intervals = self.scores[0]
        return [
            f"{name} against {self.names[0]}: {title} {interval.difference:+.2f}, with a 95% interval from "
            f"{interval.low:+.2f} to {interval.high:+.2f}. "
            + ("The choice of images does not explain that." if interval.is_clear else "Other images might reverse it.")
            for name, interval in zip(self.names, intervals, strict=True)
            if interval
        ]

    def write_page(self, folder: Path) -> Path:
        with open_output(folder) as output:
            output.write_text(PAGE, fill_template(PAGE, name="Comparison", comparison=self))
        return folder / PAGE


def open_entrant(path: Path, overrides: Sequence[str] = (), device: Device = None) -> Entrant:
    """Read the results of a run's folder, a model file or a folder of results. A model that has none is evaluated."""
    path = path.expanduser()
    if (path / METRICS_JSON).is_file():
        if overrides:
            raise InputError(f"{path} holds results, which `{overrides[0]}` cannot change. Give the model instead.")
        return _from_results(path)
    weights = path / MODEL_FILE if path.is_dir() else path
    if not weights.is_file():
        raise InputError(f"{weights}: no such file. Give a run's folder, a model file or a folder of results.")
    stored = read_weights(weights)
    folder = None if overrides else _results_of(weights, stored.checksum)
    if folder is None:
        evaluation = Evaluation(weights, overrides, device=device)
        identity, folder = evaluation.place()
        if not ((earlier := stated_identity(folder)) and earlier.is_same(identity) and _has_analysis(folder)):
            log.info("%s has no results to compare yet, so it is evaluated now.", weights)
            _, folder = evaluation.run(Alone())
            update_reports(folder)
    return _entrant(path, folder, settings(stored.config))


def _results_of(weights: Path, checksum: str) -> Path | None:
    """Find the folder with the full results of these weights, if it lies beside them."""
    for folder, metrics in stored_results(weights.parent):
        if metrics["weights"]["checksum"] == checksum and _has_analysis(folder):
            return folder
    return None


def _has_analysis(folder: Path) -> bool:
    return read_if_sound(folder / ANALYSIS_JSON, warn=False) is not None


def _from_results(folder: Path) -> Entrant:
    """Read a folder of results, and the config of their weights if those are still at hand."""
    identity = stated_identity(folder)
    stored = identity and weights_if_held(folder.resolve().parent / identity.weights.file, identity.weights.checksum)
    return _entrant(folder, folder, settings(stored.config) if stored else {})


def _entrant(path: Path, folder: Path, trained: dict[str, Any]) -> Entrant:
    metrics, analysis = read_record(folder / METRICS_JSON), read_record(folder / ANALYSIS_JSON)
    if metrics is None or not class_rows(metrics):
        raise InputError(f"{folder} has no scores to compare. Evaluate its model on a split with labels.")
    return Entrant(path, metrics, analysis or {}, trained | metrics["settings"])


def compare(entrants: list[Entrant], other_data: bool = False) -> Comparison:
    """Set each entrant against the first. One that was scored on other images or labels is refused.

    With `other_data`, it is shown without intervals.
    """
    first, names = entrants[0], _short_names([entrant.path for entrant in entrants])
    leading = headline_key(first.metrics)
    classes = list(dict.fromkeys(name for entrant in entrants for name in class_rows(entrant.metrics)))
    paired = [_same_data(first, entrant) for entrant in entrants]
    warnings = [
        f"{name} has no scores by image, so it gets no intervals, and may have been scored on other data. Give its "
        "model instead, to have it scored again."
        for name, entrant in zip(names, entrants, strict=True)
        if not entrant.analysis
    ]
    for name, entrant, same in zip(names, entrants, paired, strict=True):
        if not same if first.analysis and entrant.analysis else first.metrics["images"] != entrant.metrics["images"]:
            warnings.append(
                f"{name} was scored on other data ({_describe_data(entrant)}) than {names[0]} ({_describe_data(first)})"
                ", so their scores cannot be compared. Add `data.root=FOLDER` to score all on the same."
            )
            if not other_data:
                raise InputError(f"{warnings[-1]} `--other-data` shows them all the same.")
    intervals = [
        _intervals(first, entrant) if same and entrant is not first else {}
        for entrant, same in zip(entrants, paired, strict=True)
    ]

    def row(title: str, values: list[float | None], key: tuple[str, str] | None = None) -> Row:
        return Row(title, values, [found.get(key) if key else None for found in intervals])

    titles = sorted(_TITLES.items(), key=lambda item: item[0] != leading)
    scores = [row(title, [each.metrics[key] for each in entrants], ("group", key)) for key, title in titles]
    by_class = [
        row(name, [each.metrics["per_class"].get(name, {}).get("pq") for each in entrants], ("class", name))
        for name in classes
    ]
    lost = [group_rows(each.metrics)["things" if leading == "pq_things" else "all"]["lost"] for each in entrants]
    by_cause = [row(title, [points and points[cause] for points in lost]) for cause, title in CAUSES.items()]
    return Comparison(names, entrants, warnings, scores, by_class, by_cause, _differing_keys(entrants))


def _same_data(first: Entrant, second: Entrant) -> bool:
    """Return whether the labels and the images are known to agree, down to which images could be read."""
    if not first.analysis or not second.analysis:
        return False
    facts = [
        (each.metrics["data"]["fingerprint"], [row["id"] for row in each.analysis["images"]])
        for each in (first, second)
    ]
    return facts[0] == facts[1]


def _describe_data(entrant: Entrant) -> str:
    data = entrant.metrics["data"]
    where = f" of {data['split']} in {data['source']}, {data['fingerprint'][:8]}" if entrant.analysis else ""
    return f"{entrant.metrics['images']} images{where}"


def _intervals(first: Entrant, second: Entrant) -> dict[tuple[str, str], Interval | None]:
    """Return the interval of each group and class. Classes are matched by name, as the models' lists may differ."""
    classes = second.metrics["per_class"] | first.metrics["per_class"]
    names = list(dict.fromkeys([*first.analysis["classes"], *second.analysis["classes"]]))
    counted = [n for n, name in enumerate(names) if not classes[name]["made_up"]]
    things = [n for n in counted if classes[names[n]]["isthing"]]
    groups = {
        ("group", "pq"): counted,
        ("group", "pq_things"): things,
        ("group", "pq_stuff"): [n for n in counted if n not in things],
        **{("class", name): [n] for n, name in enumerate(names)},
    }
    sums = np.zeros((2, len(first.analysis["images"]), 2, len(names)))
    for aligned, analysis in zip(sums, (first.analysis, second.analysis), strict=True):
        aligned[..., [*map(names.index, analysis["classes"])]] = image_sums(
            analysis["images"], len(analysis["classes"])
        )
    return dict(zip(groups, paired_intervals(sums[0], sums[1], list(groups.values())), strict=True))


def _differing_keys(entrants: list[Entrant]) -> dict[str, list[str]]:
    """Return the keys whose known values differ. Every run has an `output` of its own, so that is left out."""

    def text(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    return {
        key: [text(each.keys[key]) if key in each.keys else "unknown" for each in entrants]
        for key in dict.fromkeys(key for each in entrants for key in each.keys)
        if key != "output" and len({text(each.keys[key]) for each in entrants if key in each.keys}) > 1
    }


def _short_names(paths: list[Path]) -> list[str]:
    """Return the paths without the folders that they all share."""
    whole = [Path(os.path.abspath(path)) for path in paths]
    shared = os.path.commonpath([path.parent for path in whole])
    return [str(path.relative_to(shared)) for path in whole]
