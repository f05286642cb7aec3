"""From an exported ONNX file and an image to a `Prediction`, without torch."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn, overload

import numpy as np

from upsnet.config import Config, Overrides, override
from upsnet.config.changes import settings
from upsnet.config.loading import command_line, updated
from upsnet.errors import InputError
from upsnet.inference.onnx_session import Session
from upsnet.inference.prediction import Prediction
from upsnet.inference.sizing import Size, input_size
from upsnet.inference.warnings import InputWarnings
from upsnet.io.channels import for_model, to_rgb
from upsnet.io.images import ImageSource, as_pixels
from upsnet.weights.onnx_file import ExportedModel

if TYPE_CHECKING:
    from upsnet.inference.predictor import Device

log = logging.getLogger(__name__)

_BUILT_IN = ("model.", "test.")
_UNNAMED = "the image"


class OnnxPredictor:
    """Call it like a `Predictor`, with an image or a list of them. Its settings are built in, and it never tiles."""

    def __init__(self, exported: ExportedModel, device: Device = None, *, warns: bool = True) -> None:
        self.exported, self.test = exported, exported.config.test
        self._session = Session(exported.path, device)
        self._classes = {category.id: index for index, category in enumerate(exported.categories)}
        self._cautions, self._warns = InputWarnings(exported.config.model, exported=True), warns
        if exported.is_changed:
            log.warning(
                "%s has changed since it was exported and checked. Unless you changed it, as by quantising, it is "
                "damaged: copy it again.",
                exported.source,
            )

    @overload
    def __call__(self, image: ImageSource, **thresholds: object) -> Prediction: ...
    @overload
    def __call__(
        self, image: list[ImageSource] | tuple[ImageSource, ...], **thresholds: object
    ) -> list[Prediction]: ...

    def __call__(
        self, image: ImageSource | Sequence[ImageSource], **thresholds: object
    ) -> Prediction | list[Prediction]:
        """A prediction for an image, or a list of them for a list. Thresholds for one call are refused."""
        for name in (name for name, value in thresholds.items() if value is not None):
            if name not in type(self.test).model_fields:
                raise TypeError(f"A predictor takes no argument `{name}`.")
            _refuse(self.exported, f"test.{name}")
        if isinstance(image, list | tuple):
            return [self(each) for each in image]
        pixels = as_pixels(image, float_arrays=self.exported.config.model.pixel_ranges is not None)  # type: ignore[arg-type]
        return self.predict(pixels, image if isinstance(image, str | os.PathLike) else _UNNAMED)

    def predict(self, pixels: np.ndarray, name: object = _UNNAMED) -> Prediction:
        """The prediction for decoded [H, W, C] pixels, which are not copied. `name` stands for them in messages."""
        categories, size = self.exported.categories, (pixels.shape[0], pixels.shape[1])
        taken = for_model(pixels, self.exported.config.model.pixel_ranges, name)
        self._cautions.check_values(pixels, name)
        ids, category_ids, scores = self._session(np.ascontiguousarray(taken))
        classes = np.array([self._classes[id_] for id_ in category_ids.tolist()], np.int64)
        if self._warns:
            self._cautions.check_scale(size, self.input_size(size), self.test, name)
            self._cautions.check_count(int((classes >= categories.num_stuff).sum()), self.test, name)
        return Prediction(to_rgb(pixels), ids, classes, scores, categories)

    def input_size(self, size: Size) -> Size:
        """The (height, width) at which the network sees an image of `size`."""
        return input_size(size, self.test)


def configure(exported: ExportedModel, config: Config, overrides: Overrides) -> Config:
    """`config` with the file's `model` and `test`, under `overrides`, which may change neither."""
    built_in, own = settings(exported.config), {"model": exported.config.model, "test": exported.config.test}
    config = override(config.model_copy(update=own), overrides)
    config = updated(config, {key: built_in[key] for key in config.auto})
    changed = [key for key, value in settings(config).items() if key.startswith(_BUILT_IN) and value != built_in[key]]
    if changed:  # one setting can bring others along, so name the one that was given
        _refuse(exported, next((key for key in changed if key in command_line(overrides).values), changed[0]))
    return config


def _refuse(exported: ExportedModel, key: str) -> NoReturn:
    raise InputError(
        f"{exported.source}: `{key}` is built into the file, as {settings(exported.config)[key]}. Leave it out, give "
        "it to `upsnet export`, or use the .safetensors file."
    )
