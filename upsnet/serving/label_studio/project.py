"""A project's labelling config: which of its tools and labels take the model's classes, and regions in their terms."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from upsnet.console import printable
from upsnet.data.classes import is_background
from upsnet.data.filenames import folded
from upsnet.data.formats.brush import encode_brush
from upsnet.errors import InputError
from upsnet.inference.coco_format import Record
from upsnet.inference.outlines import object_rings
from upsnet.inference.prediction import Prediction, Segment
from upsnet.structures.categories import Categories

_TOOLS = ("brushlabels", "polygonlabels", "brush", "polygon")  # the last two take their labels from a `Labels` tag
_MOST_LISTED = 10  # names in a mismatch, which is stored with every prediction


class Label(NamedTuple):
    value: str  # as regions state it
    tool: str  # one of `_TOOLS`
    tool_name: str
    list_name: str  # of the tag that lists the label


@dataclass(frozen=True)
class Project:
    image_name: str  # of the `Image` tag
    image_key: str  # in a task's data
    labels: dict[str, Label]  # all that can be drawn, by value
    of_class: dict[str, Label]  # by the name of the model's class
    mismatch: str  # names the classes and labels that have no partner, if there are any

    def image_address(self, data: Record) -> str:
        found: Any = data
        for key in [self.image_key] if self.image_key in data else self.image_key.split("."):
            found = found.get(key) if isinstance(found, dict) else None
        if not isinstance(found, str):
            raise InputError(f"Its data has no address of an image under `{self.image_key}`. Import it again.")
        return found

    def regions(self, prediction: Prediction, segment: Segment, label: Label, tolerance: float) -> Iterator[Record]:
        """Yield a segment as results. A thing is always one region, so that it stays one object in an export."""
        crop, size = prediction.whole(segment), prediction.ids.shape
        if label.tool.startswith("brush"):
            values: list[Record] = [{"format": "rle", "rle": encode_brush(crop.mask, crop.box[:2], size)}]
        else:
            rings = object_rings(crop.mask, crop.box[:2], size, tolerance, segment.isthing)
            if segment.isthing and rings[1:]:
                raise InputError(f"A {segment.name!r} is too intricate for a polygon. Use a brush, or `--simplify 1`.")
            values = [{"points": (100 * ring / size[::-1]).round(6).tolist(), "closed": True} for ring in rings]
        for value in values:
            region = {
                "id": secrets.token_hex(5),  # a click adds to the regions that are there, so ids must not repeat
                "to_name": self.image_name,
                "original_width": size[1],
                "original_height": size[0],
                "image_rotation": 0,
                "score": round(segment.score, 4),
            }
            kind = label.tool if label.tool.endswith("labels") else "labels"
            if kind != label.tool:
                yield region | {"from_name": label.tool_name, "type": label.tool, "value": value}
            yield region | {"from_name": label.list_name, "type": kind, "value": value | {kind: [label.value]}}


def read_project(config: str, categories: Categories) -> Project:
    """Match a labelling config to the model's classes. Of several tools that have a class, the first takes it."""
    try:
        tags = list(ElementTree.fromstring(config.strip()).iter())
    except (ElementTree.ParseError, ValueError) as error:
        raise InputError(f"The project's labelling config is not XML ({error}). Mend it in its settings.") from error
    images = {tag.get("name", ""): tag for tag in tags if _kind(tag) == "image"}
    tools = [tag for tag in tags if _kind(tag) in _TOOLS and tag.get("toName") in images]
    if not tools:
        raise InputError("The project's labelling config needs an `Image` with `BrushLabels` or `PolygonLabels`.")
    image_name, *others = {tool.get("toName", "") for tool in tools}
    if others or not (source := images[image_name].get("value", "").strip()).startswith("$"):
        raise InputError('The project must have one image a task, as `<Image name="image" value="$image"/>` has.')

    lists = [tag for tag in tags if _kind(tag) == "labels" and tag.get("toName") == image_name]
    named = [pair for tool in tools for pair in _labels(tool, [tool] if _kind(tool).endswith("labels") else lists)]
    of_class = {}
    for category in categories:
        exact = [label for name, label in named if name == category.name]
        if found := exact or [label for name, label in named if folded(name) == folded(printable(category.name))]:
            of_class[category.name] = found[0]
    labels = {label.value: label for _, label in reversed(named)}

    classes = [c.name for c in categories if c.name not in of_class and (c.isthing or not is_background(c.name))]
    unused = sorted(labels.keys() - {label.value for label in of_class.values()})
    mismatch = f"The project has no label for the model's {_listed(classes)}. " * bool(classes)
    mismatch += f"The model has no class for the project's {_listed(unused)}. " * bool(unused)
    mismatch += 'To pair a label with a class, give it `predicted_values="CLASS"`.' * bool(classes and unused)
    if not of_class:
        raise InputError(f"No label of the project is a class of the model. {mismatch}".strip())
    return Project(image_name, source[1:], labels, of_class, mismatch.strip())


def _labels(tool: Element, lists: list[Element]) -> Iterator[tuple[str, Label]]:
    """Yield the labels that a tool can draw, with each name that a class may have to take them."""
    for labels in lists:
        for tag in labels.iter():
            if _kind(tag) == "label" and (value := tag.get("alias") or tag.get("value")):
                label = Label(value, _kind(tool), tool.get("name", ""), labels.get("name", ""))
                names = [tag.get("value", ""), value, *map(str.strip, tag.get("predicted_values", "").split(","))]
                yield from ((name, label) for name in names if name)


def _kind(tag: Element) -> str:
    return tag.tag.lower()


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(map(repr, names[:_MOST_LISTED])) + f" and {more} more" * (more > 0)
