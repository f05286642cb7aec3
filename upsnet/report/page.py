"""Gathers whatever a run's folder holds, and fills the page's template."""

import base64
import json
import logging
import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from upsnet import __version__
from upsnet.evaluation import table
from upsnet.report.charts import Chart, line_chart
from upsnet.storage.atomic import write_text

log = logging.getLogger(__name__)

WIDE, NARROW = 540, 265  # charts' widths
MOST_EVENTS = 50  # listed of each kind
TROUBLE = ("skipped_step", "rollback")  # marked on the loss curve
EVENT_TITLES = {
    "skipped_step": "Skipped steps",
    "rollback": "Rollbacks",
    "data_repair": "Data repairs",
    "unreadable_image": "Unreadable images",
}

Row = dict[str, Any]


@dataclass(frozen=True)
class EventGroup:
    title: str
    count: int  # one event may stand for many repairs
    shown: list[Row]
    hidden: int
    is_problem: bool


def write_report(run_folder: Path) -> Path:
    """Write `report.html` in a run's folder. Any of the run's files may be missing or cut short."""
    steps, events = _read_lines(run_folder / "metrics.jsonl"), _read_lines(run_folder / "events.jsonl")
    metrics, config = _read_object(run_folder / "eval/metrics.json"), run_folder / "config.yaml"
    unreadable = [{"kind": "unreadable_image", "message": message} for message in metrics.get("problems", [])]
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("upsnet.report", "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters["percent"] = table.percent
    page = templates.get_template("report.html").render(
        name=run_folder.resolve().name,
        version=__version__,
        last_step=steps[-1].get("step") if steps else None,
        has_model=(run_folder / "model.safetensors").is_file(),
        metrics=metrics,
        columns=table.COLUMNS,
        class_rows=table.class_rows(metrics) if metrics else {},
        group_rows=table.group_rows(metrics) if metrics else {},
        main_charts=_main_charts(steps, events),
        small_charts=_small_charts(steps),
        events=_group_events(events + unreadable),
        examples=_examples(run_folder / "eval"),
        config=config.read_text(encoding="utf-8", errors="replace") if config.is_file() else None,
    )
    # A file name that is not UTF-8 reaches here with lone surrogates.
    write_text(run_folder / "report.html", page.encode(errors="replace").decode())
    return run_folder / "report.html"


def _read_lines(path: Path) -> list[Row]:
    lines = path.read_bytes().splitlines() if path.is_file() else []
    return [row for number, line in enumerate(lines, 1) if line.strip() and (row := _parse(line, f"{path}:{number}"))]


def _read_object(path: Path) -> Row:
    return _parse(path.read_bytes(), str(path)) if path.is_file() else {}


def _parse(text: bytes, source: str) -> Row:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        log.warning("%s is not a JSON object, so the report leaves it out.", source)
        return {}


def _series(rows: list[Row], key: str) -> list[tuple[float, float]]:
    pairs: list[tuple[Any, Any]] = [(row.get("step"), row.get(key)) for row in rows]
    return [(step, value) for step, value in pairs if _is_finite(step) and _is_finite(value)]


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _main_charts(steps: list[Row], events: list[Row]) -> list[Chart]:
    trouble = [step for step, _ in _series([event for event in events if event.get("kind") in TROUBLE], "step")]
    wanted = [
        ("Loss", _series(steps, "loss"), True, trouble),
        ("Learning rate", _series(steps, "lr"), False, None),
        ("Validation PQ", _series(events, "pq"), False, None),
    ]
    return [line_chart(title, series, WIDE, smooth, marks) for title, series, smooth, marks in wanted if series]


def _small_charts(steps: list[Row]) -> list[Chart]:
    names = dict.fromkeys(key for row in steps for key in row)
    wanted = [name for suffix in ("_loss", "_accuracy") for name in names if name.endswith(suffix)]
    return [line_chart(name, series, NARROW, smooth=True) for name in wanted if (series := _series(steps, name))]


def _group_events(events: list[Row]) -> list[EventGroup]:
    by_kind: dict[str, list[Row]] = defaultdict(list, {kind: [] for kind in EVENT_TITLES})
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


def _examples(folder: Path) -> dict[str, list[Row]]:
    """The best and the worst images, with their pictures as data URLs."""
    listing = _read_object(folder / "examples.json")
    for example in listing.get("best", []) + listing.get("worst", []):
        example["pictures"] = {
            panel: "data:image/jpeg;base64," + base64.b64encode((folder / name).read_bytes()).decode()
            for panel, name in example["pictures"].items()
            if (folder / name).is_file()
        }
    return {group: listing[group] for group in ("best", "worst") if listing.get(group)}
