"""The whole config, its dotted keys, and which of them may be `auto` or change after training."""

from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from pydantic.fields import FieldInfo

from upsnet.config.data import DataConfig
from upsnet.config.inference import TestConfig, TuneConfig
from upsnet.config.model import ModelConfig
from upsnet.config.section import Count, Section
from upsnet.config.train import TrainConfig
from upsnet.errors import InputError
from upsnet.storage.migrations import current_version

# Keys that accept `auto`. The loader lists them in `Config.auto`, so that the fields keep their plain types.
FITTED_KEYS = (
    *("data.sizes", "data.max_size", "data.scale", "data.crop", "data.object_crops", "data.crops_per_image"),
    *("data.flip", "data.vertical_flip", "data.quarter_turns", "data.rotation"),
    "data.workers",
    "model.backbone.token_stride",
    "model.learn_unlabelled",
    "model.mask_head.grid",
    "model.pixel_ranges",
    "model.rpn.anchor_sizes",
    "model.rpn.train_proposals",
    "model.rpn.test_proposals",
    "train.images_per_pass",
    "train.sample_reuse",
    "test.size",
    "test.max_size",
    "test.scale",
    "test.trained_scale",
    "test.tile",
    "test.max_instances",
    "test.nms_threshold",
    "test.keep_overlaps",
)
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


class Config(Section):
    format_version: Count = current_version("config")
    """The version of this file format."""
    output: Path = Path("runs/upsnet")
    """The run's folder. Unless set, `runs/` and the experiment file's name."""
    # A key that is added here is `auto` by default. Stored configs have their own list, and do not change.
    auto: tuple[str, ...] = ("model.learn_unlabelled", "model.pixel_ranges", "test.keep_overlaps", "test.trained_scale")
    """The keys whose value is `auto`, which training derives from the data. To add one, set that key to `auto`."""
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    test: TestConfig = TestConfig()
    tune: TuneConfig = TuneConfig()

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def flatten(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted keys of a nested mapping with their values. A key whose value is a mapping is kept whole."""
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict) and key not in fields():
            yield from flatten(value, f"{key}.")
        elif value is not None or not keys_under(key):  # a section with every line commented out reads as null
            yield key, value


@cache
def fields(section: type[Section] = Config, prefix: str = "") -> dict[str, FieldInfo]:
    """Return the field of every dotted key, in the order of declaration."""
    found: dict[str, FieldInfo] = {}
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            found |= fields(type(field.default), f"{prefix}{name}.")
        else:
            found[prefix + name] = field
    return found


def keys_under(section: str) -> list[str]:
    """Return the dotted keys inside a section such as `model.rpn`."""
    return [key for key in fields() if key.startswith(f"{section}.")]


def settings(config: Config) -> dict[str, Any]:
    """Return every dotted key with its value, in JSON's types."""
    return dict(flatten(config.model_dump(mode="json")))


def is_fixed_by_training(key: str) -> bool:
    """Return whether a key decides what the weights mean, and so cannot change once they are trained."""
    return key.startswith("model.") and key not in ADJUSTABLE_MODEL_KEYS


def check_changes(trained: Config, wanted: Config, source: object) -> None:
    """Raise `InputError` if `wanted` changes a key that was fixed when the weights in `source` were trained."""
    old = settings(trained)
    for key, value in settings(wanted).items():
        if is_fixed_by_training(key) and value != old[key]:
            raise InputError(
                f"{source}: `{key}` is {old[key]} in the weights, and cannot change to {value} after training. "
                "Leave it out, or train anew into another `output`."
            )
