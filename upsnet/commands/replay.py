"""`upsnet replay`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from upsnet.commands.arguments import add_settings

SUMMARY = "rerun a bad step, and name the first module with a non-finite value"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("record", type=Path, metavar="RECORD", help="the record that the bad step left")
    add_settings(parser)


def run(args: Namespace) -> None:
    from upsnet.training.replay import replay

    replay(args.record, args.settings)
