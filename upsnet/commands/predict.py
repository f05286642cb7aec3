"""`upsnet predict`."""

import importlib.util
import logging
import math
import os
import signal
import sys
import threading
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from upsnet.commands.arguments import add_model, add_paths_and_settings, check_settings
from upsnet.errors import InputError
from upsnet.inference.writers import WRITERS, check_format

if TYPE_CHECKING:
    from upsnet.inference.backends import Device
    from upsnet.inference.files import Ranks
    from upsnet.inference.writers.panoptic import Options
    from upsnet.visualization.drawing import Style

log = logging.getLogger(__name__)

SUMMARY = "segment images, folders or videos"
MEMORY_ADVICE = "Lower `test.size` or `test.scale`, or work in smaller tiles with `test.tile`."


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--output", required=True, type=Path, metavar="DIR", help="the folder for the results")
    parser.add_argument(
        "--devices", type=int, default=1, metavar="N", help="share the inputs among N ranks, one per GPU"
    )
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
    parser.add_argument(
        "--pixel-size",
        metavar="SIZE",
        help="such as 0.65um, for csv measurements in real units; unless given, that of OME, ImageJ or GeoTIFF files",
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


def run(args: Namespace) -> int:
    from upsnet.distributed.launcher import Launcher, run_ranks

    launcher = Launcher.detect()
    options = _options(args)
    if args.devices < 1 or not (launcher.alone or args.devices in (1, launcher.size)):
        args.parser.error("--devices takes a number from 1, and starts the ranks itself: use it without a launcher")
    if launcher.alone and args.devices == 1:
        from upsnet.inference.files import Alone

        problems = _predict(args, options, args.device, Alone())
    elif importlib.util.find_spec("torch") is None:
        raise InputError("Ranks meet through PyTorch, which is not installed. Install it, or run one process.")
    elif launcher.alone:
        return run_ranks([sys.executable, "-P", "-m", "upsnet", *args.argv], args.devices)
    else:
        problems = _predict_as_a_rank(args, options)
    if problems:
        more = f" (and {len(problems) - 1} more, listed above)" if problems[1:] else ""
        raise InputError(f"Not every input could be read: {problems[0]}{more}")
    return 0


def _options(args: Namespace) -> "Options":
    """Check the arguments, before the seconds that loading a model takes."""
    if not args.paths:
        args.parser.error("give at least one image, folder or video")
    if not 0 <= args.simplify < math.inf:
        args.parser.error("--simplify takes a number of pixels, such as 1")
    check_settings(args.settings)
    asked = [*args.format, *["csv"] * (args.pixel_size is not None)]
    formats = list(dict.fromkeys(",".join(asked).lower().replace(",", " ").split()))
    for name in formats:
        check_format(name)
    from upsnet.inference.writers.panoptic import Options
    from upsnet.io.pixel_size import parse_pixel_size

    pixel_size = None if args.pixel_size is None else parse_pixel_size(args.pixel_size)
    return Options(formats, args.simplify, _style(args), pixel_size)


def _predict_as_a_rank(args: Namespace, options: "Options") -> list[str]:
    import torch

    from upsnet.distributed.job import join
    from upsnet.weights.onnx_file import is_exported

    with join(args.device or ("cpu" if is_exported(args.weights) else None), memory_advice=MEMORY_ADVICE) as cluster:
        os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))  # ONNX Runtime's share of the cores
        cluster.watchdog.note("predicting")
        return _predict(args, options, cluster.device, cluster)


def _predict(args: Namespace, options: "Options", device: "Device", ranks: "Ranks") -> list[str]:
    """Do this rank's share. Rank 0 returns a message for each input that has no result."""
    from upsnet.inference.files import predict_files
    from upsnet.inference.inputs import find_inputs
    from upsnet.inference.loading import build_predictor, configure, read_weights
    from upsnet.inference.provenance import Provenance, inference_settings

    inputs = find_inputs([] if ranks.rank else args.paths, args.output)
    inputs.warn_of_skipped()
    if not inputs.media and not ranks.rank:
        raise InputError("\n".join(inputs.problems))
    stored = read_weights(args.weights, device)
    config = configure(stored, stored.config, args.settings)
    provenance = Provenance(str(args.weights.expanduser().absolute()), stored.checksum, inference_settings(config))
    predictor = build_predictor(stored, config, device)
    del stored  # its tensors would stay in memory beside the model's
    if options.style:
        options.style.shown(predictor.categories)  # refuses an unknown class before any work
    for problem in inputs.problems:
        log.warning("%s", problem)
    if ranks.rank:  # from here on each has its own images to warn of
        logging.getLogger("upsnet").setLevel(logging.WARNING)
    with _deferring_sigterm() as stop:
        count = predict_files(predictor, provenance, inputs, args.output, options, stop, ranks)
    if count:
        log.info("The results are in %s (images and frames: %d)", args.output, count)
    return inputs.problems


def _style(args: Namespace) -> "Style | None":
    """Return how the overlays are to look, or None if there are to be none."""
    from upsnet.visualization.drawing import Style

    opacity = Style.opacity if args.opacity is None else args.opacity
    style = Style(opacity, args.outlines_only, tuple(args.hide), not args.no_labels, args.legend)
    if args.no_overlays and style != Style():
        args.parser.error("--no-overlays leaves nothing for the other options of overlays to change")
    return None if args.no_overlays else style


@contextmanager
def _deferring_sigterm() -> Iterator[threading.Event]:
    """Yield an event that SIGTERM sets, so that the work ends between images. A second one kills."""
    received = threading.Event()

    def on_signal(*_: object) -> None:
        received.set()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # only that one can handle signals
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, on_signal))
        yield received
