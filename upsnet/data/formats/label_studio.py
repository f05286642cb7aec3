"""Label Studio's own JSON, whole or as JSON-MIN: a list of tasks, each with an image and its regions.

Coordinates are percentages of the image as the browser showed it, so of the upright photo.
"""

import base64
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from upsnet.data.annotations import ImageLabels, Name
from upsnet.data.filenames import name_below
from upsnet.data.formats import curves
from upsnet.data.formats.brush import decode_brush
from upsnet.data.formats.class_lists import as_name
from upsnet.data.label_images import read_embedded_mask
from upsnet.data.listing import Listing
from upsnet.data.records import IGNORED, Source
from upsnet.data.shapes import BadShape
from upsnet.errors import InputError
from upsnet.io.fields import as_integer, as_key, as_number, read_json
from upsnet.io.images import IMAGE_SUFFIXES, size_mismatch

_GEOMETRY = {"rle", "imageDataURL", "points", "vertices", "x"}

Json = dict[str, Any]


class _Task(NamedTuple):
    id: int | str
    address: str  # of its image
    regions: list[Json] | None  # None if nobody has annotated it


def read(source: Source, listing: Listing) -> None:
    listing.frame = listing.frame or "upright"
    tasks = _tasks(listing)
    listing.leave_out([_file_name(t.address)[:100] for t in tasks if t.regions is None], "annotation")
    tasks = [task for task in tasks if task.regions is not None]
    paths = iter(listing.find_images([task.address for task in tasks if not task.address.startswith("data:")]))
    for task in tasks:
        if task.address.startswith("data:"):
            name = f"task_{task.id}.{'png' if task.address.startswith('data:image/png') else 'jpg'}"
            image = listing.add_image(name, name=name, content=_embedded(task.address))
        elif isinstance(path := next(paths), str):
            image = listing.add_image(path, name=name_below(path, listing.image_folder))
        else:
            listing.skip_image(_file_name(task.address), f"{path} Put the images beside {source.labels.name}.")
            continue
        for region in task.regions or ():
            try:
                if image:
                    _add_region(image, region)
            except BadShape as error:  # its place is unknown, so it cannot be ignored
                image.discard(f"{source.labels}: region {region['id']} of task {task.id} {error}. Draw it again.")


def _tasks(listing: Listing) -> list[_Task]:
    file = listing.source.labels
    listed = _objects(read_json(file, listing.encoding), "the file", file)
    is_annotated = any(task.get("annotations") or task.get("completions") or "data" not in task for task in listed)
    if not is_annotated and not listing.source.predicted:
        raise InputError(
            f"{file}: no task has `annotations`, and `predictions` are not taken as labels. "
            "Submit the tasks in Label Studio, and export them again."
        )
    tasks = []
    for number, task in enumerate(_newest_rows(listed, listing), 1):
        id_ = as_integer(task.get("id")) or number
        if isinstance(task.get("data"), dict):
            results = _chosen_results(task, listing, "annotations" if is_annotated else "predictions")
            address, regions = _address(task["data"]), None if results is None else _regions(results, file)
        else:
            address, regions = _address(task), _short_regions(task)
        if address is None:
            text = f"{file}: task {id_} must name one image in its `data`, best under the key `image`."
            listing.skip_image(f"task {id_}", text)
        elif len({region["on"] for region in regions or ()}) > 1:
            listing.skip_image(f"task {id_}", f"{file}: task {id_} has regions on several images. Make a task of each.")
        else:
            tasks.append(_Task(id_, address, regions))
    return tasks


def _newest_rows(listed: list[Json], listing: Listing) -> list[Json]:
    """Return one row for each task. JSON-MIN has a row for each annotation, so it may list a task several times."""
    rows: dict[object, Json] = {}
    for number, row in enumerate(listed):
        key = (as_key(row.get("id")), _address(row)) if "annotation_id" in row and "data" not in row else number
        if key in rows:
            listing.assume("of a task's several annotations, the one marked as ground truth counts, or else the newest")
        rows[key] = max(row, rows.get(key, row), key=_precedence)
    return list(rows.values())


def _precedence(annotation: Json) -> tuple[bool, str]:
    return bool(annotation.get("ground_truth")), str(annotation.get("updated_at") or "")


def _chosen_results(task: Json, listing: Listing, field: str) -> list[Json] | None:
    file = listing.source.labels
    annotations = _objects(task.get(field) or task.get("completions") or [], f"`{field}`", file)
    annotations = [annotation for annotation in annotations if not annotation.get("was_cancelled")]
    if not annotations:
        return None
    if len(annotations) > 1:
        listing.assume("of a task's several annotations, the one marked as ground truth counts, or else the newest")
    best = max(reversed(annotations), key=_precedence)
    return _objects(best.get("result") or [], "`result`", file)


