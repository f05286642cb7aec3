"""`upsnet predict`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from upsnet.commands.arguments import add_model, add_paths_and_settings, check_settings

SUMMARY = "segment images, folders or videos"


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--output", required=True, type=Path, metavar="DIR", help="the folder for the results")
    add_paths_and_settings(parser, "INPUT", "images, folders or videos")


def run(args: Namespace) -> None:
    if not args.paths:
        args.parser.error("give at least one image, folder or video")
    check_settings(args.settings)
    from upsnet.inference.command import predict

    predict(args.weights, args.paths, args.output, args.settings, args.device)
