"""Loading one validated `Config` from an experiment file, its bases and `key=value` overrides.

Each source is a layer of dotted keys, laid over the ones before it.
"""

import difflib
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from upsnet.config.published import is_published, translate
from upsnet.config.root import FITTED_KEYS, Config, fields, flatten, keys_under
from upsnet.config.yaml_reader import parse_yaml, read_yaml
from upsnet.errors import InputError
from upsnet.storage.migrations import current_version, migrate

log = logging.getLogger(__name__)

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the experiments inside the package; a checkout has them beside it.
EXPERIMENTS = next((p for p in [_PACKAGE / "experiments"] if p.is_dir()), _PACKAGE.parent / "experiments")
# A layer that sets one of these keys unsets those that would hide it, unless it sets them too.
_HIDDEN_BY: dict[str, dict[str, Any]] = {
    "data.sizes": {"data.scale": None},
    "test.size": {"test.scale": None},
    "test.max_instances": {"test.raise_caps": False},
    "model.rpn.test_proposals": {"test.raise_caps": False},
    "test.score_threshold": {"test.class_thresholds": {}, "tune.score_threshold": False},
    "test.stuff_area_limit": {"tune.stuff_area_limit": False},
}
# A layer that changes one of these keys of a recipe scales the others along, unless it sets them too.
_SCALED_WITH = {
    "train.batch_size": ("train.lr", "train.steps", "train.warmup_steps", "train.decay_steps"),
    "train.steps": ("train.decay_steps",),
    "test.size": ("test.max_size",),
}
# The paper's recipes set these to score as the paper does. They count as defaults, so a run or a model keeps its own.
_PAPER_RECIPES = ("experiments/base.yaml", "experiments/r50_*.yaml")
_PAPER_SCORING = {("test.smooth_outlines", False), ("test.fixed_evaluation", True), ("data.copies", "scored")}

Overrides = Sequence[str] | Mapping[str, Any]  # `key=value` words, or values by their dotted keys


@dataclass(frozen=True)
class Layer:
    source: str  # for messages
    values: Mapping[str, Any]
    note: str = ""  # to log when the layer is applied


def load_config(experiment: str | Path, overrides: Overrides = ()) -> Config:
    """Read an experiment, given as a file or by the name of a shipped one, and apply `key=value` overrides."""
    config, given = Config(), set[str]()
    for layer in _layers(experiment, overrides):
        if layer.note:
            log.info("%s", layer.note)
        config = _apply(config, layer, given)
        given |= layer.values.keys()
    return config


def given_keys(experiment: str | Path, overrides: Overrides = ()) -> set[str]:
    """Return the keys that an experiment, its bases or the overrides set or imply. All others have their defaults."""
    given, implied = set[str](), set[str]()
    for layer in _layers(experiment, overrides):
        implied |= _unset_by(layer).keys()
        implied.update(*(_SCALED_WITH.get(key, ()) for key in given & layer.values.keys()))
        is_papers = any(map(Path(layer.source).match, _PAPER_RECIPES))
        given |= layer.values.keys() - {key for key, v in _PAPER_SCORING if is_papers and layer.values.get(key) == v}
    return given | implied


def users_keys(experiment: str | Path, overrides: Overrides = ()) -> set[str]:
    """Return the keys that the overrides or any file set, but for the shipped recipes that are meant for any data."""
    general = {EXPERIMENTS / f"{name}.yaml" for name in ("small", "small_r18", "large", "fast")}
    own = (layer for layer in _layers(experiment, overrides) if Path(layer.source).resolve() not in general)
    return {key for layer in own for key in layer.values}


def override(config: Config, overrides: Overrides) -> Config:
    """Apply `key=value` overrides to a stored config."""
    return _apply(config, command_line(overrides), set(fields()))


