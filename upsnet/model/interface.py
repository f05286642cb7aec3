"""All that training, tuning, evaluation, tiling and export know of a model.

Shapes: B images of H x W pixels with C channels, K semantic channels, T thing classes, R boxes.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor, nn

from upsnet.config import ModelConfig, TestConfig
from upsnet.model.backbones import Backbone, ParameterGroup
from upsnet.model.layers import Conv
from upsnet.structures.arrays import Size
from upsnet.structures.batch import Batch, Losses
from upsnet.structures.categories import Categories
from upsnet.structures.outputs import ModelOutput, Segmentation


class PanopticModel(nn.Module, ABC):
    """A network that learns and predicts panoptic segmentations. `build_model` makes the one that a config names."""

    config: ModelConfig
    categories: Categories
    backbone: Backbone  # which pretrained weights are loaded into
    size_multiple: int  # images are padded to this, and padding shows in the features

    @abstractmethod
    def forward(
        self,
        pixels: Tensor,
        sizes: Tensor,
        test: TestConfig,
        for_ap: bool = False,
        with_instances: bool = True,
        frozen: list[Tensor] | None = None,
    ) -> ModelOutput:
        """Find the semantic logits and the instances of [B, H, W, C] pixels.

        Each image lies top left, and has its (height, width) of the [B, 2] `sizes`. `for_ap` adds the detections that
        AP is scored on. The shapes of the results follow from those of the inputs, so a GPU never waits for the host.
        `frozen` are the images' `frozen_features`, if they were kept.
        """

    @abstractmethod
    def fuse(
        self, output: ModelOutput, test: TestConfig, sizes: Sequence[Size], with_semantic: bool = True
    ) -> list[Segmentation]:
        """Join the heads' outputs into a segmentation of each image, at its (height, width) of `sizes`."""

    @abstractmethod
    def classify(self, pixels: Tensor, sizes: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Return probabilities [B, R, 1 + T] of given [B, R, 4] boxes, background first, and the semantic logits."""

    @abstractmethod
    def losses(self, batch: Batch, frozen: list[Tensor] | None = None) -> Losses:
        """Compute the losses and statistics of a micro-batch. `frozen` are its `frozen_features`, if they were kept."""

    @property
    @abstractmethod
    def metric_names(self) -> tuple[str, ...]:
        """The names of `Losses.terms` and then of `Losses.stats`, in order."""

    @abstractmethod
    def parameter_groups(self) -> dict[str, ParameterGroup]:
        """Say how each trainable parameter is to be optimised, in the order of `named_parameters`."""

    @abstractmethod
    def frozen_features(self, batch: Batch) -> list[Tensor] | None:
        """Compute the part of `losses` that training cannot change, or return None if there is no such part."""

    @abstractmethod
    def compilable_modules(self) -> list[nn.Module]:
        """List the modules that are worth compiling. Each takes [B, C, h, w] maps, or a list of them, of any size."""

    def fold_norms(self) -> None:
        """Make frozen norms part of the weights, for export. The tensors then no longer fit a model file."""
        for layer in self.modules():
            if isinstance(layer, Conv):
                layer.fold_norm()
