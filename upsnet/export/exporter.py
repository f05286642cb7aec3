"""The work of `upsnet export`: from a model file to an ONNX file that has passed its check."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx

from upsnet.config import Config, Overrides, TestConfig
from upsnet.config.loading import command_line, updated
from upsnet.errors import InputError
from upsnet.export.check import (
    FOUND_IMAGES,
    GIVEN_IMAGES,
    Checked,
    CheckFailedError,
    check_file,
    check_int8_file,
    trial_images,
)
from upsnet.export.graph import BOOL, FLOAT, INT64, UINT8, Graph
from upsnet.export.int8 import quantised
from upsnet.export.operators import MAX_TOP_K, input_size, resize
from upsnet.export.panoptic_head import fuse
from upsnet.export.tracing import add_network
from upsnet.inference.fitting import PROPOSALS_AN_OBJECT
from upsnet.inference.loading import configure
from upsnet.io.channels import for_model
from upsnet.model import PanopticModel
from upsnet.storage.atomic import replacing
from upsnet.structures.outputs import Detections
from upsnet.weights.model_file import read_model
from upsnet.weights.onnx_file import (
    MIN_SCORE,
    NETWORK_OUTPUTS,
    RESIZED,
    SUFFIX,
    file_content,
    is_exported,
    read_exported,
)

log = logging.getLogger(__name__)

_LEFT_OUT = {"test.flip": False, "test.extra_sizes": ()}  # what a graph cannot do
_THING_OUTPUTS: dict[str, list[int | str | None]] = {
    "thing_boxes": ["things", 4],
    "thing_masks": ["things", None, None],
}
_MOST_BYTES = 2**31 - 2**24  # of weights: a protocol buffer ends at 2 GB


def export_model(
    weights: Path, output: Path, overrides: Overrides = (), images: Sequence[Path] = (), int8: bool = False
) -> Checked:
    """Write a model as an ONNX file, if that agrees with it on generated images and on some of the user's.

    Those are taken from `images`, which are files or folders, or else from the model's validation data if it is there.
    With `int8`, the graph that has passed is quantised on half of them, and checked again on all.
    """
    output = output.expanduser()
    _check_paths(weights, output)
    stored = read_model(weights)
    if sum(tensor.nbytes for tensor in stored.state.values()) > _MOST_BYTES:
        raise InputError(f"{weights}: one ONNX file cannot hold over 2 GB of weights. Train with a smaller backbone.")
    config = _exportable(configure(stored, stored.config, overrides), overrides)
    stored = replace(stored, config=config)
    trials = trial_images(stored, images, output, GIVEN_IMAGES if int8 else FOUND_IMAGES)
    real, generated = ([image for image in trials if image.is_generated == wanted] for wanted in (False, True))
    if int8 and not real:
        raise InputError("`--int8` needs images like those that the file will get. Name a folder of them.")
    origin = {"file": Path(stored.source).name, "checksum": stored.checksum, "step": stored.step}
    remedy = "If the backbone is not one that docs/deployment.md lists, see there what tracing needs; otherwise "
    remedy += "please report it."

    def content(graph: onnx.ModelProto) -> bytes:
        return file_content(graph, config, stored.categories, origin, stored.learnt)

    try:
        with replacing(output) as partial:
            partial.write_bytes(content(assemble(stored.build(), config.test)))
            if not int8:
                return check_file(partial, stored, trials)
            check_file(partial, stored, [real[0], *generated])  # the looser check below would hide a fault in tracing
            remedy = "Name more images that are like the training images, or leave out `--int8`."
            # The generated images' strong colours leave room for images unlike the samples.
            samples = [for_model(each.pixels, config.model.pixel_ranges, each.name) for each in real[::2] + generated]
            partial.write_bytes(content(quantised(onnx.load(partial, "protobuf"), samples)))
            return check_int8_file(partial, stored, real)
    except CheckFailedError as error:
        raise CheckFailedError(
            f"The exported graph differs from {weights}: {error}. Nothing was written. {remedy}"
        ) from error


def assemble(model: PanopticModel, test: TestConfig) -> onnx.ModelProto:
    """Build the graph from `image` to `ids`, `category_ids`, `scores`, `is_full` and perhaps the things' own masks."""
    graph, config = Graph(), model.config
    image = graph.input("image", FLOAT if config.pixel_ranges else UINT8, ["height", "width", config.image_channels])
    original = image.size(0), image.size(1)
    resized = graph.rename(resize(image, original, input_size(original, test)), RESIZED)

    min_score = graph.rename(graph.constant(test.lowest_threshold, FLOAT), MIN_SCORE)
    semantic, *columns = map(graph.rename, add_network(model, test, resized, min_score), NETWORK_OUTPUTS)

    found, size = Detections(*columns) if columns else None, (resized.size(0), resized.size(1))
    ids, category_ids, scores, *things = list(fuse(semantic, found, size, original, model.categories, config, test))
    slots = min(test.max_instances, config.rpn.test_proposals // PROPOSALS_AN_OBJECT + 1)
    is_full = (columns[1] > min_score).to(INT64).reduce("Sum") >= slots if columns else graph.constant(False, BOOL)
    return graph.model(
        {
            "ids": (ids, ["height", "width"]),
            "category_ids": (category_ids, ["segments"]),
            "scores": (scores, ["segments"]),
            "is_full": (is_full, []),  # a cap was reached, so objects may be missing
            **dict(zip(_THING_OUTPUTS, zip(things, _THING_OUTPUTS.values(), strict=False), strict=False)),
        }
    )


def _check_paths(weights: Path, output: Path) -> None:
    """Refuse paths of the wrong kind, and an `output` that holds anything but an unchanged earlier export."""
    if is_exported(weights):
        raise InputError(f"{weights}: is an ONNX file already. Give `--weights` the .safetensors file.")
    if not is_exported(output):
        raise InputError(f"{output}: `--output` must end in {SUFFIX}, by which the other commands know the file.")
    if not os.path.lexists(output):
        return
    taken = InputError(f"{output}: exists, and is not as `upsnet export` wrote it. Move it, or choose another name.")
    try:
        is_ours = output.is_file() and not read_exported(output).is_changed
    except InputError as error:
        raise taken from error
    if not is_ours:
        raise taken


def _exportable(config: Config, overrides: Overrides) -> Config:
    """Return the config without the settings that a graph cannot follow. Refuse those that `overrides` ask for."""
    test, asked = config.test, command_line(overrides).values
    for key in _LEFT_OUT:
        if getattr(test, key.removeprefix("test.")) and key in asked:
            raise InputError(f"An ONNX file runs each image once, so it cannot follow `{key}`. Leave it out.")
    if test.precision != "float32" and "test.precision" in asked:
        raise InputError("An ONNX file computes in float32, so it cannot follow `test.precision`. Leave it out.")
    if test.flip or test.extra_sizes:
        log.warning("The file leaves out test-time augmentation (`test.flip` and `test.extra_sizes`).")
    if test.tile or test.scale:
        log.info(
            "upsnet works through large images in tiles with this file too. Any other program runs each image whole: "
            "memory then grows with the pixels, and `test.max_instances`=%d holds for all of them.",
            test.max_instances,
        )
    caps = {"test.max_instances": test.max_instances, "model.rpn.test_proposals": config.model.rpn.test_proposals}
    for key in (key for key, cap in caps.items() if cap > MAX_TOP_K):
        log.warning("`%s` is %d. If the file is for TensorRT, set it to %d or less.", key, caps[key], MAX_TOP_K)
    return updated(config, _LEFT_OUT | {"test.precision": "float32"})
