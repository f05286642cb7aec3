"""Finding and loading the weights that a run starts from: `train.init_from`, or else a pretrained backbone."""

import logging
import re
import sys
from contextlib import redirect_stdout
from http.client import HTTPException
from itertools import chain, repeat
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache

from upsnet.config import Config, ModelConfig
from upsnet.config.loading import updated
from upsnet.config.published import CONVENTIONS
from upsnet.errors import InputError
from upsnet.model import PanopticModel
from upsnet.model.backbones import Backbone, Dinov2, Dinov2Hybrid, ResNet, TimmBackbone
from upsnet.model.backbones.base import backbone_class
from upsnet.model.backbones.vit import ViT
from upsnet.weights.adapting import rescale_convolutions, with_adapted_stems
from upsnet.weights.convert.backbones import convert_dinov2, convert_resnet, depth_of, is_resnet, pixel_format_of
from upsnet.weights.convert.checkpoints import is_published
from upsnet.weights.convert.mask_rcnn import convert_mask_rcnn, is_mask_rcnn
from upsnet.weights.convert.names import State, check_tensors, listing, shapes_of
from upsnet.weights.model_file import StoredModel, model_from, read_tensors
from upsnet.weights.warm_start import as_overrides, check_backbone, differences, warm_start

log = logging.getLogger(__name__)

MASK_RCNN = "maskrcnn_resnet50_fpn"
_FILE = "model.safetensors"
# Fixed revisions, so that a new upload cannot change a recipe's results. Any other model is taken from its main branch.
_REVISIONS = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/dinov2-base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
}
_FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".pkl")


def check_start(config: Config) -> None:
    """Refuse a backbone that is unknown, could not learn, or could not take its weights."""
    backbone = config.model.backbone
    kind = backbone_class(backbone.name)
    if config.train.init_from is not None:
        return
    if issubclass(kind, Dinov2 | TimmBackbone) and backbone.weights is None and backbone.frozen_stages:
        raise InputError(
            "`model.backbone.weights` is null, and a random backbone cannot learn with frozen stages. "
            "Set `model.backbone.weights=auto`, or `model.backbone.frozen_stages=0`."
        )
    if not issubclass(kind, ResNet | Dinov2Hybrid):
        return
    if backbone.weights is None and (backbone.norm == "frozen" or backbone.frozen_stages):
        raise InputError(
            "`model.backbone.weights` is null, and a random backbone cannot learn with frozen batch norm or frozen "
            "stages. Name ImageNet weights, or set `model.backbone.norm=group model.backbone.frozen_stages=0`."
        )
    if backbone.weights is not None and backbone.norm != "frozen":
        raise InputError(
            f"`model.backbone.norm` is {backbone.norm}, and {backbone.weights} was trained with batch norm. "
            "Set `model.backbone.norm=frozen`, or `model.backbone.weights=null` to start afresh."
        )


def adopt_conventions(config: Config) -> Config:
    """Return the config with the pixel and box conventions of `train.init_from`, which its weights need."""
    if config.train.init_from is None:
        return config
    source = _read_source(config.train.init_from)
    check_backbone(source, config)
    if conventions := differences(source.config, config, CONVENTIONS):
        log.info("Taking over the conventions of %s: %s", source.source, as_overrides(conventions))
    return updated(config, conventions)


def initialise(model: PanopticModel, config: Config) -> None:
    """Load the starting weights into a new model, whose config has been through `adopt_conventions`."""
    if config.train.init_from is not None:
        warm_start(model, config, _read_source(config.train.init_from))
    elif (weights := config.model.backbone.weights) is not None:
        _load_pretrained(model, config, _sources(model.backbone, weights))
    elif model.backbone.batch_norms():
        raise InputError(
            "`model.backbone.weights` is null, and a random backbone cannot learn well with batch norm, which keeps "
            "its first statistics. Name pretrained weights, or choose a backbone with group or layer norm."
        )
    if config.train.optimizer == "sgd":  # the others' steps do not depend on the gradient's size
        rescale_convolutions(model.backbone)


def _read_source(path: Path) -> StoredModel:
    state, metadata = read_tensors(locate_model(path))
    if is_mask_rcnn(state):
        return StoredModel(*convert_mask_rcnn(state, str(path)), str(path))
    return model_from(state, metadata, str(path))


def _sources(backbone: Backbone, weights: str) -> list[tuple[Backbone, str]]:
    """Return each pretrained part with its file or hub name. A part that `weights` omits takes its default."""
    parts, sources = backbone.pretrained_parts(), []
    for part, given in zip(parts, chain(weights.split(",", len(parts) - 1), repeat("auto")), strict=False):
        source = part.default_weights if given.strip() == "auto" else given.strip()
        if source is None:
            raise InputError(
                "`model.backbone.weights` is auto, but no pretrained weights are known for this backbone. "
                "Set it to a file or a Hugging Face model name, or to null."
            )
        sources.append((part, source))
    return sources


