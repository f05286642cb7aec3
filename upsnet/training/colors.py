"""Keeping each class's colour through fine-tuning, whichever classes come or go."""

import logging
from dataclasses import replace
from pathlib import Path

from upsnet.data.split import Split
from upsnet.errors import InputError
from upsnet.structures.categories import Categories
from upsnet.training.folder import RunFolder
from upsnet.visualization.colors import Color, class_colors
from upsnet.weights.model_file import read_model

log = logging.getLogger(__name__)


def inherited_colors(init_from: Path | None, categories: Categories, folder: RunFolder) -> dict[str, Color]:
    """The colours that these classes had in the model that the run starts from, by name.

    They are empty if the classes would get those colours anyway. The event `started` keeps them for a resumed run.
    """
    if started := folder.events_of("started"):
        return {name: tuple(color) for name, color in started[-1].get("colors", {}).items()}
    if init_from is None:
        return {}
    try:
        source = read_model(init_from).categories
    except InputError as error:  # such as a Mask R-CNN, whose classes have no colours
        log.debug("No colours are taken over: %s", error)
        return {}
    earlier = {category.name: color for category, color in zip(source, class_colors(source), strict=True)}
    anyway = {category.name: color for category, color in zip(categories, class_colors(categories), strict=True)}
    shared = {name: color for name, color in earlier.items() if name in anyway}
    return {} if shared.items() <= anyway.items() else shared


def recolored(split: Split, colors: dict[str, Color]) -> Split:
    """The split with these colours for the classes whose labels state none."""
    members = (replace(category, color=category.color or colors.get(category.name)) for category in split.categories)
    return replace(split, categories=Categories(tuple(members)))
