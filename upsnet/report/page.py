"""`report.html`: gathers what a run's or an evaluation's folder holds, and fills the page's template.

A page needs no other file, and users' text in it stays text.
"""

import base64
import logging
import math
import zlib
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np

from upsnet import __version__
from upsnet.errors import InputError
from upsnet.evaluation.metrics import COLUMNS, class_rows, group_rows, headline_key, percent
from upsnet.evaluation.records import (
    ANALYSIS_JSON,
    EXAMPLES_JSON,
    METRICS_JSON,
    MODEL_FILE,
    REPORT,
    Record,
    read_if_sound,
    read_record,
)
from upsnet.evaluation.results import stored_results
from upsnet.evaluation.verdicts import CAUSES
from upsnet.report.charts import LineChart, line_chart
from upsnet.storage.migrations.results import read_run_log
from upsnet.storage.ownership import is_run_folder, open_output

if TYPE_CHECKING:
    from upsnet.weights.model_file import StoredModel

log = logging.getLogger(__name__)

WIDE, NARROW = 540, 265  # charts' widths
MOST_EVENTS = 50  # listed of each kind
MOST_CLASSES = 16  # in the confusion matrix
MOST_IMAGES = 300  # in the table
MARKED_EVENTS = ("skipped_step", "rollback")  # on the loss curve
EVENT_TITLES = {  # of the problems, which are counted even if there are none
    "skipped_step": "Skipped steps",
    "rollback": "Rollbacks",
    "data_repair": "Data repairs",
    "unreadable_image": "Unreadable images",
}


@dataclass(frozen=True)
class EventGroup:
    title: str
    count: int  # one event may stand for many repairs
    shown: list[Record]
    hidden: int
    is_problem: bool


def write_report(run: Path) -> Path:
    """Write `report.html` in a run's folder. Any of the run's files may be missing or damaged.

    The page shows scores only if they are those of the run's present model.
    """
    _write_run_page(run)
    return run / REPORT


def update_reports(results: Path) -> Path:
    """Report on a new evaluation, and log and return the page's path.

    That is its run's page if the run shows these results, and otherwise a page in their own folder.
    """
    run, shown = results.parent, None
    if is_run_folder(run):
        try:
            shown = _write_run_page(run)
        except InputError as error:
            log.warning("%s", error)
    page = (run if shown == results else results) / REPORT
    if shown != results:
        with open_output(results) as output:
            metrics = read_record(results / METRICS_JSON) or {}
            name = Path(metrics["weights"]["file"]).name
            output.write_text(REPORT, _render(name, results, metrics, [], [], is_run=False))
    log.info("The report is %s", page)
    return page


def _write_run_page(run: Path) -> Path | None:
    """Write the run's page, and return the folder of the results that it shows, if any."""
    with open_output(run) as output:  # first, so that a page made from an older model cannot replace a newer one
        steps, events = read_run_log(run / "metrics.jsonl"), read_run_log(run / "events.jsonl")
        model, file = _read_run_model(run), run / "config.yaml"
        config = file.read_text(encoding="utf-8", errors="replace") if file.is_file() else None
        evaluations = stored_results(run, warn=True) if model else ()
        own = (pair for pair in evaluations if model and pair[1]["weights"]["checksum"] == model.checksum)
        results, metrics = next(own, None) or (None, {})
        page = _render(run.resolve().name, results, metrics, steps, events, is_run=True, model=model, config=config)
        output.write_text(REPORT, page)
    return results


def _read_run_model(run: Path) -> "StoredModel | None":
    """Read the run's `model.safetensors`. Returns None if it is absent or damaged."""
    if not (run / MODEL_FILE).is_file():
        return None
    from upsnet.weights.model_file import read_model  # imports torch

    try:
        return read_model(run / MODEL_FILE)
    except InputError as error:
        log.warning("%s The report shows no scores for it.", error)
        return None


def _render(
    name: str, results: Path | None, metrics: Record, steps: list[Record], events: list[Record], **facts: Any
) -> str:
    unreadable = [{"kind": "unreadable_image", "message": message} for message in metrics.get("problems", [])]
    headline = headline_key(metrics) if metrics else "pq"
    return fill_template(
        "report.html",
        name=name,
        last_step=max((row["step"] for row in steps + events if type(row.get("step")) is int), default=0),
        metrics=metrics,
        headline=headline,
        model_made=next((event.get("message") for event in events[::-1] if event.get("kind") == "model_made"), None),
        columns=COLUMNS,
        causes=CAUSES,
        why=_explanation(results, metrics) if results and headline != "box_ap" else None,
        class_rows=class_rows(metrics) if metrics else {},
        group_rows=group_rows(metrics) if metrics else {},
        main_charts=_main_charts(steps, events, headline),
        small_charts=_small_charts(steps),
        doubts=[event["message"] for event in events if event.get("kind") == "unlabelled_objects"][-1:],
        events=_group_events(events + unreadable),
        examples=_examples(results) if results else {},
        **facts,
    )


