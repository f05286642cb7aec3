"""Running a `PanopticModel` on its device."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch

from upsnet.config import TestConfig
from upsnet.errors import InputError
from upsnet.inference.backends import Backend, Device
from upsnet.model import PanopticModel
from upsnet.model.precision import check_precision, in_precision, with_tf32
from upsnet.structures.arrays import Size, to_numpy
from upsnet.structures.batch import Images
from upsnet.structures.outputs import ModelOutput, Segmentation


class TorchBackend(Backend):
    batch_pixels = 1 << 22  # four images of 800x1333

    def __init__(self, model: PanopticModel) -> None:
        self.model, self.config, self.categories = model, model.config, model.categories
        self.device, self.size_multiple = next(model.parameters()).device, model.size_multiple
        _survive_forks()
        # A CPU gains nothing from more tiles at once, and a large image needs the memory.
        self.tile_batch_pixels = 1 << 18 if self.device.type == "cpu" else self.batch_pixels

    def check(self, test: TestConfig) -> None:
        check_precision("test.precision", test.precision, self.device)

    def forward(
        self, images: Sequence[np.ndarray], test: TestConfig, for_ap: bool = False, with_instances: bool = True
    ) -> ModelOutput:
        with self._inference(test):
            return self.model(*self._stacked(images), test, for_ap, with_instances)

    def fuse(
        self, output: ModelOutput, test: TestConfig, sizes: Sequence[Size], with_semantic: bool
    ) -> list[Segmentation]:
        return [found.numpy() for found in self.model.fuse(output, test, sizes, with_semantic)]

    def classify(self, image: np.ndarray, boxes: np.ndarray, test: TestConfig) -> tuple[np.ndarray, np.ndarray]:
        regions = torch.from_numpy(boxes[None]).to(self.device)
        with self._inference(test):
            probabilities, semantic = self.model.classify(*self._stacked([image]), regions)
        return to_numpy(probabilities[0]), to_numpy(semantic[0])

    def _stacked(self, images: Sequence[np.ndarray]) -> Images:
        return Images.stack([torch.from_numpy(image).to(self.device) for image in images])

    @contextmanager
    def _inference(self, test: TestConfig) -> Iterator[None]:
        with torch.no_grad(), with_tf32(test.tf32, self.device), in_precision(test.precision, self.device):
            yield


@cache
def _survive_forks() -> None:
    """Have a forked worker compute on one thread. Torch's pool of threads is not copied, and it would wait for ever."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


def choose_device(device: Device) -> torch.device:
    """Return the device that the user named, or else a GPU if there is one."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if device is None:
        return torch.device("cuda" if gpus else "cpu")
    present = ["cpu", *(f"cuda:{index}" for index in range(gpus))]
    if str(device).replace("cpu:0", "cpu") not in present and not (gpus and str(device) == "cuda"):
        raise InputError(f"There is no device `{device}` here. Choose from: {', '.join(present)}.")
    return torch.device(device)
