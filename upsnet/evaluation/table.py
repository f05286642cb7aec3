"""Metrics as rows of text, for the terminal and the report."""

from typing import Any

from rich import box
from rich.table import Table

COLUMNS = {"pq": "PQ", "sq": "SQ", "rq": "RQ", "iou": "IoU", "box_ap": "box AP", "mask_ap": "mask AP"}


def percent(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.2f}"


def summary(metrics: dict[str, Any]) -> str:
    pq, things, stuff = (percent(metrics[key]) for key in ("pq", "pq_things", "pq_stuff"))
    return f"PQ {pq} (things {things}, stuff {stuff}) on {metrics['images']} images of {metrics['split']}"


def group_rows(metrics: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The means over things, stuff and all classes, with the keys of a class's row."""
    return {
        name: {
            **{key: metrics[key + suffix] for key in ("pq", "sq", "rq")},
            "iou": metrics[f"miou{suffix}"],
            **{key: None if name == "stuff" else metrics[key] for key in ("box_ap", "mask_ap")},
        }
        for name, suffix in (("things", "_things"), ("stuff", "_stuff"), ("all", ""))
    }


def class_rows(metrics: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The classes that were labelled or predicted, things first."""
    seen = [item for item in metrics["per_class"].items() if item[1]["pq"] is not None]
    return dict(sorted(seen, key=lambda item: not item[1]["isthing"]))


def metrics_table(metrics: dict[str, Any]) -> Table:
    table = Table(box=box.HORIZONTALS)
    table.add_column("class", overflow="fold")
    for heading in COLUMNS.values():
        table.add_column(heading, justify="right", no_wrap=True)
    for rows, style in ((class_rows(metrics), None), (group_rows(metrics), "bold")):
        for name, row in rows.items():
            table.add_row(name, *(percent(row[key]) for key in COLUMNS), style=style)
        table.add_section()
    return table
