"""Experiment files of the published UPSNet, translated to our keys."""

import difflib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError

from upsnet.config.section import Count, Fraction, Natural, OneOrMany, Positive, Section, Weight
from upsnet.errors import InputError

# What the published weights assume.
CONVENTIONS = {
    "model.pixel_format": "caffe",
    "model.backbone.stride_in_1x1": True,
    "model.rpn.round_anchors": True,
    "model.inclusive_boxes": True,
}
_SECTIONS = ("dataset", "network", "train", "test")
_RANK_COUNTS = ("HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_Counts = Annotated[tuple[Count, ...], OneOrMany]
_Sizes = Annotated[_Counts, Field(min_length=1)]

# The published keys come in four kinds. These have a type, and a key of ours that takes the value unchanged.
_RENAMED: dict[str, tuple[Any, str]] = {
    "dataset.dataset_path": (str, "data.root"),
    "network.pretrained": (str, "model.backbone.weights"),
    "network.fpn_with_gap": (bool, "model.fpn.global_context"),
    "train.scales": (_Sizes, "data.sizes"),
    "train.max_size": (Count, "data.max_size"),
    "train.batch_size": (Count, "train.images_per_pass"),
    "train.lr": (Positive, "train.lr"),
    "train.wd": (Weight, "train.weight_decay"),
    "train.momentum": (Fraction, "train.momentum"),
    "train.max_iteration": (Count, "train.steps"),
    "train.decay_iteration": (_Counts, "train.decay_steps"),
    "train.warmup_iteration": (Natural, "train.warmup_steps"),
    "train.display_iter": (Count, "train.log_every"),
    "train.snapshot_step": (Count, "train.checkpoint_every"),
    "train.fcn_loss_weight": (Weight, "model.semantic_head.loss_weight"),
    "train.fcn_with_roi_loss": (bool, "model.semantic_head.roi_loss"),
    "train.panoptic_loss_weight": (Weight, "model.panoptic_head.loss_weight"),
    "train.panoptic_box_keep_fraction": (Fraction, "model.panoptic_head.keep_fraction"),
    "test.max_size": (Count, "test.max_size"),
    "test.panoptic_stuff_area_limit": (Natural, "test.stuff_area_limit"),
}
# These have a type, and are translated by the functions below.
_COMPUTED: dict[str, Any] = {
    "output_path": str,
    "symbol": Literal["resnet_50_upsnet", "resnet_101_upsnet"],
    "gpus": Annotated[str, Field(pattern=r"^\s*\d+(\s*,\s*\d+)*\s*$")],
    "dataset.dataset": Literal["coco", "Cityscapes"],
    "dataset.image_set": str,
    "dataset.test_image_set": str,
    "dataset.num_classes": Count,
    "dataset.num_seg_classes": Count,
    "network.fcn_num_layers": Annotated[Count, Field(ge=2, le=16)],
    "network.backbone_with_dconv": Annotated[Count, Field(ge=3)],
    "train.use_horovod": bool,
    "train.eval_data": bool,
    "test.scales": _Sizes,
}
# These can be honoured with one value only.
_FIXED: dict[str, tuple[Any, str]] = {
    **{
        f"network.has_{part}": (True, "The model always has all its heads")
        for part in ("rpn", "rcnn", "mask_head", "fcn_head", "panoptic_head")
    },
    "network.fcn_head": ("FCNHead", "There is one semantic head"),
    "train.begin_iteration": (0, "A published run cannot be resumed; start from its weights with `train.init_from`"),
    "test.vis_mask": (False, "`upsnet predict` draws the results"),
}
# These change no result.
_NEEDLESS = {
    "model_prefix": "the model is model.safetensors",
    "dataset.root_path": "the index has a cache of its own",
    "train.resume": "a run always resumes from its folder",
    "test.batch_size": "images are evaluated one at a time",
    "test.test_iteration": "--weights names the model",
}


def semantic_channels(layers: int) -> list[int]:
    """Return the channels of a published semantic head of this many layers."""
    return [256] * (layers - 2) + [128, 128]


def is_published(tree: Mapping[str, Any]) -> bool:
    """Return whether a YAML document has the published layout. One stray published key counts as a typo."""
    return "symbol" in tree or ("base" not in tree and isinstance(tree.get("dataset", tree.get("network")), dict))


def translate(tree: Mapping[str, Any], source: str) -> tuple[str, dict[str, Any], str]:
    """Return the recipe that supplies what the file leaves out, the dotted keys to lay over it, and a text to log."""
    given = {key: _checked(key, value, source) for key, value in _entries(tree, source).items()}
    values = _data(given, source) | _model(given) | _run(given, source)
    values |= {ours: given[theirs] for theirs, (_, ours) in _RENAMED.items() if theirs in given}
    recipe = "r50_cityscapes" if given["dataset.dataset"] == "Cityscapes" else "r50_coco"
    lines = [f"base: {recipe}", *(f"{key}: {json.dumps(values[key], ensure_ascii=False)}" for key in sorted(values))]
    lines += [f"# {key} is not needed: {reason}" for key, reason in _NEEDLESS.items() if key in given]
    return recipe, values, "\n".join([f"{source} has the published layout. The equivalent config is:", *lines])


def _entries(tree: Mapping[str, Any], source: str) -> dict[str, Any]:
    entries = {}
    for name, value in tree.items():
        if name not in _SECTIONS:
            entries[str(name)] = value
        elif isinstance(value, dict | None):
            entries |= {f"{name}.{key}": inner for key, inner in (value or {}).items()}
        else:
            raise InputError(f"{source}: `{name}` is a section. Write its keys on the lines below it, indented.")
    for key in ("symbol", "dataset.dataset"):
        if key not in entries:
            options = " or ".join(_COMPUTED[key].__args__)
            raise InputError(f"{source}: a file in the published layout needs `{key}`. Set it to {options}.")
    return entries


def _checked(key: str, value: Any, source: str) -> Any:
    known = [*_RENAMED, *_COMPUTED, *_FIXED, *_NEEDLESS]
    if key not in known:
        near = difflib.get_close_matches(key, known, n=1, cutoff=0.85)
        remedy = f"Did you mean `{near[0]}`?" if near else "Remove it; `key=value` overrides set any key of ours."
        raise InputError(f"{source}: the key `{key}` cannot be honoured. {remedy}")
    if key in _FIXED and value != _FIXED[key][0]:
        raise _refusal(source, key, value, f"{_FIXED[key][1]}. Remove the key")
    try:
        kind = _RENAMED[key][0] if key in _RENAMED else _COMPUTED.get(key, Any)
        return TypeAdapter(kind, config=Section.model_config).validate_python(value)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ").replace("Input should", "It should")
        raise _refusal(source, key, value, "Write it like '0,1,2,3'" if key == "gpus" else reason) from error


def _refusal(source: str, key: str, value: Any, reason: str) -> InputError:
    return InputError(f"{source}: `{key}` cannot be {value!r:.80}. {reason}.")


def _data(given: Mapping[str, Any], source: str) -> dict[str, Any]:
    counts = (9, 19) if given["dataset.dataset"] == "Cityscapes" else (81, 133)
    for key, count in zip(("dataset.num_classes", "dataset.num_seg_classes"), counts, strict=True):
        if given.get(key, count) != count:
            reason = f"It is {count} for {given['dataset.dataset']}. Remove the key; classes are read from the labels"
            raise _refusal(source, key, given[key], reason)
    splits = {"dataset.image_set": "data.train_split", "dataset.test_image_set": "data.val_split"}
    return {ours: given[theirs].replace("leftImg8bit_", "") for theirs, ours in splits.items() if theirs in given}


def _model(given: Mapping[str, Any]) -> dict[str, Any]:
    depth = int(given["symbol"].split("_")[1])
    deformable = given.get("network.backbone_with_dconv")
    return {
        "model.backbone.depth": depth,
        "model.backbone.weights": f"timm/resnet{depth}.a1_in1k",
        "model.backbone.deformable_from": deformable if deformable in (3, 4, 5) else None,
        "model.fpn.global_context": False,
        "model.semantic_head.channels": semantic_channels(given.get("network.fcn_num_layers", 3)),
        **(CONVENTIONS if "network.pretrained" in given else {}),
    }


def _run(given: Mapping[str, Any], source: str) -> dict[str, Any]:
    if given.get("train.use_horovod"):
        devices = next((int(os.environ[name]) for name in _RANK_COUNTS if os.environ.get(name, "").isdecimal()), 1)
    else:
        devices = given.get("gpus", "0").count(",") + 1
    values: dict[str, Any] = {"train.batch_size": devices * given.get("train.batch_size", 1)}
    if "output_path" in given:  # published files share one, and each makes its own folder inside
        values["output"] = str(Path(given["output_path"]) / Path(source).stem)
    if "train.eval_data" in given:
        values["train.validate_every"] = given.get("train.snapshot_step", 2000) if given["train.eval_data"] else None
    if "test.scales" in given:
        values["test.size"], *values["test.extra_sizes"] = given["test.scales"]
    return values
