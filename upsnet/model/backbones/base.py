"""What a backbone must provide, and the table from which `model.backbone.name` chooses one."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self, TypeVar

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from upsnet.config.model import BackboneConfig
from upsnet.config.section import Section
from upsnet.errors import InputError
from upsnet.plugins import ADVICE, load_plugins

TIMM = "timm/NAME"  # the one row of the table for all of timm's models


class ParameterGroup(NamedTuple):
    """How the optimiser is to treat a parameter."""

    pretrained: bool = False  # its rate is multiplied by `train.backbone_lr_factor`
    lr_scale: float = 1.0  # and by this
    bias: bool = False  # and by `train.bias_lr_factor`
    decays: bool = True  # weight decay applies
    hidden_matrix: bool = False  # Muon may orthogonalise its updates
    layers_above: int = 0  # in the backbone; its rate is multiplied by `train.backbone_layer_decay` for each


def default_group(name: str, parameter: Tensor) -> ParameterGroup:
    """Return the group of a new layer's parameter. Matrices decay; biases and the scales of norms do not."""
    return ParameterGroup(bias=name.endswith("bias"), decays=parameter.ndim > 1)


class Backbone(nn.Module):
    """Turns normalised images into feature maps. A subclass sets `channels` and defines `forward`.

    The maps may have any strides. Four maps become P2 to P5 in their order; of any other number, each level takes the
    one nearest to it in stride. The pyramid resizes a map whose stride is not its level's.
    """

    channels: Sequence[int]  # of each map, finest first
    strides: Sequence[int] = (4, 8, 16, 32)  # of each map, in pixels
    size_multiple: int = 1  # images are padded to a multiple of this, and of every stride
    pixel_mean: Sequence[float] = (123.675, 116.28, 103.53)  # of red, green and blue in 0-255; these are ImageNet's
    pixel_std: Sequence[float] = (58.395, 57.12, 57.375)
    stem_weight: str | None = None  # names the first convolution's weight, which then adapts to other than 3 channels
    default_weights: str | None = None  # what `model.backbone.weights=auto` stands for
    draws: bool = False  # it has been seen to draw random numbers in training; dropout.py sets this

    def __init__(self, config: BackboneConfig, image_channels: int) -> None:
        """Build the layers with fresh weights, for images of `image_channels`. Nothing is downloaded here."""
        super().__init__()

    def forward(self, images: Tensor) -> list[Tensor]:
        """Turn [B, image_channels, H, W] images into a map [B, channels, H / stride, W / stride] for each stride."""
        raise NotImplementedError

    def train(self, mode: bool = True) -> Self:
        """Set the mode. Batch norm keeps its statistics, and a backbone that is all frozen has no dropout.

        Statistics of a batch would depend on how it is spread over the ranks, and a pass has too few images for them.
        """
        super().train(mode and any(parameter.requires_grad for parameter in self.parameters()))
        for norm in self.batch_norms():
            norm.training = False
        return self

    def batch_norms(self) -> list[nn.Module]:
        """Return the layers that would keep running statistics."""
        return [layer for layer in self.modules() if isinstance(layer, _NormBase) and layer.track_running_stats]

    def pretrained_parts(self) -> Sequence["Backbone"]:
        """Return the modules that each load a file of `model.backbone.weights`, which names several with commas."""
        return [self]

    def pretrained_tensors(self, state: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Rename the tensors of the file `model.backbone.weights` to this module's names, and drop those it lacks."""
        return state

    def parameter_group(self, name: str, parameter: Tensor) -> ParameterGroup:
        """Say how to train a parameter. By default none goes to Muon, as a backbone's matrices are too large."""
        return default_group(name, parameter)._replace(pretrained=True)


def frozen_layers(config: BackboneConfig, layers: int) -> int:
    """Count what `frozen_stages` covers of a stem and these `layers`: the stem, and then a quarter for each stage."""
    return config.frozen_stages and 1 + layers * (config.frozen_stages - 1) // 4


Options = TypeVar("Options", bound=Section)


def parse_options(kind: type[Options], config: BackboneConfig) -> Options:
    """Check `model.backbone.options`, and fill in the defaults."""
    try:
        return kind.model_validate(config.options)
    except ValidationError as error:
        fault = error.errors()[0]
        place, reason = "".join(f"`{key}`: " for key in fault["loc"][:1]), fault["msg"].removeprefix("Value error, ")
        raise InputError(
            f"`model.backbone.options` does not suit the backbone `{config.name}`. {place}{reason}. "
            f"Its options are: {', '.join(kind.model_fields)}."
        ) from error


BackboneClass = TypeVar("BackboneClass", bound=type[Backbone])
_BACKBONES: dict[str, type[Backbone]] = {}


def register_backbone(name: str) -> Callable[[BackboneClass], BackboneClass]:
    """Return a class decorator that makes a `Backbone` available as `model.backbone.name`."""

    def register(backbone: BackboneClass) -> BackboneClass:
        if not issubclass(backbone, Backbone):
            raise InputError(f"The backbone `{name}` must be a subclass of `upsnet.model.Backbone`.")
        known = _BACKBONES.get(name, backbone)
        if known.__qualname__ != backbone.__qualname__:  # the same class comes again when a notebook's cell is rerun
            raise InputError(f"The backbone name `{name}` is taken by {known.__module__}. Choose another.")
        _BACKBONES[name] = backbone
        return backbone

    return register


def backbone_class(name: str) -> type[Backbone]:
    """Look a backbone up. The name may come from a model file, so it is never taken for a module to import."""
    if name.startswith("timm/") and name not in _BACKBONES:
        return _BACKBONES[TIMM]
    if name not in _BACKBONES:
        load_plugins()
    if name not in _BACKBONES:
        raise InputError(f"`model.backbone.name` is {name!r}, which is none of: {', '.join(_BACKBONES)}. {ADVICE}")
    return _BACKBONES[name]


def seeded_maps(backbone: Backbone, images: Tensor, seeds: Sequence[int]) -> list[Tensor]:
    """Run a backbone so that each image's dropout depends on its seed alone. Torch's generators stay as they were.

    The images of one call share a generator. So a backbone that is seen to draw gets them one at a time.
    """
    if not backbone.draws:
        maps, backbone.draws = _run(backbone, images, seeds[0])
        if not backbone.draws or len(seeds) == 1:
            return maps
    singly = [_run(backbone, image, seed)[0] for image, seed in zip(images.split(1), seeds, strict=True)]
    return [torch.cat(level) for level in zip(*singly, strict=True)]


def _run(backbone: Backbone, images: Tensor, seed: int) -> tuple[list[Tensor], bool]:
    """Return the maps under this seed, and whether any random number was drawn. A GPU does not wait for this."""
    on_gpu = [generator for generator in torch.cuda.default_generators if generator.device == images.device]
    generators = [torch.default_generator, *on_gpu]
    found = [generator.get_state() for generator in generators]
    try:
        seeded = [_state(generator.manual_seed(seed)) for generator in generators]
        maps = backbone(images)
        return maps, seeded != [_state(generator) for generator in generators]
    finally:
        for generator, state in zip(generators, found, strict=True):
            generator.set_state(state)


def _state(generator: torch.Generator) -> bytes:
    return np.from_dlpack(generator.get_state()).tobytes()
