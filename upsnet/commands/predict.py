"""`upsnet predict`."""

import logging
import math
import signal
import threading
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from upsnet.commands.arguments import add_model, add_paths_and_settings, check_settings
from upsnet.errors import InputError, TerminatedError
from upsnet.inference.writers import WRITERS, check_format

log = logging.getLogger(__name__)

SUMMARY = "segment images, folders or videos"
MEMORY_ADVICE = "Lower `test.size` and `test.max_size`, or cut very large images into tiles."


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
            check_stop=check_stop,
        )
    if summary.count:
        log.info("The results are in %s (images and frames: %d)", args.output, summary.count)
    if summary.problems:
        more = f" (and {len(summary.problems) - 1} more, listed above)" if summary.problems[1:] else ""
        raise InputError(f"Not every input could be read: {summary.problems[0]}{more}")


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