def updated(config: Config, values: Mapping[str, Any], source: str = "the config") -> Config:
    """Return a validated copy of `config` with exactly these dotted keys changed. `source` is named in errors."""
    tree = config.model_dump()
    auto = set(config.auto) - values.keys()
    for key, value in values.items():
        _check_key(key, source)
        if value == "auto" and key in FITTED_KEYS:
            auto.add(key)
            continue
        *sections, name = key.split(".")
        section = tree
        for part in sections:
            section = section[part]
        section[name] = value
    if "auto" not in values:
        tree["auto"] = sorted(auto)
    try:
        result = Config.model_validate(tree)
    except ValidationError as error:
        raise InputError(_explain(error, values, source)) from error
    if not set(result.auto) <= set(FITTED_KEYS):
        raise InputError(f"{source}: `auto` may list only {', '.join(FITTED_KEYS)}.")
    return result


def config_from_tree(tree: Mapping[str, Any], source: str) -> Config:
    """Read the config that a model, an ONNX file, a checkpoint or a bad-step record stores.

    An unknown key is left out and a value that is not allowed takes the default, each with a warning, so that the file
    stays readable.
    """
    stored = dict(flatten(tree))
    if stored.get("format_version", 1) in range(1, current_version("config")):
        stored = migrate("config", stored, source)
    stored.pop("format_version", None)
    values = {key: value for key, value in stored.items() if key in fields()}
    if isinstance(auto := values.get("auto"), list | tuple):
        values["auto"] = [key for key in auto if key in FITTED_KEYS]
    config, rejected = _updated_where_allowed(values)
    if unused := [key for key in stored if key not in values or key in rejected]:
        log.warning("%s: this upsnet has no use for the stored value of %s.", source, ", ".join(unused))
    return config


def _updated_where_allowed(values: Mapping[str, Any]) -> tuple[Config, set[str]]:
    """Return the config with the allowed ones of `values` set, and the keys of the others."""
    with suppress(InputError):
        return updated(Config(), values), set()
    config, rejected = Config(), set(values)
    for key in 2 * list(values):  # twice, as a rule between two keys may hold only once both are set
        with suppress(InputError):
            config = updated(config, {"auto": config.auto, key: values[key]})
            rejected.discard(key)
    return config, rejected


def find_experiment(name: str | Path, folder: Path = Path()) -> Path:
    """Return the file of an experiment, looked for in `folder` and then among the shipped ones."""
    given = Path(name).expanduser()
    candidates = [folder / given, folder / f"{given}.yaml"]
    if given.parent in (Path(), Path("experiments")):
        candidates += [EXPERIMENTS / given.name, EXPERIMENTS / f"{given.name}.yaml"]
    for path in candidates:
        if path.is_file():
            return path
    shipped = ", ".join(sorted(path.stem for path in EXPERIMENTS.glob("*.yaml")))
    raise InputError(f"{folder / given}: no such experiment file. Give a YAML file, or one of: {shipped}.")


def command_line(overrides: Overrides) -> Layer:
    """Parse overrides into a layer, and refuse unknown keys."""
    if isinstance(overrides, Mapping):
        layer = _layer(overrides, "the overrides")
        for key in layer.values:
            _check_key(key, layer.source)
        return layer
    values = {}
    for word in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, text = word.partition("=")
        if not equals:
            raise InputError(f"the command line: `{word}` is not a setting. Write `key=value`, like `train.lr=0.01`.")
        _check_key(key, "the command line")
        # A folder may be called `yes`, `1.10` or `a #1`.
        is_text = fields()[key].annotation in (str, str | None, Path, Path | None) and text not in ("", "null")
        if key == "data.root" and text not in ("", "null"):  # one folder, or a list of them
            is_text = not text.startswith("[") or os.path.exists(text)
        values[key] = text if is_text else parse_yaml(text, f"the command line, `{key}`")
    return _layer(values, "the command line")


def _layers(experiment: str | Path, overrides: Overrides) -> list[Layer]:
    path = find_experiment(experiment)
    return [Layer(str(path), {"output": Path("runs") / path.stem}), *_file_layers(path), command_line(overrides)]