def _series(rows: list[Record], key: str) -> list[tuple[float, float]]:
    pairs: list[tuple[Any, Any]] = [(row.get("step"), row.get(key)) for row in rows]
    return [(step, value) for step, value in pairs if _is_finite(step) and _is_finite(value)]


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _main_charts(steps: list[Record], events: list[Record], headline: str) -> list[LineChart]:
    marks = [step for step, _ in _series([event for event in events if event.get("kind") in MARKED_EVENTS], "step")]
    wanted = [
        ("Loss", _series(steps, "loss"), True, marks),
        ("Learning rate", _series(steps, "lr"), False, None),
        *((title, series, False, None) for title, series in _validation_curves(events, headline)),
    ]
    return [line_chart(title, series, WIDE, smooth, marks) for title, series, smooth, marks in wanted if series]


def _validation_curves(events: list[Record], headline: str) -> list[tuple[str, list[tuple[float, float]]]]:
    """Return the titles and points of the scores' curves. If the data changed on the way, only the latest is drawn."""
    validations = [event for event in events if event.get("kind") == "validation"]
    if not validations:
        return []
    last = validations[-1]
    alike = [event for event in validations if event.get("data", last.get("data")) == last.get("data")]
    where = f" on {last['images']} images" if "images" in last else ""
    titles = {"pq": "Validation PQ", "pq_things": "Validation PQ things", "box_ap": "Validation box AP"}
    return [(titles[key] + where, _series(alike, key)) for key in sorted(titles, key=lambda key: key != headline)]


def _small_charts(steps: list[Record]) -> list[LineChart]:
    names = dict.fromkeys(key for row in steps for key in row)
    wanted = [name for suffix in ("_loss", "_accuracy") for name in names if name.endswith(suffix)]
    return [line_chart(name, series, NARROW, smooth=True) for name in wanted if (series := _series(steps, name))]


def _group_events(events: list[Record]) -> list[EventGroup]:
    by_kind: dict[str, list[Record]] = defaultdict(list, {kind: [] for kind in EVENT_TITLES})
    for event in events:
        by_kind[str(event.get("kind", "other"))].append(event)
    return [
        EventGroup(
            EVENT_TITLES.get(kind, kind.replace("_", " ").capitalize()),
            sum(row.get("count", 1) for row in rows),
            rows[:MOST_EVENTS],
            max(0, len(rows) - MOST_EVENTS),
            is_problem=kind in EVENT_TITLES and bool(rows),
        )
        for kind, rows in by_kind.items()
    ]


def _examples(folder: Path) -> dict[str, list[Record]]:
    """Return the best and the worst images, with their pictures as data URLs."""
    listing = read_if_sound(folder / EXAMPLES_JSON) or {}
    for example in listing.get("best", []) + listing.get("worst", []):
        urls = {
            panel: picture_url(folder / name, listing["checksums"].get(name))
            for panel, name in example["pictures"].items()
        }
        example["pictures"] = {panel: url for panel, url in urls.items() if url}
    return {group: listing[group] for group in ("best", "worst") if listing.get(group)}


def _explanation(results: Path, metrics: Record) -> dict[str, Any] | None:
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


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("upsnet.report", "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["percent"] = percent
    return environment


def fill_template(template: str, **values: Any) -> str:
    """Return a page as text, with every value escaped."""
    page = _environment().get_template(template).render(version=__version__, **values)
    return page.encode(errors="replace").decode()  # a file name that is not UTF-8 reaches here with lone surrogates


def picture_url(path: Path, checksum: int | None) -> str | None:
    """Return a JPEG file as a data URL, or None if it is absent or does not have this checksum."""
    if not path.is_file():
        return None
    content = path.read_bytes()
    if checksum != zlib.crc32(content):
        log.warning("%s is damaged, so the report leaves it out. `upsnet eval` writes it again.", path)
        return None
    return jpeg_url(content)


def jpeg_url(content: bytes) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(content).decode()