def _regions(results: list[Json], file: Path) -> list[Json]:
    """Return the results that have a shape. A shape and its label may be two results with one id, which are joined."""
    regions: defaultdict[str | int, Json] = defaultdict(dict)
    for number, result in enumerate(results, 1):
        value = result.get("value")
        if isinstance(value, dict):
            id_: str | int = as_key(result.get("id")) or number
            if _GEOMETRY & value.keys() and _labels(regions[id_]) and _labels(value) and not _same(regions[id_], value):
                id_ = number  # scripts give one id to different regions
            on = f"{result.get('to_name')} {result.get('item_index')}"
            size = {key: result[key] for key in ("original_width", "original_height") if key in result}
            regions[id_] = {"id": id_, "on": on, **size, **value} | {k: v for k, v in regions[id_].items() if v}
    return [region for region in regions.values() if _GEOMETRY & region.keys()]


def _same(first: Json, second: Json) -> bool:
    return all(first.get(key) == second.get(key) for key in (*_GEOMETRY, "y"))


def _short_regions(task: Json) -> list[Json] | None:
    """JSON-MIN lists the shapes under the name of the tool that drew them."""
    values = [value for field in task.values() if isinstance(field, list) for value in field if isinstance(value, dict)]
    regions = [value | {"id": number, "on": ""} for number, value in enumerate(values, 1) if _GEOMETRY & value.keys()]
    return regions if regions or task.get("annotation_id") else None


def _labels(region: Json) -> list[str]:
    lists = (value for key, value in region.items() if key.endswith("labels") and isinstance(value, list))
    return [name for labels in lists for label in labels if (name := as_name(label))]


def _add_region(image: ImageLabels, region: Json) -> None:
    id_, height, width = region["id"], image.height, image.width
    is_mask = "rle" in region or "imageDataURL" in region
    _check_size(image, region, exactly=is_mask)
    if "x" in region and not region.keys() & {"height", "radiusX"}:
        image.report("no_mask", id_, "is a key point, which has no area. It is dropped.")
        return
    labels = _labels(region)
    category: Name = labels[0] if labels else IGNORED
    if category is IGNORED:
        image.report("unknown_category", id_, "has no label. It is ignored.")
    elif len(set(labels)) > 1:
        image.listing.assume("of a region's several labels, the first is its class")

    def pixels(x_key: str, y_key: str, fields: Any = region) -> tuple[float, float]:
        x, y = (as_number(fields.get(key)) if isinstance(fields, dict) else None for key in (x_key, y_key))
        if x is None or y is None:
            raise BadShape(f"needs numbers as its `{x_key}` and `{y_key}`")
        return x * width / 100, y * height / 100

    degrees = as_number(region.get("rotation")) or 0
    if "rle" in region:
        image.add_mask(category, decode_brush(region["rle"], height, width), id=id_)
    elif is_mask:
        image.add_mask(category, read_embedded_mask(_embedded(region["imageDataURL"])), id=id_)
    elif "points" in region:
        pairs = region["points"] if isinstance(region["points"], list) and region["points"] else [None]
        points = [dict(zip("xy", pair, strict=False)) if isinstance(pair, list) else None for pair in pairs]
        image.add_polygons(category, [[n for point in points for n in pixels("x", "y", point)]], id=id_)
    elif "vertices" in region:
        raise BadShape("is a vector, which is not read: use the polygon or the brush")
    elif "radiusX" in region:
        image.add_polygons(category, [curves.ellipse(pixels("x", "y"), pixels("radiusX", "radiusY"), degrees)], id=id_)
    else:
        corners = curves.rectangle(pixels("x", "y"), pixels("width", "height"), degrees)
        xs, ys = corners[::2], corners[1::2]
        image.add_box(category, (min(xs), min(ys), max(xs), max(ys)), id=id_)


def _check_size(image: ImageLabels, region: Json, exactly: bool) -> None:
    """Percentages also fit a resized copy of the image, but not one of another shape."""
    height, width = as_integer(region.get("original_height")), as_integer(region.get("original_width"))
    if not height or not width or (height, width) == (image.height, image.width):
        return
    is_resized = abs(height * image.width - width * image.height) <= max(height, width, image.height, image.width)
    if exactly or not (is_resized or image.header.fits(height, width)):
        image.discard(size_mismatch(image.entry.path, (image.height, image.width), (height, width)))


def _address(fields: Json) -> str | None:
    """Return the one field of a task that holds an image's address."""
    if isinstance(fields.get("image"), str):
        return fields["image"]
    texts = [text for text in fields.values() if isinstance(text, str)]
    found = {t for t in texts if t.startswith("data:image") or Path(_file_name(t)).suffix.lower() in IMAGE_SUFFIXES}
    return found.pop() if len(found) == 1 else None


def _file_name(address: str) -> str:
    path = address.partition("?d=")[2] or address.partition("?")[0]
    return unquote(path).replace("\\", "/").rpartition("/")[2]


def _embedded(address: Any) -> bytes:
    """Return the bytes of a `data:` address, which are empty if it holds none."""
    try:
        return base64.b64decode(str(address).partition(",")[2])
    except ValueError:
        return b""


def _objects(values: Any, what: str, file: Path) -> list[Json]:
    if not isinstance(values, list) or not all(isinstance(value, dict) for value in values):
        raise InputError(f"{file}: {what} must be a list of objects. Export the project again, as JSON.")
    return values
