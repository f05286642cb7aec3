"""`upsnet check-data`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from upsnet.commands.arguments import add_paths_and_settings

SUMMARY = "check every image and label of a data set"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--output", type=Path, metavar="PATH", help="where to put the sheet of labelled samples")
    add_paths_and_settings(parser, "ROOT", "the data set's folder")


def run(args: Namespace) -> int:
    if len(args.paths) != 1:
        args.parser.error("give exactly one folder as ROOT")
    from upsnet.data.check import check_data

    return check_data(args.paths[0], args.settings, args.json, args.output)
