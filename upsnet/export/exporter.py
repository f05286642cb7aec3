"""The work of `upsnet export`: from a model file to an ONNX file that has passed its check."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from upsnet import __version__
from upsnet.config import Config, Overrides, TestConfig
from upsnet.config.loading import command_line, updated
from upsnet.data.opening import open_validation
from upsnet.errors import InputError, is_out_of_memory
from upsnet.evaluation.ranks import evenly_spaced
from upsnet.export.assembly import assemble
from upsnet.export.check import (
    ENOUGH_INSTANCES,
    Checked,
    CheckFailedError,
    NamedImage,
    check_detections,
    check_segments,
    generated_images,
)
from upsnet.export.operators import MAX_TOP_K
from upsnet.inference.backends.onnx_runtime import OnnxBackend
from upsnet.inference.backends.pytorch import TorchBackend
from upsnet.inference.inputs import find_inputs
from upsnet.inference.loading import configure
from upsnet.inference.predictor import Predictor
from upsnet.io.channels import UnreadableImage, for_training
from upsnet.io.images import read_pixels
from upsnet.storage.atomic import replacing
from upsnet.weights.model_file import StoredModel, read_model
from upsnet.weights.onnx_file import SUFFIX, is_exported, metadata, read_exported

log = logging.getLogger(__name__)

_LEFT_OUT = {"test.flip": False, "test.extra_sizes": ()}  # what a graph cannot do
_MOST_BYTES = 2**31 - 2**24  # of weights: a protocol buffer ends at 2 GB
_GIVEN_IMAGES, _FOUND_IMAGES = 16, 4  # to check on, at most


def export_model(weights: Path, output: Path, overrides: Overrides = (), images: Sequence[Path] = ()) -> Checked:
    """Write a model as an ONNX file, if that agrees with it on generated images and on some of the user's.

    Those are taken from `images`, which are files or folders, or else from the model's validation data if it is there.
    """
    output = output.expanduser()
    _check_paths(weights, output)
    stored = read_model(weights)
    if sum(tensor.nbytes for tensor in stored.state.values()) > _MOST_BYTES:
        raise InputError(f"{weights}: one ONNX file cannot hold over 2 GB of weights. Train with a smaller backbone.")
    config = configure(stored, stored.config, overrides)
    side = _modest_side(config.test)
    stored = replace(stored, config=_exportable(config, overrides))
    found = _given_images(images, output) if images else _validation_images(stored)
    trial_images = [*(_fitted(image, config, side) for image in found), *generated_images(config.model, side)]
    try:
        with replacing(output) as partial:
            partial.write_bytes(_content(stored))
            checked = _check(stored, partial, trial_images)
    except CheckFailedError as error:
        raise CheckFailedError(
            f"The exported graph differs from {weights}: {error}. Nothing was written. If the backbone is not one that "
            "docs/deployment.md lists, see there what tracing needs; otherwise please report it."
        ) from error
    return checked


def _content(stored: StoredModel) -> bytes:
    """The content of the ONNX file, not yet checked."""
    model = assemble(stored.build(), stored.config.test)
    model.producer_name, model.producer_version = "upsnet", __version__
    weights = {"file": Path(stored.source).name, "checksum": stored.checksum, "step": stored.step}
    for key, value in metadata(model.graph.SerializeToString(), stored.config, stored.categories, weights).items():
        model.metadata_props.add(key=key, value=value)
    return model.SerializeToString()


def _check_paths(weights: Path, output: Path) -> None:
    """Only an earlier export that nobody has changed is replaced."""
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
    """The config without what a graph cannot do. That is refused if it was asked for, and else left out with a word."""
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


def _given_images(paths: Sequence[Path], output: Path) -> list[NamedImage]:
    inputs = find_inputs(paths, output)
    files = [item.path for item in inputs.media if not item.is_video]
    if inputs.problems or not files:
        raise InputError("\n".join(inputs.problems) or "The check takes images, not videos. Give some, or none.")
    return [NamedImage(str(files[i]), read_pixels(files[i])) for i in evenly_spaced(len(files), _GIVEN_IMAGES)]


def _validation_images(stored: StoredModel) -> Iterator[NamedImage]:
    try:
        split = open_validation(stored.config.data, stored.categories, stored.config.data)
    except InputError as error:
        log.debug("%s", error)
        log.info("The model's data is not here. To check the file on your own images too, name some.")
        return
    for index in evenly_spaced(len(split), _FOUND_IMAGES):
        try:
            yield NamedImage(split.info(index).file_name, split.read(index).image)
        except UnreadableImage as error:
            log.warning("%s", error)


def _modest_side(test: TestConfig) -> float:
    """The side of an image that the network is used to seeing at once, in the image's own pixels."""
    return test.size if test.resize_factor is None else min(test.tile or test.size, test.size) / test.resize_factor


def _fitted(image: NamedImage, config: Config, side: float) -> NamedImage:
    """Refuse an image that the model cannot take. Under `test.scale`, cut it down to run whole in modest memory."""
    for_training(image.pixels, config.model.pixel_ranges, image.name)
    if config.test.resize_factor is None:
        return image
    most = max(1, round(2 * side))
    return image._replace(pixels=image.pixels[:most, :most].copy())


def _check(stored: StoredModel, file: Path, images: list[NamedImage]) -> Checked:
    stored = replace(stored, unfinished=False)  # building it for the graph has warned of that
    reference = Predictor(TorchBackend(stored.build()), stored.config.test, warns=False)
    try:
        exported = Predictor(OnnxBackend(read_exported(file)), stored.config.test, warns=False)
        exported.backend.can_tile = reference.backend.can_tile = False  # it is the whole graph that is checked
        checked = check_segments(reference, exported.predict, images)
        if checked.instances >= ENOUGH_INSTANCES or not stored.categories.num_things:
            return checked
        compared = check_detections(reference, exported, images[-2:])
    except Exception as error:
        if type(cause := error.__cause__ or error).__module__.startswith("onnxruntime") and not is_out_of_memory(error):
            raise CheckFailedError(f"ONNX Runtime cannot run it ({str(cause).strip()[:400]})") from error
        raise
    return replace(checked, instances=checked.instances + compared)
