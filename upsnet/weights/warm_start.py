"""Carrying a trained model's weights into one with other classes or other heads."""

import logging
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from operator import attrgetter
from typing import Any

import yaml

from upsnet.config import Config
from upsnet.config.published import CONVENTIONS
from upsnet.errors import InputError
from upsnet.model import PanopticModel
from upsnet.structures.categories import Categories
from upsnet.weights.adapting import with_adapted_stems
from upsnet.weights.convert.names import THING_LAYERS, State, class_rows, layer_of
from upsnet.weights.model_file import StoredModel

log = logging.getLogger(__name__)

_CLASS_LAYERS = (*THING_LAYERS, "semantic_head.logits")
_BACKBONE_KEYS = tuple(f"model.backbone.{key}" for key in ("name", "options", "depth", "width", "norm"))
# The other settings that decide which layers a model has, and their shapes.
_LAYER_KEYS = (
    "model.backbone.deformable_from",
    "model.head_norm",
    "model.class_agnostic",
    "model.fpn.channels",
    "model.fpn.hidden_channels",
    "model.fpn.global_context",
    "model.fpn.upsampling",
    "model.box_head.width",
    "model.box_head.layer_norm",
    "model.mask_head.kind",
    "model.mask_head.channels",
    "model.mask_head.layers",
)


def differences(source: Config, config: Config, keys: Iterable[str]) -> dict[str, Any]:
    """Return the source's values of those `keys` in which `config` differs."""
    return {key: attrgetter(key)(source) for key in keys if attrgetter(key)(source) != attrgetter(key)(config)}


def as_overrides(values: Mapping[str, Any]) -> str:
    """Format settings as `key=value` words to paste into a shell."""
    return " ".join(f"{key}={shlex.quote(_as_yaml(value))}" for key, value in values.items())


def _as_yaml(value: Any) -> str:
    return yaml.safe_dump(value, default_flow_style=True, width=1000).splitlines()[0]


def check_backbone(source: StoredModel, config: Config) -> None:
    """Refuse a source with another backbone: everything above it would be fed features that it never saw."""
    if differences(source.config, config, _BACKBONE_KEYS):
        settings = as_overrides(differences(source.config, config, _BACKBONE_KEYS + _LAYER_KEYS))
        raise InputError(f"{source.source}: its backbone is not this config's. To start from it, set `{settings}`.")


def warm_start(model: PanopticModel, config: Config, source: StoredModel) -> None:
    """Load every layer that fits, and in per-class layers the rows of classes with the same name."""
    check_backbone(source, config)
    if conventions := differences(source.config, config, CONVENTIONS):
        raise InputError(f"{source.source}: it was trained with other conventions. Set `{as_overrides(conventions)}`.")
    state = model.state_dict()
    source = replace(source, state=with_adapted_stems(source.state, model))
    loaded = _fitting(source.state, state)
    for name in loaded:
        if (layer := layer_of(name)) in _CLASS_LAYERS:
            ours, theirs = _shared_classes(model.categories, source.categories, things_only=layer in THING_LAYERS)
            if layer not in THING_LAYERS and model.config.learn_unlabelled and source.config.model.learn_unlabelled:
                ours, theirs = [*ours, len(model.categories)], [*theirs, len(source.categories)]
            state[name][class_rows(layer, ours)] = source.state[name][class_rows(layer, theirs)].to(state[name])
        else:
            state[name].copy_(source.state[name])

    shared, _ = _shared_classes(model.categories, source.categories, things_only=False)
    new = [category.name for index, category in enumerate(model.categories) if index not in shared]
    log.info("Loaded from %s: %s", source.source, _parts(loaded, state))
    log.info("Starting afresh: %s", _parts([name for name in state if name not in loaded], state) or "no layer")
    log.info("Classes carried over: %s", _some([model.categories[index].name for index in shared]))
    log.info("Classes starting afresh: %s", _some(new))
    if unused := [name for name in source.state if name not in loaded]:
        settings = as_overrides(differences(source.config, config, _LAYER_KEYS))
        hint = f". To use more of it, set `{settings}`" if settings else ""
        log.warning("Left unused in %s: %s%s", source.source, _parts(unused, source.state), hint)


def _fitting(source: State, state: State) -> list[str]:
    """Return the tensor names in both, without the layers in which a shape differs by more than the classes."""

    def fits(name: str) -> bool:
        first = int(layer_of(name) in _CLASS_LAYERS)
        return source[name].shape[first:] == state[name].shape[first:]

    shared = [name for name in state if name in source]
    misfits = tuple({f"{layer_of(name)}." for name in shared if not fits(name)})
    return [name for name in shared if not name.startswith(misfits)]


def _shared_classes(ours: Categories, theirs: Categories, things_only: bool) -> tuple[list[int], list[int]]:
    """Return our indices and theirs of the classes that have the same name, ignoring case."""

    def names(categories: Categories) -> list[str]:
        return [category.name.casefold() for category in categories if category.isthing or not things_only]

    places = {name: index for index, name in enumerate(names(theirs))}
    pairs = {index: places[name] for index, name in enumerate(names(ours)) if name in places}
    return list(pairs), list(pairs.values())


def _parts(names: list[str], state: State) -> str:
    """Describe these tensors by their parts of the model, like `backbone, fpn (context)`."""
    parts: dict[str, list[str]] = defaultdict(list)
    for name in sorted(names):
        part, inside = name.split(".", 1)
        kind = "offsets" if ".offset." in inside and part == "backbone" else "norms" if ".norm." in inside else ""
        parts[part].append(kind or layer_of(inside).removesuffix(".offset"))
    sizes = Counter(name.partition(".")[0] for name in state)
    return ", ".join(
        part if len(layers) == sizes[part] else f"{part} ({_some(list(dict.fromkeys(layers)))})"
        for part, layers in parts.items()
    )


def _some(names: list[str], limit: int = 12) -> str:
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more or "none"
