"""Metrics as rows and lines of text, for the log, the terminal and the report."""

from typing import Any

COLUMNS = {"pq": "PQ", "sq": "SQ", "rq": "RQ", "iou": "IoU", "box_ap": "box AP", "mask_ap": "mask AP"}
CAUSES = {  # of lost PQ, in the order of `verdicts.Cause`
    "missed": "missed",
    "false": "false",
    "wrong_class": "wrong class",
    "split": "split",
    "merged": "merged",
    "outline": "poor outline",
}


def percent(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.2f}"


def headline_key(metrics: dict[str, Any]) -> str:
    """The figure to lead with: `pq`, or `pq_things` where the only stuff is the background.

    The background is most of each image and easy, so it lifts the mean of a model that finds nothing.
    """
    stuff = [name for name, row in metrics["per_class"].items() if not row["isthing"]]
    return "pq_things" if stuff == ["background"] and metrics["pq_things"] is not None else "pq"


def summary(metrics: dict[str, Any]) -> str:
    pq, things, stuff = (percent(metrics[key]) for key in ("pq", "pq_things", "pq_stuff"))
    where = f"on {metrics['images']} images of {metrics['split']}"
    if headline_key(metrics) == "pq_things":
        return f"Things PQ {things} {where} (PQ {pq} with the background)"
    return f"PQ {pq} (things {things}, stuff {stuff}) {where}"


def group_rows(metrics: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The means over things, stuff and all classes, with the keys of a class's row. One of them `leads`."""
    return {
        name: {
            **{key: metrics[key + suffix] for key in ("pq", "sq", "rq")},
            "iou": metrics[f"miou{suffix}"],
            **{key: None if name == "stuff" else metrics[key] for key in ("box_ap", "mask_ap")},
            "lost": _mean_lost([row for row in class_rows(metrics).values() if name in ("all", _kind(row))]),
            "leads": f"pq{suffix}" == headline_key(metrics),
        }
        for name, suffix in (("things", "_things"), ("stuff", "_stuff"), ("all", ""))
    }


def class_rows(metrics: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The classes that were labelled or predicted, things first."""
    seen = [item for item in metrics["per_class"].items() if item[1]["pq"] is not None]
    return dict(sorted(seen, key=lambda item: not item[1]["isthing"]))


def _kind(row: dict[str, Any]) -> str:
    return "things" if row["isthing"] else "stuff"


def _mean_lost(rows: list[dict[str, Any]]) -> dict[str, float] | None:
    """The points of PQ that some classes lose to each cause, on average. Results of version 1 have none."""
    if not rows or "lost" not in rows[0]:
        return None
    return {cause: sum(row["lost"][cause] for row in rows) / len(rows) for cause in CAUSES}
