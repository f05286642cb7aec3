"""`upsnet suggest`."""

import os
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from upsnet.commands.arguments import add_paths_and_settings, check_settings

SUMMARY = "choose the images to label next, and print their paths"
RECIPE = "small"  # whose backbone describes the images


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--count", type=int, required=True, metavar="N", help="how many images to choose")
    weights_help = "a model.safetensors: prefer what it doubts, and skip what it was trained or validated on"
    parser.add_argument("--weights", type=Path, metavar="W", help=weights_help)
    parser.add_argument("--device", help="such as cpu or cuda:1; unless given, a GPU where there is one")
    add_paths_and_settings(parser, "DIR", "folders of images, searched at any depth")


def run(args: Namespace) -> None:
    if not args.paths:
        args.parser.error("give the folder of images as DIR")
    if args.count < 1:
        args.parser.error("--count must be at least 1")
    if other := next((word for word in args.settings if not word.startswith("model.backbone.")), None):
        args.parser.error(f"{other} has no effect here; only the keys under model.backbone do")
    check_settings(args.settings, RECIPE)
    from upsnet.config import load_config
    from upsnet.inference.suggestion import suggest

    backbone = load_config(RECIPE, args.settings).model.backbone
    for path in suggest(args.paths, args.count, backbone, args.weights, args.device):
        sys.stdout.buffer.write(os.fsencode(path) + b"\n")  # a script must be able to open each line
