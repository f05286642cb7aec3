"""The parts of the report that say why PQ is lost, made ready for the template."""

from pathlib import Path
from typing import Any

import numpy as np

from upsnet.evaluation.metrics import class_rows, headline_key
from upsnet.evaluation.records import ANALYSIS_JSON, Record, read_if_sound
from upsnet.evaluation.verdicts import CAUSES
from upsnet.report.templates import picture_url

MOST_CLASSES = 16  # in the confusion matrix
MOST_IMAGES = 300  # in the table


def explain(results: Path, metrics: Record) -> dict[str, Any] | None:
    """Prepare what the template shows of `analysis.json`. Returns None if that is absent or damaged."""
    analysis = read_if_sound(results / ANALYSIS_JSON)
    if analysis is None or analysis["weights"] != metrics["weights"]:
        return None
    key, shown, settings = headline_key(metrics), list(class_rows(metrics)), metrics["settings"]
    images = sorted(analysis["images"], key=lambda row: (row[key] is None, row[key] or 0, -row["fp"] - row["fn"]))
    return {
        "confusion": _confusion(analysis, shown),
        "by_size": analysis["by_size"],
        "by_threshold": analysis["by_threshold"],
        "own_threshold": None if settings.get("test.class_thresholds") else settings.get("test.score_threshold"),
        "threshold_images": analysis["threshold_images"],
        "errors": _errors(results, analysis, shown),
        "images": images[:MOST_IMAGES],
        "hidden_images": max(0, len(images) - MOST_IMAGES),
    }


def _confusion(analysis: Record, shown: list[str]) -> dict[str, Any]:
    """Return the matrix of the classes in `shown`. Of many classes, the most confused stay and the rest are summed."""
    matrix, names = np.array(analysis["confusion"]), analysis["classes"]
    classes = [names.index(name) for name in shown]
    confused = matrix[:-1, :-1] - np.diag(matrix.diagonal()[:-1])
    most = sorted(classes, key=lambda n: (-confused[n].sum() - confused[:, n].sum(), -matrix[n].sum()))[:MOST_CLASSES]
    groups = [(names[n], [n]) for n in classes if n in most]
    if rest := [n for n in classes if n not in most]:
        groups.append((f"{len(rest)} other classes", rest))
    members = [*(indices for _, indices in groups), [-1]]
    cells = np.array([[matrix[np.ix_(rows, columns)].sum() for columns in members] for rows in members])
    # A labelled class's cells are shaded by their part of its row, and false ones by their part of their column.
    totals = np.vstack([np.broadcast_to(cells[:-1].sum(1, keepdims=True), cells[:-1].shape), cells.sum(0)])
    return {
        "names": [name for name, _ in groups],
        "counts": cells.tolist(),
        "fractions": (cells / np.maximum(totals, 1)).round(2).tolist(),
    }


def _errors(results: Path, analysis: Record, shown: list[str]) -> dict[str, list[Record]]:
    """Return the close-ups by class name, each with a caption and its picture as a data URL."""
    by_class: dict[str, list[Record]] = {name: [] for name in shown}
    for error in analysis["errors"]:
        if url := picture_url(results / error["picture"], error["checksum"]):
            crop = {**error, "url": url, "caption": _caption(error, analysis["classes"])}
            by_class[analysis["classes"][error["class"]]].append(crop)
    return {name: crops for name, crops in by_class.items() if crops}


def _caption(error: Record, names: list[str]) -> str:
    cause = CAUSES[error["cause"]].capitalize()
    if error["other_class"] is not None:
        side = "labelled" if error["counted_as"] == "false_positive" else "predicted"
        return f"{cause}: {side} {names[error['other_class']]}"
    return f"{cause}: IoU {error['iou']:.2f}" if error["counted_as"] == "true_positive" else cause
