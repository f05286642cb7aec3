"""`upsnet predict`."""

import logging
import math
import signal
import threading
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from upsnet.commands.arguments import add_model, add_paths_and_settings, check_settings
from upsnet.errors import InputError, TerminatedError
from upsnet.inference.writers import WRITERS, check_format

if TYPE_CHECKING:
    from upsnet.visualization.drawing import Style

log = logging.getLogger(__name__)

SUMMARY = "segment images, folders or videos"
MEMORY_ADVICE = "Lower `test.size` or `test.scale`, or work in smaller tiles with `test.tile`."


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--output", required=True, type=Path, metavar="DIR", help="the folder for the results")
    parser.add_argument(
        "--format",
        action="append",
        default=[],
        metavar="F[,F]",
        help=f"also write these formats, each to the folder of its name: {', '.join(WRITERS)}",
    )
    parser.add_argument(
        "--simplify",
        type=float,
        default=0,
        metavar="PIXELS",
        help="give labelme and yolo polygons fewer points, which may stray this far; unless given, they are exact",
    )
    overlays = parser.add_argument_group("overlays")
    overlays.add_argument("--no-overlays", action="store_true", help="draw none, which saves time")
    overlays.add_argument("--opacity", type=float, metavar="X", help="of the tint, from 0 to 1; unless given, 0.45")
    overlays.add_argument("--outlines-only", action="store_true", help="draw no tint")
    overlays.add_argument(
        "--hide", action="append", default=[], metavar="CLASS[,CLASS]", help="leave these classes out of the overlays"
    )
    overlays.add_argument("--legend", action="store_true", help="list the classes and counts in a corner")
    overlays.add_argument("--no-labels", action="store_true", help="write no names and scores on the segments")
    add_paths_and_settings(parser, "INPUT", "images, folders or videos")


def run(args: Namespace) -> None:
    if not args.paths:
        args.parser.error("give at least one image, folder or video")
    if not 0 <= args.simplify < math.inf:
        args.parser.error("--simplify takes a number of pixels, such as 1")
    check_settings(args.settings)
    formats = [name.strip().lower() for names in args.format for name in names.split(",") if name.strip()]
    for name in formats:
        check_format(name)
    style = _style(args)
    from upsnet.inference.files import predict_files

    with _deferring_sigterm(args.output) as check_stop:
        summary = predict_files(
            args.weights,
            args.paths,
            args.output,
            overrides=args.settings,
            device=args.device,
            formats=formats,
            tolerance=args.simplify,
            style=style,
            check_stop=check_stop,
        )
    if summary.count:
        log.info("The results are in %s (images and frames: %d)", args.output, summary.count)
    if summary.problems:
        more = f" (and {len(summary.problems) - 1} more, listed above)" if summary.problems[1:] else ""
        raise InputError(f"Not every input could be read: {summary.problems[0]}{more}")


def _style(args: Namespace) -> "Style | None":
    """How the overlays are to look, or None if there are to be none."""
    from upsnet.visualization.drawing import Style

    opacity = Style.opacity if args.opacity is None else args.opacity
    style = Style(opacity, args.outlines_only, tuple(args.hide), not args.no_labels, args.legend)
    if args.no_overlays and style != Style():
        args.parser.error("--no-overlays leaves nothing for the other options of overlays to change")
    return None if args.no_overlays else style


@contextmanager
def _deferring_sigterm(output: Path) -> Iterator[Callable[[], None]]:
    """Yield a function that raises once SIGTERM has come, so that the work ends between images. A second one kills."""
    received = threading.Event()

    def on_signal(*_: object) -> None:
        received.set()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def check_stop() -> None:
        if received.is_set():
            raise TerminatedError(f"Ended by SIGTERM. {output / 'panoptic.json'} lists the images that are done.")

    if threading.current_thread() is not threading.main_thread():  # only that one can handle signals
        yield check_stop
        return
    previous = signal.signal(signal.SIGTERM, on_signal)
    try:
        yield check_stop
    finally:
        signal.signal(signal.SIGTERM, previous)