def _load_pretrained(model: PanopticModel, config: Config, sources: list[tuple[Backbone, str]]) -> None:
    for part, source in sources:
        state, metadata = read_tensors(locate(source))
        if is_published(state):  # a published experiment may name a whole checkpoint as `pretrained`
            warm_start(model, config, model_from(state, metadata, source))
            return
        _load_backbone(part, config.model, state, source)
    log.info("Loaded the backbone from %s; all else starts afresh", " and ".join(source for _, source in sources))


def _load_backbone(backbone: Backbone, config: ModelConfig, state: State, source: str) -> None:
    fresh = backbone.state_dict()
    if isinstance(backbone, ResNet):
        tensors = _resnet_tensors(backbone, config, state, source)
    elif isinstance(backbone, ViT):
        tensors = convert_dinov2(state, backbone, source)
    else:
        tensors = dict(backbone.pretrained_tensors(state))
    tensors = with_adapted_stems(tensors, backbone)
    problem = f"{source}: its tensors do not fit the backbone `{config.backbone.name}`"
    remedy = "Set `model.backbone.weights` to weights for it, or to null"
    check_tensors(fresh | tensors, shapes_of(fresh), problem, remedy)
    backbone.load_state_dict(fresh | tensors)
    wanted = {name: parameter for name, parameter in backbone.named_parameters() if ".offset." not in name}
    if lacking := [name for name in wanted if name not in tensors]:
        # A plugin may add a few layers to a pretrained network, as long as they learn.
        if 2 * len(lacking) > len(wanted) or not all(wanted[name].requires_grad for name in lacking):
            raise InputError(f"{source} lacks most of the backbone, or frozen parts: {listing(lacking)}. {remedy}.")
        log.info("%s lacks these weights of the backbone, which start afresh too: %s", source, listing(lacking))


def _resnet_tensors(resnet: ResNet, config: ModelConfig, state: State, source: str) -> State:
    if not is_resnet(state):
        raise InputError(
            f"{source}: not a ResNet with torchvision's tensor names, which `model.backbone.weights` takes. "
            "To start from a whole model, use `train.init_from`."
        )
    if (depth := depth_of(state)) != (wanted := config.backbone.depth):
        raise InputError(
            f"{source}: a ResNet-{depth}, and `model.backbone.depth` is {wanted}. "
            f"Set `model.backbone.weights=timm/resnet{wanted}.a1_in1k`, or `model.backbone.depth={depth}`."
        )
    tensors = convert_resnet(state, shapes_of(resnet.state_dict()), source)
    if (pixels := pixel_format_of(state)) not in (None, config.pixel_format):
        settings = as_overrides({"model.pixel_format": pixels, "model.backbone.stride_in_1x1": pixels == "caffe"})
        raise InputError(f"{source}: its first norm expects input on another scale. Set `{settings}`.")
    return tensors


def locate(weights: str) -> Path:
    """Return the file that `model.backbone.weights` names, downloading it unless it is in the hub's cache."""
    path = Path(weights).expanduser()
    if path.is_dir():
        return path / _FILE
    if path.exists():
        return path
    if path.suffix in _FILE_SUFFIXES or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", weights):
        raise InputError(
            f"{weights}: no such file. Set `model.backbone.weights` to a file, or to a name like timm/resnet50.a1_in1k."
        )
    revision = _REVISIONS.get(weights)
    try:
        if isinstance(cached := try_to_load_from_cache(weights, _FILE, revision=revision), str):
            return Path(cached)
        log.info("Downloading %s", weights)
        return Path(hf_hub_download(weights, _FILE, revision=revision))
    except Exception as error:  # each version of the client raises its own HTTP library's errors
        raise InputError(
            f"{weights}: not in the cache, and cannot be downloaded from the Hugging Face hub ({_reason(error)}). "
            f"Check the name and the connection, or fetch its {_FILE} elsewhere "
            "and set `model.backbone.weights` to that file."
        ) from error


def locate_model(init_from: Path) -> Path:
    """Return the file that `train.init_from` names, downloading it unless it is in torch's cache."""
    path = init_from.expanduser()
    if init_from.as_posix() not in (MASK_RCNN, f"torchvision/{MASK_RCNN}") or path.is_file():
        return path
    from torchvision.models.detection import MaskRCNN_ResNet50_FPN_Weights  # slow to import, and rarely needed

    weights = MaskRCNN_ResNet50_FPN_Weights.COCO_V1
    cached = Path(torch.hub.get_dir(), "checkpoints", weights.url.rpartition("/")[2])
    if not cached.exists():
        try:
            with redirect_stdout(sys.stderr):  # torch prints the address
                weights.get_state_dict(progress=sys.stderr.isatty(), check_hash=True, weights_only=True)
        except (OSError, RuntimeError, HTTPException) as error:
            raise InputError(
                f"{init_from}: not in the cache, and cannot be downloaded ({_reason(error)}). Check the connection, "
                f"or fetch {weights.url} elsewhere and set `train.init_from` to that file."
            ) from error
    return cached


def _reason(error: BaseException) -> str:
    cause = error.__cause__ or error
    return next(iter(str(cause).strip().splitlines()), type(cause).__name__).rstrip(".")
