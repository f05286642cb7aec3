"""`upsnet import`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

SUMMARY = "convert a published UPSNet checkpoint"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE.pth", help="the checkpoint")
    parser.add_argument("--output", required=True, type=Path, metavar="W", help="the model file to write")


def run(args: Namespace) -> None:
    from upsnet.weights.model_file import import_checkpoint

    import_checkpoint(args.file, args.output)
