"""Checkpoints of the published UPSNet. They hold tensors only, so the model is worked out from those."""

import logging
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from upsnet.config import Config, load_config
from upsnet.config.loading import EXPERIMENTS, updated
from upsnet.config.published import CONVENTIONS, semantic_channels
from upsnet.data.formats.cityscapes import CITYSCAPES
from upsnet.errors import InputError
from upsnet.structures.categories import Categories
from upsnet.weights.convert.backbones import BLOCK_RULES, depth_of
from upsnet.weights.convert.classes import COCO, numbered
from upsnet.weights.convert.names import Rules, State, model_shapes, translate

log = logging.getLogger(__name__)

_SEMANTIC_STACK = "fcn_head.fcn_subnet.conv."
_RULES: Rules = [
    *BLOCK_RULES,
    (r"conv2\.offset", "conv2_offset"),
    (r"^backbone\.stem\.norm", "resnet_backbone.conv1.bn1"),
    (r"^backbone\.stem", "resnet_backbone.conv1.conv1"),
    *((rf"^backbone\.stages\.{index}", f"resnet_backbone.res{index + 2}.layers") for index in range(4)),
    *((rf"^fpn\.laterals\.{index}", f"fpn.fpn_p{index + 2}_1x1") for index in range(4)),
    *((rf"^fpn\.outputs\.{index}", f"fpn.fpn_p{index + 2}") for index in range(4)),
    (r"^fpn\.context", "fpn.fpn_gap"),
    (r"^rpn\.conv", "rpn.conv_proposal.0"),
    (r"^rpn\.objectness", "rpn.cls_score"),
    (r"^rpn\.deltas", "rpn.bbox_pred"),
    (r"^box_head\.fc1", "rcnn.fc6.0"),
    (r"^box_head\.fc2", "rcnn.fc7.0"),
    (r"^box_head\.scores", "rcnn.cls_score"),
    (r"^box_head\.deltas", "rcnn.bbox_pred"),
    *((rf"^mask_head\.convs\.{index}", f"mask_branch.mask_conv{index + 1}.0") for index in range(4)),
    (r"^mask_head\.upsample", "mask_branch.mask_deconv1.0"),
    (r"^mask_head\.logits", "mask_branch.mask_score"),
    (r"^semantic_head\.convs\.(\d+)\.offset", _SEMANTIC_STACK + r"\1.0.conv_offset"),
    (r"^semantic_head\.convs\.(\d+)", _SEMANTIC_STACK + r"\1.0.conv"),
    (r"^semantic_head\.logits", "fcn_head.score"),
]
_REMEDY = "Give a whole checkpoint of the published UPSNet, with all its heads"


def is_published(state: Mapping[str, Tensor]) -> bool:
    return any(name.startswith(("resnet_backbone.", "fcn_head.")) for name in state)


def convert_published(state: Mapping[str, Tensor], source: str) -> tuple[State, Config, Categories]:
    """Return the tensors under our names, with the config and the classes that they imply."""
    categories = _categories(state, source)
    config = _config(state, "r50_cityscapes" if categories == CITYSCAPES else "r50_coco", source)
    problem = f"{source}: its tensors are not those of a published ResNet-{config.model.backbone.depth} UPSNet"
    return translate(state, model_shapes(config.model, categories), _RULES, problem, _REMEDY), config, categories


def _config(state: Mapping[str, Tensor], recipe: str, source: str) -> Config:
    deformable = {name.split(".")[1] for name in state if ".conv2_offset." in name}
    layers = {name.split(".")[3] for name in state if name.startswith(_SEMANTIC_STACK)}
    found = {
        "output": Path("runs") / Path(source).stem,  # not the recipe's folder, which may hold a run
        "model.backbone.depth": max(50, depth_of(state, "resnet_backbone.res4.layers.")),
        "model.backbone.weights": None,
        "model.backbone.deformable_from": next((stage for stage in (3, 4, 5) if f"res{stage}" in deformable), None),
        "model.fpn.global_context": any(name.startswith("fpn.fpn_gap.") for name in state),
        "model.semantic_head.channels": semantic_channels(len(layers)),
    }
    return updated(load_config(EXPERIMENTS / f"{recipe}.yaml"), found | CONVENTIONS)


def _categories(state: Mapping[str, Tensor], source: str) -> Categories:
    counted = ("rcnn.cls_score.weight", "fcn_head.score.weight")
    if lost := [name for name in counted if name not in state or not state[name].ndim]:
        raise InputError(f"{source}: the classes cannot be counted. {_REMEDY}.\nMissing: {'; '.join(lost)}.")
    things, classes = len(state[counted[0]]) - 1, len(state[counted[1]])
    if not 0 < things <= classes:
        raise InputError(f"{source}: {counted[0]} has {things} things, and {counted[1]} {classes} classes. {_REMEDY}.")
    for known in (COCO, CITYSCAPES):
        if (known.num_things, len(known)) == (things, classes):
            return known
    log.warning("%s: its %d classes are neither COCO's nor Cityscapes', so they get numbers for names", source, classes)
    return numbered(classes - things, things)
