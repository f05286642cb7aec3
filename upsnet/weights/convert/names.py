"""Matching another project's tensors to ours, by name and shape."""

import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from upsnet.config import ModelConfig
from upsnet.errors import InputError
from upsnet.model import build_model
from upsnet.structures.categories import Categories

State = dict[str, Tensor]
Shapes = dict[str, tuple[int, ...]]
Rules = Sequence[tuple[str, str]]  # (regular expression, replacement)

# Layers with outputs for each thing class, and how many. Other projects put the background first in all three;
# we keep it in the scores only.
THING_LAYERS = {"box_head.scores": 1, "box_head.deltas": 4, "mask_head.logits": 1}
_LISTED = 40


def layer_of(name: str) -> str:
    return name.rpartition(".")[0]


def class_rows(layer: str, classes: Sequence[int]) -> list[int]:
    """Return the rows of a per-class layer that serve these classes, after the background's if it has one."""
    background, each = int(layer == "box_head.scores"), THING_LAYERS.get(layer, 1)
    return [*range(background), *(background + index * each + row for index in classes for row in range(each))]


def shapes_of(state: Mapping[str, Tensor]) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in state.items()}


def model_shapes(config: ModelConfig, categories: Categories) -> Shapes:
    with torch.device("meta"):
        return shapes_of(build_model(config, categories).state_dict())


def check_tensors(state: Mapping[str, Tensor], wanted: Shapes, problem: str, remedy: str) -> None:
    """Refuse a state dict unless it has exactly the wanted names and shapes, listing those at fault."""
    given = shapes_of(state)
    faults = {
        "Missing": [name for name in wanted if name not in given],
        "Left over": [name for name in given if name not in wanted],
        "Of another shape": [
            f"{name} is {list(given[name])}, not {list(shape)}"
            for name, shape in wanted.items()
            if given.get(name, shape) != shape
        ],
    }
    if lines := [f"{kind}: {listing(names)}." for kind, names in faults.items() if names]:
        raise InputError("\n".join([f"{problem}. {remedy}.", *lines]))


def listing(names: Sequence[str]) -> str:
    return "; ".join(names[:_LISTED]) + (f"; and {len(names) - _LISTED} more" if len(names) > _LISTED else "")


def translate(state: Mapping[str, Tensor], wanted: Shapes, rules: Rules, problem: str, remedy: str) -> State:
    """Return the tensors of `state` under our names. `rules` turn each wanted name into the other project's."""
    ours = {renamed(name, rules): name for name in wanted}
    shapes = {}
    for theirs, name in ours.items():
        rows, *rest = wanted[name]
        shapes[theirs] = (rows + _background_rows(name), *rest)
    check_tensors(state, shapes, problem, remedy)
    return {name: state[theirs][_background_rows(name) :].float() for theirs, name in ours.items()}


def renamed(name: str, rules: Rules) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def _background_rows(name: str) -> int:
    return 0 if layer_of(name) == "box_head.scores" else THING_LAYERS.get(layer_of(name), 0)
