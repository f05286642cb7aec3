"""torchvision's `maskrcnn_resnet50_fpn`, as a UPSNet that lacks its semantic head.

Three of its conventions differ from ours:

- Its anchors are centred half a cell up and to the left. That shift goes into the bias of the RPN's deltas.
- Its RoIAlign has no half-pixel shift. Neither has that of `inclusive_boxes`, which ends boxes one pixel earlier.
- Its COCO weights were trained with no epsilon in the frozen norm. That goes into the norm's scale.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from upsnet.config import Config
from upsnet.config.loading import updated
from upsnet.model.upsnet.geometry import ANCHOR_STRIDES
from upsnet.operators.boxes import anchor_shapes
from upsnet.structures.categories import Categories
from upsnet.weights.convert.backbones import RESNET_RULES, depth_of
from upsnet.weights.convert.classes import COCO, numbered
from upsnet.weights.convert.names import THING_LAYERS, Rules, State, class_rows, layer_of, model_shapes, translate

_COCO_SLOTS = 90  # besides the background: one for each category id, ten of them unused
_RULES: Rules = [
    *RESNET_RULES,
    (r"^backbone", "backbone.body"),
    (r"^fpn\.laterals\.(\d)", r"backbone.fpn.inner_blocks.\1.0"),
    (r"^fpn\.outputs\.(\d)", r"backbone.fpn.layer_blocks.\1.0"),
    (r"^rpn\.conv", "rpn.head.conv.0.0"),
    (r"^rpn\.objectness", "rpn.head.cls_logits"),
    (r"^rpn\.deltas", "rpn.head.bbox_pred"),
    (r"^box_head\.fc1", "roi_heads.box_head.fc6"),
    (r"^box_head\.fc2", "roi_heads.box_head.fc7"),
    (r"^box_head\.scores", "roi_heads.box_predictor.cls_score"),
    (r"^box_head\.deltas", "roi_heads.box_predictor.bbox_pred"),
    (r"^mask_head\.convs\.(\d)", r"roi_heads.mask_head.\1.0"),
    (r"^mask_head\.upsample", "roi_heads.mask_predictor.conv5_mask"),
    (r"^mask_head\.logits", "roi_heads.mask_predictor.mask_fcn_logits"),
]
# The downloadable COCO file predates today's names.
_OLD_RULES: Rules = [
    (r"(_blocks\.\d)\.0", r"\1"),
    (r"conv\.0\.0", "conv"),
    *((rf"mask_head\.{index}\.0", f"mask_head.mask_fcn{index + 1}") for index in range(4)),
]


def is_mask_rcnn(state: Mapping[str, Tensor]) -> bool:
    return any(name.startswith("backbone.body.") for name in state)


def convert_mask_rcnn(state: Mapping[str, Tensor], source: str) -> tuple[State, Config, Categories]:
    """Return the tensors under our names, with the config and the classes that they imply."""
    found = {
        "model.backbone.depth": depth_of(state, "backbone.body.layer3."),
        "model.fpn.global_context": False,
        "model.inclusive_boxes": True,
    }
    config = updated(Config(), found)
    scores = state.get("roi_heads.box_predictor.cls_score.bias")
    slots = numbered(0, _COCO_SLOTS if scores is None else scores.numel() - 1)
    wanted = {name: shape for name, shape in model_shapes(config.model, slots).items() if "semantic_head" not in name}
    is_old = "rpn.head.conv.weight" in state
    converted = translate(
        state,
        wanted,
        [*_RULES, *_OLD_RULES] if is_old else _RULES,
        f"{source}: its tensors are not those of torchvision's Mask R-CNN",
        "Give the state dict of `maskrcnn_resnet50_fpn`; the `_v2` model has other layers",
    )
    converted["rpn.deltas.bias"] = converted["rpn.deltas.bias"] + _anchor_shift(config)
    if is_old:
        converted |= _scales_without_epsilon(converted)
    if len(slots) != _COCO_SLOTS:
        return converted, config, slots
    things = Categories(COCO.members[COCO.num_stuff :])
    for name, tensor in converted.items():
        if layer_of(name) in THING_LAYERS:
            converted[name] = tensor[class_rows(layer_of(name), [thing.id - 1 for thing in things])]
    return converted, config, things


def _anchor_shift(config: Config) -> Tensor:
    """Return the [4A] deltas that move our anchors onto torchvision's. They are the same on all levels."""
    rpn = config.model.rpn
    sides = anchor_shapes(rpn.anchor_sizes, rpn.anchor_ratios)[0]
    return torch.cat([-ANCHOR_STRIDES[0] / 2 / sides, torch.zeros_like(sides)], dim=1).flatten()


def _scales_without_epsilon(state: State) -> State:
    variances = {layer_of(name): tensor for name, tensor in state.items() if name.endswith(".running_var")}
    return {f"{norm}.weight": state[f"{norm}.weight"] * (1 + 1e-5 / var).sqrt() for norm, var in variances.items()}