def _file_layers(path: Path, children: tuple[Path, ...] = ()) -> list[Layer]:
    """Return the layers of an experiment file, with its bases first. `children` are the files that led to it."""
    if path.resolve() in children:
        raise InputError(f"{path}: `base` leads back to this file. Name another base, or rename the file.")
    tree = read_yaml(path)
    if is_published(tree):
        recipe, values, note = translate(tree, str(path))
        return [*_file_layers(EXPERIMENTS / f"{recipe}.yaml"), Layer(str(path), values, note)]
    values = dict(_layer(tree, str(path)).values)
    base, layer = values.pop("base", None), Layer(str(path), values)
    if base is None:
        return [layer]
    try:
        base_path = find_experiment(str(base), path.parent)
    except InputError as error:
        raise InputError(f"{path}: `base` names {error}") from error
    return [*_file_layers(base_path, (*children, path.resolve())), layer]


def _layer(tree: Mapping[str, Any], source: str) -> Layer:
    values = {}
    for key, value in flatten(tree):
        if key in values:
            raise InputError(f"{source}: the key `{key}` is repeated. Keep one.")
        values[key] = value
    values = migrate("config", values, source)
    del values["format_version"]
    return Layer(source, values)


def _apply(below: Config, layer: Layer, given_below: set[str]) -> Config:
    config = updated(below, {**_unset_by(layer), **layer.values}, layer.source)
    for cause, implied in _scaled_values(below, config).items():
        changes = {key: value for key, value in implied.items() if key not in layer.values and key not in config.auto}
        if cause in given_below and changes:
            config = updated(config, changes, layer.source)
            listed = ", ".join(f"{key}={value}" for key, value in changes.items())
            log.info("%s sets %s, so these scale with it: %s", layer.source, cause, listed)
    return config


def _unset_by(layer: Layer) -> dict[str, Any]:
    """Return the values that a layer resets, because they would hide a key that it sets."""
    hiding = (others for key, others in _HIDDEN_BY.items() if layer.values.get(key, "auto") != "auto")
    return {other: value for others in hiding for other, value in others.items()}


def _scaled_values(old: Config, new: Config) -> dict[str, dict[str, Any]]:
    """For each key of `_SCALED_WITH` that differs in `new`, return the values that follow from it."""
    changes: dict[str, dict[str, Any]] = {}
    growth = new.train.batch_size / old.train.batch_size
    if growth != 1:
        # The same images seen, and the same noise in each update.
        changes["train.batch_size"] = {
            "train.lr": float(f"{old.train.lr * growth ** (1 if new.train.optimizer == 'sgd' else 0.5):.6g}"),
            "train.steps": max(1, round(old.train.steps / growth)),
            "train.warmup_steps": round(old.train.warmup_steps / growth),
        }
        if new.train.schedule == "step":
            changes["train.batch_size"]["train.decay_steps"] = _scaled(old.train.decay_steps, 1 / growth)
    if new.train.steps != old.train.steps and new.train.schedule == "step":
        changes["train.steps"] = {
            "train.decay_steps": _scaled(old.train.decay_steps, new.train.steps / old.train.steps)
        }
    if new.test.size != old.test.size:
        changes["test.size"] = {"test.max_size": max(1, round(old.test.max_size * new.test.size / old.test.size))}
    return changes


def _scaled(steps: tuple[int, ...], factor: float) -> list[int]:
    return [max(1, round(step * factor)) for step in steps]


def _check_key(key: str, source: str) -> None:
    if key in fields():
        return
    if inside := keys_under(key):
        raise InputError(f"{source}: `{key}` is a section. Set a key inside it, like `{inside[0]}`.")
    same_name = [known for known in fields() if known.rpartition(".")[2] == key.rpartition(".")[2]]
    nearest = difflib.get_close_matches(key, same_name or fields(), n=1, cutoff=0)[0]
    raise InputError(f"{source}: unknown key `{key}`. Did you mean `{nearest}`?")


def _explain(error: ValidationError, values: Mapping[str, Any], source: str) -> str:
    first = error.errors()[0]
    place = ".".join(str(part) for part in first["loc"])
    reason = first["msg"].removeprefix("Value error, ").replace("Input should", "It should").rstrip(".")
    key = next((key for key in fields() if f"{place}.".startswith(f"{key}.")), None)
    if key is None:  # a rule between keys, whose own message names them
        return f"{source}: {reason}."
    meaning = " ".join(str(fields()[key].description).partition("\n\n")[0].split())
    return f"{source}: `{key}` cannot be {values.get(key)!r:.80}. {reason}. ({meaning})"
