"""The part of `upsnet check-data` that `--weights` adds."""

import logging
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from upsnet.config import Config
from upsnet.console import console

log = logging.getLogger(__name__)

PRINTED = 50


def report_disputes(
    weights: Path, config: Config, device: str | None = None, output: Path | None = None, *, quiet: bool = False
) -> dict[str, Any]:
    """Rank the disputed labels, write them, print the first unless `quiet`, and return what `disputed.json` holds."""
    from upsnet.report.disputed import write_disputed

    record, page = write_disputed(weights.expanduser(), config, device, output)
    if not quiet:
        _print_ranking(record)
    log.info("Pictures of the disputed labels are in %s", page)
    return record


def _print_ranking(record: dict[str, Any]) -> None:
    rows = record["disputed"][:PRINTED]
    table = Table(box=box.HORIZONTALS)
    for heading in ("", "image", "x, y, width, height", "labelled", "looks like", "chance of the label"):
        table.add_column(heading, overflow="fold")
    for place, row in enumerate(rows, 1):
        names = row["label"], "no object" if row["suggestion"] is None else row["suggestion"]
        table.add_row(str(place), row["file_name"], str(row["bbox"])[1:-1], *names, f"{row['probability']:.2g}")
    console.print(
        f"The {len(rows)} of {record['labels']} labels in {record['data']['split']} that least fit their class:"
    )
    console.print(table)
