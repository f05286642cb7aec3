"""From a model file and an image to a `Prediction`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from upsnet.config import Config, TestConfig, override
from upsnet.config.loading import flatten, updated
from upsnet.data.images import read_image
from upsnet.data.transforms import resize_image
from upsnet.errors import InputError
from upsnet.inference.prediction import Prediction
from upsnet.model import Segmentation, UPSNet, View
from upsnet.structures import Categories
from upsnet.weights.model_file import StoredModel, read_model

Device = str | torch.device | None
# The only keys under `model` that can change after training.
ADJUSTABLE_KEYS = ("model.rpn.test_proposals", "model.rpn.nms_threshold")


class Predictor:
    """Call it with an RGB array or the path of an image."""

    def __init__(self, model: UPSNet, test: TestConfig) -> None:
        self.model, self.test = model, test
        self.device = next(model.parameters()).device

    def __call__(self, image: np.ndarray | str | os.PathLike[str]) -> Prediction:
        rgb = read_image(Path(image)) if isinstance(image, str | os.PathLike) else _as_rgb(image)
        return as_prediction(rgb, self.segment(rgb), self.model.categories)

    @torch.no_grad()
    def segment(self, rgb: np.ndarray, detections: bool = False) -> Segmentation:
        """The model's own output for a uint8 [H, W, 3] image, on its device."""
        images = [self._resized(rgb, size) for size in dict.fromkeys([self.test.size, *self.test.extra_sizes])]
        views = [View(image, False) for image in images[1:]]
        if self.test.flip:
            views += [View(image.flip(1), True) for image in images]
        return self.model.predict(images[0], (rgb.shape[0], rgb.shape[1]), self.test, views, detections)

    def _resized(self, rgb: np.ndarray, size: int) -> Tensor:
        max_size = max(1, round(self.test.max_size * size / self.test.size))
        return torch.tensor(resize_image(rgb, size, max_size), device=self.device)


def load(path: str | os.PathLike[str], device: Device = None, overrides: Sequence[str] = ()) -> Predictor:
    """Load a model file onto `device`, or else a GPU where there is one. `overrides` are like `["test.size=512"]`."""
    stored = read_model(Path(path))
    return build_predictor(stored, configure(stored, stored.config, overrides), device)


def configure(stored: StoredModel, config: Config, overrides: Sequence[str]) -> Config:
    """`config` with the stored model's network and fitted values, under `overrides`."""
    config = override(config.model_copy(update={"model": stored.config.model}), overrides)
    trained = dict(flatten(stored.config.model_dump()))
    config = updated(config, {key: trained[key] for key in config.auto})
    for key, value in flatten(config.model.model_dump(), "model."):
        if value != trained[key] and key not in ADJUSTABLE_KEYS:
            raise InputError(
                f"`{key}` is {trained[key]} in the weights, and cannot change after training. Leave it out."
            )
    return config


def build_predictor(stored: StoredModel, config: Config, device: Device) -> Predictor:
    chosen = _choose_device(device)
    return Predictor(replace(stored, config=config).build().to(chosen), config.test)


def as_prediction(rgb: np.ndarray, found: Segmentation, categories: Categories) -> Prediction:
    ids, classes, scores = (tensor.cpu().numpy() for tensor in (found.ids, found.classes, found.scores.float()))
    return Prediction(rgb, ids, classes, scores, categories)


def _choose_device(device: Device) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if device is None:
        return torch.device("cuda" if gpus else "cpu")
    present = ["cpu", *(f"cuda:{index}" for index in range(gpus))]
    if str(device).replace("cpu:0", "cpu") not in present and not (gpus and str(device) == "cuda"):
        raise InputError(f"There is no device `{device}` here. Choose from: {', '.join(present)}.")
    return torch.device(device)


def _as_rgb(image: np.ndarray) -> np.ndarray:
    """A private uint8 [H, W, 3] copy of a grey, RGB or RGBA array, or of a Pillow image."""
    array = np.asarray(image.convert("RGB") if hasattr(image, "convert") else image)
    if array.ndim == 2:
        array = array[..., None]
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] not in (1, 3, 4) or array.size == 0:
        raise InputError(
            f"The image is {array.dtype} of shape {list(array.shape)}. "
            "Give a path, or a uint8 array of shape [height, width, 3] in RGB order."
        )
    return np.ascontiguousarray(array[..., [0, 0, 0] if array.shape[2] == 1 else [0, 1, 2]])
