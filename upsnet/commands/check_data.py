"""`upsnet check-data`."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from upsnet.commands.arguments import add_paths_and_settings, check_settings

SUMMARY = "check every image and label of a data set"
RECIPE = "small_r18"  # whose training size and anchors the objects are held against, unless overridden


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--output", type=Path, metavar="PATH", help="where to put the sheet of labelled samples")
    add_paths_and_settings(parser, "ROOT", "the data set's folder, or several to join")


def run(args: Namespace) -> int:
    check_settings(args.settings, RECIPE)
    if not args.paths:
        args.parser.error("give the data set's folder as ROOT")
    return check_data(args.paths, args.settings, args.json, args.output)


def check_data(roots: Sequence[Path], settings: Sequence[str], as_json: bool, output: Path | None) -> int:
    """Print the findings. The exit code is 1 if the data cannot be trained on."""
    from upsnet.commands.data_findings import collect_findings, print_findings
    from upsnet.commands.data_sheet import write_sheet
    from upsnet.config.loading import load_config, updated
    from upsnet.console import progress
    from upsnet.data.inspection import Inspection

    config = load_config(RECIPE, settings)
    config = config if config.data.root else updated(config, {"data.root": roots})
    inspection = Inspection(config.data)
    with progress(sum(len(index) for index in inspection.indexes.values()), "Checking") as bar:
        inspection.run(bar.advance)
    findings = collect_findings(inspection, config)
    if inspection.train and (sheet := write_sheet(inspection.train, roots, output)):
        findings["sheet"] = str(sheet)
    if as_json:
        print(json.dumps(findings, indent=1))
    else:
        print_findings(findings)
    return 0 if inspection.trainable else 1
