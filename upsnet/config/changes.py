"""The one rule for which settings may change after training. Resuming, evaluation and prediction all follow it."""

from typing import Any

from upsnet.config.loading import flatten
from upsnet.config.root import Config
from upsnet.errors import InputError

# These steer training or inference. Every other key under `model` decides what the weights mean.
ADJUSTABLE_MODEL_KEYS = (
    *("model.backbone.weights", "model.backbone.frozen_stages"),
    *("model.rpn.ignore_border_anchors", "model.rpn.sampled_anchors", "model.rpn.nms_threshold"),
    *("model.rpn.train_proposals", "model.rpn.test_proposals"),
    *("model.box_head.sampled_rois", "model.box_head.foreground_share", "model.mask_head.max_rois"),
    *("model.semantic_head.loss_weight", "model.semantic_head.roi_loss", "model.semantic_head.dice_weight"),
    *("model.detection_losses", "model.box_head.passes"),
    *("model.panoptic_head.loss_weight", "model.panoptic_head.keep_fraction"),
)


def settings(config: Config) -> dict[str, Any]:
    """Every dotted key with its value, as JSON has it."""
    return dict(flatten(config.model_dump(mode="json")))


def is_fixed_by_training(key: str) -> bool:
    return key.startswith("model.") and key not in ADJUSTABLE_MODEL_KEYS


def check_changes(trained: Config, wanted: Config, source: object) -> None:
    """Refuse settings under which the weights in `source` would mean something else than they were trained to."""
    old = settings(trained)
    for key, value in settings(wanted).items():
        if is_fixed_by_training(key) and value != old[key]:
            raise InputError(
                f"{source}: `{key}` is {old[key]} in the weights, and cannot change to {value} after training. "
                "Leave it out, or train anew into another `output`."
            )
