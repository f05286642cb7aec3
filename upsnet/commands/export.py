"""`upsnet export`."""

import logging
from argparse import ArgumentParser, Namespace
from importlib.util import find_spec
from pathlib import Path

from upsnet.commands.arguments import add_paths_and_settings, add_weights, check_settings
from upsnet.errors import InputError

log = logging.getLogger(__name__)

SUMMARY = "write a model as one ONNX file, from pixels to id map"
MEMORY_ADVICE = "Lower `test.size` or `test.scale`, or check on smaller images."


def add_arguments(parser: ArgumentParser) -> None:
    add_weights(parser, "a model.safetensors, or a published .pth checkpoint")
    parser.add_argument("--output", required=True, type=Path, metavar="M.onnx", help="the file to write")
    parser.add_argument("--int8", action="store_true", help="quantise the backbone, for a smaller and quicker file")
    meaning = "images or folders to check the file on, and to calibrate --int8; unless given, some validation images"
    add_paths_and_settings(parser, "IMAGE", meaning, required=False)


def run(args: Namespace) -> None:
    from upsnet.weights.onnx_file import INSTALL

    check_settings(args.settings)
    for package in ("onnx", "onnxruntime"):
        if find_spec(package) is None:
            raise InputError(f"`upsnet export` needs `{package}`. {INSTALL}")
    from upsnet.export.exporter import export_model

    checked = export_model(args.weights, args.output, args.settings, args.paths, args.int8)
    if checked.fidelity is not None:
        log.info(
            "Wrote %s (%.0f MB). Its segments have PQ %.1f against the float model's, on %d images. `upsnet eval` "
            "scores it against labels.",
            *(args.output, args.output.expanduser().stat().st_size / 1e6, 100 * checked.fidelity, checked.images),
        )
        return
    log.info(
        "Wrote %s (%.0f MB). It agrees with the PyTorch model on %.2f%% of the pixels of %d images, with %d instances.",
        *(args.output, args.output.expanduser().stat().st_size / 1e6),
        *(100 * checked.agreement, checked.images, checked.instances),
    )
