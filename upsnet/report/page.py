"""`report.html`: gathers what a run's or an evaluation's folder holds, and fills the page's template."""

import logging
import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from upsnet.errors import InputError
from upsnet.evaluation.metrics import COLUMNS, class_rows, group_rows, headline_key
from upsnet.evaluation.records import (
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
from upsnet.report.explanation import explain
from upsnet.report.templates import fill_template, picture_url
from upsnet.storage.migrations.results import read_run_log
from upsnet.storage.ownership import is_run_folder, open_output

if TYPE_CHECKING:
    from upsnet.weights.model_file import StoredModel

log = logging.getLogger(__name__)

WIDE, NARROW = 540, 265  # charts' widths
MOST_EVENTS = 50  # listed of each kind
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
        columns=COLUMNS,
        causes=CAUSES,
        why=explain(results, metrics) if results else None,
        class_rows=class_rows(metrics) if metrics else {},
        group_rows=group_rows(metrics) if metrics else {},
        main_charts=_main_charts(steps, events, headline),
        small_charts=_small_charts(steps),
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
    """Return the titles and points of the PQ curves. If the data changed on the way, only the latest is drawn."""
    validations = [event for event in events if event.get("kind") == "validation"]
    if not validations:
        return []
    last = validations[-1]
    alike = [event for event in validations if event.get("data", last.get("data")) == last.get("data")]
    where = f" on {last['images']} images" if "images" in last else ""
    titles = {"pq": "Validation PQ", "pq_things": "Validation PQ things"}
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
