"""Any timm model that gives feature maps, as `model.backbone.name=timm/NAME`.

The name and the options may come from a stranger's model file. So the name must be in timm's own table, and the only
options are numbers: timm would also take a repository, a folder or a file to load.
"""

import inspect
import re
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from upsnet.config.model import BackboneConfig
from upsnet.config.section import Count, Fraction, Natural, OneOrMany, Section
from upsnet.errors import InputError
from upsnet.model.backbones.base import TIMM, Backbone, ParameterGroup, frozen_layers, parse_options, register_backbone
from upsnet.model.upsnet.geometry import LEVEL_STRIDES

_PROBE_SEED = 0x5EED


class TimmOptions(Section):
    """`model.backbone.options`, under timm's names. One that is unset keeps the model's own value."""

    out_indices: Annotated[tuple[Natural, ...], Field(min_length=1), OneOrMany] | None = None
    drop_path_rate: Annotated[Fraction, Field(lt=1)] | None = None
    depths: tuple[Count, ...] | None = None
    dims: tuple[Count, ...] | None = None
    embed_dim: Count | None = None


@register_backbone(TIMM)
class TimmBackbone(Backbone):
    def __init__(self, config: BackboneConfig, image_channels: int) -> None:
        super().__init__(config, image_channels)
        self.name = config.name
        options = parse_options(TimmOptions, config)
        self._arguments: dict[str, Any] = options.model_dump() | {"in_chans": image_channels}
        with torch.device("meta"):  # only the whole classifier states its layers; it needs no memory for that
            whole = self._create(out_indices=None)
        self._arguments |= (any_size := _any_size_arguments(whole)) | {"features_only": True}
        self.net = self._create()
        maps = self.net.feature_info
        wanted = sorted(set(options.out_indices or _pyramid_indices([entry["reduction"] for entry in maps.info])))
        if not set(wanted) <= set(maps.out_indices):
            self._arguments["out_indices"] = wanted
            self.net = self._create()
            maps = self.net.feature_info
        self._outputs = [sorted(maps.out_indices).index(index) for index in wanted]
        self.channels = [maps.info[index]["num_chs"] for index in wanted]
        self.strides = [maps.info[index]["reduction"] for index in wanted]
        self._channels_last = getattr(self.net, "output_fmt", "NCHW") == "NHWC"
        # Without batch norm, a stage ends in a residual sum whose values reach the hundreds.
        self._normalises = not self.batch_norms()

        pretrained = whole.pretrained_cfg
        self.pixel_mean, self.pixel_std = ([255 * value for value in pretrained[key]] for key in ("mean", "std"))
        self.default_weights = None if pretrained.get("hf_hub_filename") else pretrained.get("hf_hub_id")
        convolutions = (name for name, layer in self.named_modules() if isinstance(layer, nn.Conv2d))
        if (first := next(convolutions, None)) and self.get_submodule(first).in_channels == image_channels:
            self.stem_weight = f"{first}.weight"
        if pretrained.get("fixed_input_size") and not any_size:  # its windows may still tile a multiple of that size
            self.size_multiple = pretrained["input_size"][-1]
        self._resizes = self._trims_borders(image_channels)

        self._layers = _layer_numbers(self.net, whole)
        self._undecayed = [_plain(name) for name in getattr(whole, "no_weight_decay", set)()]
        frozen = frozen_layers(config, max(self._layers.values()))
        for name, parameter in self.net.named_parameters():
            parameter.requires_grad_(parameter.requires_grad and self._layers[name] >= frozen)

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self._maps(images)
        if self._resizes:
            sizes = [(images.shape[2] // stride, images.shape[3] // stride) for stride in self.strides]
            maps = [F.interpolate(features, size, mode="bilinear") for features, size in zip(maps, sizes, strict=True)]
        return maps

    def pretrained_tensors(self, state: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Let timm convert the file. It passes over tensors that are missing, so those are found as unchanged."""

        def seeded(**arguments: Any) -> nn.Module:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(_PROBE_SEED)
                return self._create(**arguments)

        problem = f"`model.backbone.weights` are not weights of {self.name}. Set it to auto, or to weights for it."
        try:
            loaded = seeded(pretrained=True, pretrained_cfg_overlay={"state_dict": dict(state)}).state_dict()
        except InputError as error:
            raise InputError(f"{problem}\n{_summary(error.__cause__ or error)}") from error
        for name, fresh in seeded().named_parameters():
            if fresh.min() < fresh.max() and torch.equal(fresh, loaded[name]):
                raise InputError(f"{problem}\nMissing: {name}.")
        return {f"net.{name}": tensor for name, tensor in loaded.items()}

    def parameter_group(self, name: str, parameter: Tensor) -> ParameterGroup:
        group, name = super().parameter_group(name, parameter), name.removeprefix("net.")
        is_exempt = any(part in _plain(name) for part in (*self._undecayed, "pos.embed", "position", "token"))
        layers_above = max(self._layers.values()) - self._layers[name]
        return group._replace(decays=group.decays and not is_exempt, layers_above=layers_above)

    def _create(self, **changes: Any) -> Any:
        timm, name = _import_timm(self.name), self.name.removeprefix("timm/")
        if not re.fullmatch(r"[\w-]+(\.[\w-]+)?", name) or not timm.is_model(name):
            raise InputError(
                f"`model.backbone.name` is {self.name!r}, which timm {timm.__version__} does not have. "
                "Give a name from `timm.list_models()`, like timm/convnext_tiny."
            )
        try:
            return timm.create_model(name, **self._arguments | changes)
        except (RuntimeError, AssertionError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise InputError(
                f"timm cannot build {self.name} for feature maps ({_summary(error)}). "
                "Check `model.backbone.name` and `model.backbone.options`."
            ) from error

    def _maps(self, images: Tensor) -> list[Tensor]:
        outputs = self.net(images)
        maps = [outputs[index] if self._channels_last else outputs[index].movedim(1, 3) for index in self._outputs]
        if self._normalises:
            maps = [F.layer_norm(features, features.shape[3:]) for features in maps]
        return [features.movedim(3, 1) for features in maps]

    @torch.no_grad()
    def _trims_borders(self, image_channels: int) -> bool:
        """Check whether the maps are smaller than their strides say, as Inception's are. Refuse a model of one size."""
        multiple = max(self.size_multiple, *self.strides)
        height, width = (multiple * (-(-96 // multiple) + extra) for extra in (0, 1))
        try:
            maps = self.eval()._maps(torch.zeros(1, image_channels, height, width))
        except (RuntimeError, AssertionError, ValueError) as error:
            raise InputError(
                f"{self.name} does not take images of any size ({_summary(error)}). Choose another "
                "`model.backbone.name`, such as a ConvNeXt or a Swin."
            ) from error
        self.train()
        return [features.shape[2:] for features in maps] != [(height // s, width // s) for s in self.strides]


def _import_timm(name: str) -> ModuleType:
    try:
        import timm
    except ModuleNotFoundError as error:
        raise InputError(f"The backbone {name!r} needs the package timm. Install it: `pip install timm`.") from error
    return timm


def _summary(error: BaseException) -> str:
    return " ".join(str(error).split())[:200].rstrip(".") or type(error).__name__


def _any_size_arguments(model: nn.Module) -> dict[str, bool]:
    """Return the arguments that make a transformer take other sizes than the one it was trained at."""
    known = {name for kind in type(model).__mro__ for name in inspect.signature(kind.__init__).parameters}  # type: ignore[misc]
    choices = [{"dynamic_img_size": True}, {"strict_img_size": False}]
    return next((choice for choice in choices if choice.keys() <= known), {})


def _pyramid_indices(strides: Sequence[int]) -> list[int]:
    """Return the maps to read: the last at each stride of the pyramid, or from a plain transformer, one a quarter."""
    if len(set(strides)) == 1:
        return sorted({(len(strides) * quarter - 1) // 4 for quarter in (1, 2, 3, 4)})
    last = {stride: index for index, stride in enumerate(strides) if stride >= LEVEL_STRIDES[0]}
    return list(last.values())[: len(LEVEL_STRIDES)]


def _layer_numbers(net: nn.Module, whole: Any) -> dict[str, int]:
    """Number each parameter's layer as timm's layer-wise rates do: 0 for the stem, and then by block."""
    from timm.models import group_parameters

    matcher = whole.group_matcher(coarse=False) if hasattr(whole, "group_matcher") else {}
    known = {_plain(name): layer for name, layer in group_parameters(whole, matcher, reverse=True).items()}
    layers = {name: known.get(_plain(name), max(known.values())) for name, _ in net.named_parameters()}
    used = sorted(set(layers.values()))
    return {name: used.index(layer) for name, layer in layers.items()}


def _plain(name: str) -> str:
    """Undo what timm's feature extractors change in a parameter's name: a prefix, and `stages_0` for `stages.0`."""
    return re.sub(r"^(model|body)\.", "", name).replace("_", ".")
