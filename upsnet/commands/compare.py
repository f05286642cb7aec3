"""`upsnet compare`."""

from __future__ import annotations

import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from upsnet.commands import evaluate
from upsnet.commands.arguments import add_paths_and_settings, check_settings

if TYPE_CHECKING:
    from upsnet.report.comparison import Comparison

log = logging.getLogger(__name__)

SUMMARY = "set the scores of runs side by side"
MEMORY_ADVICE = evaluate.MEMORY_ADVICE


def add_arguments(parser: ArgumentParser) -> None:
    output_help = "the folder for compare.html; unless given, `comparison`"
    parser.add_argument("--output", type=Path, default=Path("comparison"), metavar="DIR", help=output_help)
    parser.add_argument(
        "--device", help="for a model that must be evaluated first; unless given, a GPU if there is one"
    )
    parser.add_argument("--other-data", action="store_true", help="also show runs that were scored on other data")
    add_paths_and_settings(parser, "RUN", "two or more run folders, model files or folders of results")


def run(args: Namespace) -> None:
    if len(args.paths) < 2:
        args.parser.error("give two or more runs")
    if any(setting.startswith("output=") for setting in args.settings):
        args.parser.error("give the page's folder as --output DIR")
    check_settings(args.settings)
    from upsnet.report.comparison import compare, open_entrant

    comparison = compare([open_entrant(path, args.settings, args.device) for path in args.paths], args.other_data)
    print_comparison(comparison)
    for warning in comparison.warnings:
        log.warning("%s", warning)
    log.info("The page is %s", comparison.write_page(args.output.expanduser()))


def print_comparison(comparison: Comparison) -> None:
    from rich import box
    from rich.table import Table

    from upsnet.console import console
    from upsnet.evaluation.metrics import percent

    scores = Table(box=box.HORIZONTALS)
    scores.add_column(overflow="fold")
    for number, name in enumerate(comparison.names):
        scores.add_column(name, justify="right", overflow="fold")
        if number:
            scores.add_column("difference (95%)", justify="right")
    for rows in (comparison.scores, comparison.classes):
        for row in rows:
            cells = [percent(row.values[0])]
            for value, interval in zip(row.values[1:], row.intervals[1:], strict=True):
                cells += [percent(value), "{:+.2f} ({:+.2f} to {:+.2f})".format(*interval) if interval else ""]
            scores.add_row(row.title, *cells, style="bold" if row is comparison.scores[0] else None)
        scores.add_section()
    console.print(scores)

    keys = Table(box=box.HORIZONTALS)
    for heading in ("key", *comparison.names):
        keys.add_column(heading, overflow="fold")
    for key, values in comparison.differing.items():
        keys.add_row(key, *values)
    console.print(keys if comparison.differing else "No key differs.")
    for verdict in comparison.verdicts():
        console.print(verdict, soft_wrap=True)
