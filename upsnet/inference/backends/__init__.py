"""What runs the network for a `Predictor`: PyTorch for a model file, or ONNX Runtime for an exported one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from upsnet.config import ModelConfig, TestConfig
from upsnet.structures.arrays import Size
from upsnet.structures.categories import Categories
from upsnet.structures.outputs import ModelOutput, Segmentation

if TYPE_CHECKING:
    import torch

Device: TypeAlias = "str | torch.device | None"


class Backend(ABC):
    """A loaded model. Images are [H, W, C] pixels of the type that the model takes. Threads may share a backend."""

    config: ModelConfig
    categories: Categories
    is_exported = False  # then it has no detections for AP, and cannot `classify`
    can_tile = True
    size_multiple = 1  # only images that are padded to the same size share a batch
    batch_pixels = tile_batch_pixels = 0  # the most input pixels that are worth running at once

    @abstractmethod
    def check(self, test: TestConfig) -> None:
        """Refuse settings that this backend cannot follow."""

    @abstractmethod
    def forward(
        self, images: Sequence[np.ndarray], test: TestConfig, for_ap: bool = False, with_instances: bool = True
    ) -> ModelOutput:
        """Run `PanopticModel.forward` on a batch of resized images."""

    @abstractmethod
    def fuse(
        self, output: ModelOutput, test: TestConfig, sizes: Sequence[Size], with_semantic: bool
    ) -> list[Segmentation]:
        """Run `PanopticModel.fuse`, and return its results as NumPy arrays."""

    def segment_whole(self, image: np.ndarray, test: TestConfig) -> Segmentation | None:
        """Resize, run and fuse an image in one call, or return None if the backend has no such call for `test`."""
        return None

    def classify(self, image: np.ndarray, boxes: np.ndarray, test: TestConfig) -> tuple[np.ndarray, np.ndarray]:
        """Run `PanopticModel.classify` on one resized image and its [R, 4] boxes."""
        raise TypeError("Only a model file can classify given boxes.")
