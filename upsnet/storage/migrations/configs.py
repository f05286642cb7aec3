"""Migrations of configs, which arrive here as dotted keys.

A config that upsnet wrote (in a model, an ONNX file, a checkpoint, a bad-step record or a run's `config.yaml`) states
every key, so changing a default never changes it. A key that is added later is written into it here, with the value
that gives the earlier behaviour. What a user wrote gains no keys, and so follows today's defaults.
"""

from collections.abc import Callable
from typing import Any

Record = dict[str, Any]

# The defaults of release 0.2. Release 0.1 behaved like these in the keys that it lacked.
# fmt: off
_SECTIONS_0_2: dict[str, Record] = {
    "data": {
        "root": None, "format": None, "train_split": None, "val_split": None, "holdout": 0.1, "train_labels": None,
        "train_images": None, "val_labels": None, "val_images": None, "label_values": None, "label_frame": None,
        "class_names": None, "rename": {}, "drop": [], "ignore": [], "stuff": None, "background": None,
        "crowds_as_objects": None, "skip_empty_images": None, "max_unreadable": 0.05, "sizes": [800], "max_size": 1333,
        "scale": None, "scale_jitter": 1, "object_size": 24, "crop": None, "max_crop": 320, "object_crops": 0,
        "min_visible": 0, "crops_per_image": 1, "flip": True, "vertical_flip": False, "quarter_turns": False,
        "rotation": 0, "brightness": [1, 1], "contrast": [1, 1], "color": 0, "blur": 0, "noise": 0,
        "repeat_threshold": 0, "workers": 4, "cache_megabytes": 0,
    },
    "model": {
        "pixel_format": "rgb", "pixel_ranges": None, "learn_unlabelled": False, "inclusive_boxes": False,
        "head_norm": "none", "class_agnostic": False, "detection_losses": "paper",
    },
    "model.backbone": {
        "name": "resnet", "options": {}, "token_stride": 16, "depth": 50, "width": 64,
        "weights": "timm/resnet50.a1_in1k", "norm": "frozen", "frozen_stages": 2, "deformable_from": None,
        "stride_in_1x1": False,
    },
    "model.fpn": {"channels": 256, "global_context": True, "hidden_channels": None, "upsampling": "nearest"},
    "model.rpn": {
        "anchor_sizes": [32, 64, 128, 256, 512], "anchor_ratios": [0.5, 1, 2], "round_anchors": False,
        "ignore_border_anchors": True, "sampled_anchors": 256, "train_proposals": 2000, "test_proposals": 1000,
        "nms_threshold": 0.7,
    },
    "model.box_head": {"width": 1024, "sampled_rois": 512, "foreground_share": 0.25, "layer_norm": False, "passes": 1},
    "model.mask_head": {"channels": 256, "layers": 4, "max_rois": None},
    "model.semantic_head": {"channels": [256, 128, 128], "loss_weight": 0.2, "roi_loss": True, "dice_weight": 0},
    "model.panoptic_head": {"loss_weight": 0.1, "keep_fraction": 0.7},
    "train": {
        "steps": 90_000, "minutes": None, "batch_size": 16, "images_per_pass": 1, "sample_reuse": 1, "seed": 0,
        "init_from": None, "optimizer": "sgd", "lr": 0.02, "backbone_lr_factor": 1.0, "backbone_layer_decay": 1.0,
        "backbone_delay": 0.0, "bias_lr_factor": 2.0, "momentum": 0.9, "weight_decay": 1e-4, "schedule": "step",
        "decay_steps": [60_000, 80_000], "warmup_steps": 1500, "clip_norm": None, "precision": "float32", "tf32": True,
        "compile": False, "compress_gradients": False, "log_every": 20, "trackers": [], "checkpoint_every": 2000,
        "checkpoint_minutes": 10, "keep_checkpoints": 3, "validate_every": "auto", "patience": None,
        "final_eval": True, "max_bad_steps": 10, "blowup_factor": 10, "max_rollbacks": 3, "timeout": 600,
    },
    "test": {
        "size": 800, "max_size": 1333, "scale": None, "trained_scale": None, "tile": None, "tile_overlap": 0.25,
        "smooth_outlines": False, "score_threshold": 0.6, "class_thresholds": {}, "max_instances": 100,
        "nms_threshold": 0.5, "overlap_limit": 0.3, "stuff_area_limit": 4096, "ap_score_threshold": 0.05,
        "extra_sizes": [], "flip": False, "precision": "float32", "tf32": True,
    },
    "tune": {"score_threshold": False, "stuff_area_limit": False, "images": 48, "holdout": False},
}
# fmt: on
DEFAULTS_0_2 = {f"{section}.{name}": value for section, keys in _SECTIONS_0_2.items() for name, value in keys.items()}
# The keys that came after release 0.2, with the values that behave as it did, but on images that it warned about.
TEST_KEYS_ADDED_IN_0_3: Record = {
    "test.find_scale": "last_resort",
    "test.raise_caps": False,
    "test.fixed_evaluation": True,
    "test.keep_overlaps": False,
}
_ADDED_IN_0_3: Record = {"data.copies": "unscored", "data.encoding": None, "data.connected_parts": []}
_ADDED_IN_0_3 |= {"data.masks_from_boxes": None, "data.partial": False, "data.unlabelled": None, "train.teacher": None}
_ADDED_IN_0_3 |= {"model.mask_head.kind": "paper", "model.mask_head.grid": 64} | TEST_KEYS_ADDED_IN_0_3


def _was_written_by_upsnet(config: Record) -> bool:
    return {"format_version", "output", "auto"} <= config.keys() and "base" not in config


def _state_every_key(config: Record) -> Record:
    """Version 1 left the keys that it lacked to their defaults, and accepted `auto` for `test.smooth_outlines`."""
    config = {key: value for key, value in config.items() if (key, value) != ("test.smooth_outlines", "auto")}
    if isinstance(config.get("auto"), list | tuple):
        config["auto"] = [key for key in config["auto"] if key != "test.smooth_outlines"]
    added = _ADDED_IN_0_3 | {"data.ask": False} | raised_caps(config)
    return DEFAULTS_0_2 | added | config if _was_written_by_upsnet(config) else config


def raised_caps(settings: Record) -> Record:
    """Return `test.raise_caps` for earlier settings.

    Defaults and fitted caps were multiples of 50, so any other is the user's choice, and holds.
    """
    caps = (settings.get(key, 0) for key in ("test.max_instances", "model.rpn.test_proposals"))
    return {"test.raise_caps": all(isinstance(cap, int) and cap % 50 == 0 for cap in caps) and "last_resort"}


def keys_set_under_0_2(tree: Record) -> list[str]:
    """Return the keys in which a nested config of version 1 differs from its release's defaults."""
    changed = []
    for section, defaults in _SECTIONS_0_2.items():
        stored = tree
        for name in section.split("."):
            stored = stored.get(name, {})
        changed += [f"{section}.{name}" for name, default in defaults.items() if stored.get(name, default) != default]
    return sorted(set(changed) - {"model.pixel_ranges", "test.smooth_outlines", "test.trained_scale"})  # were `auto`


CONFIGS: list[Callable[[Record], Record]] = [_state_every_key]
