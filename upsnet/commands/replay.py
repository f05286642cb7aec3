"""`upsnet replay`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from upsnet.commands.arguments import add_settings, check_settings

SUMMARY = "rerun a bad step, and name the first module with a non-finite value"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("record", type=Path, metavar="RECORD", help="the record that the bad step left")
    add_settings(parser)


def run(args: Namespace) -> None:
    check_settings(args.settings)
    from upsnet.console import console
    from upsnet.training.replay import replay

    console.print(replay(args.record, args.settings), soft_wrap=True)
