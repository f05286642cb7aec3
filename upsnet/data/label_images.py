"""Label images: reading their values, and comparing them with what a JSON file says of them."""

import cv2
import numpy as np

from upsnet.data.label_values import read_binary, read_values
from upsnet.data.records import NO_BOX, Annotation, Entry, Problem, Problems
from upsnet.data.shapes import boxes_agree
from upsnet.io.channels import UnreadableImage
from upsnet.io.images import read_ids
from upsnet.structures.regions import Regions


def read_label(entry: Entry) -> np.ndarray:
    """int32 [H, W]: an entry's label image, in which each annotation's pixels hold its id."""
    path = str(entry.label_path)
    ids = decode_label(entry)
    if ids.shape != (entry.height, entry.width):
        sizes = f"the label is {ids.shape[1]}x{ids.shape[0]}, but its image is {entry.width}x{entry.height}"
        raise UnreadableImage(f"{path}: {sizes}. Export both at one size.")
    return number_components(ids) if entry.components else ids


def decode_label(entry: Entry) -> np.ndarray:
    """int32 [H, W]: the values of an entry's label image, by its encoding."""
    return {"colors": read_ids, "values": read_values, "binary": read_binary}[entry.encoding](str(entry.label_path))


def number_components(values: np.ndarray) -> np.ndarray:
    """int32 [H, W], with a number from 1 on each connected part of each value. The value 0 stays 0."""
    regions, numbers, count = Regions(values), np.zeros(values.shape, np.int32), 0
    for value, (x1, y1, x2, y2) in zip(regions.values.tolist(), regions.boxes.astype(int).tolist(), strict=True):
        if value:
            inside = values[y1:y2, x1:x2] == value
            # This algorithm numbers parts in reading order, whatever the number of threads.
            found, parts = cv2.connectedComponentsWithAlgorithm(inside.view(np.uint8), 8, cv2.CV_32S, cv2.CCL_SAUF)
            np.copyto(numbers[y1:y2, x1:x2], parts + count, where=inside)
            count += found - 1
    return numbers


def compare_with_pixels(entry: Entry) -> tuple[list[Annotation], list[Problem]]:
    """The annotations of a panoptic JSON file as its label image has them, and each disagreement."""
    file = str(entry.label_path)
    regions = Regions(read_label(entry))
    found = dict(
        zip(regions.values.tolist(), zip(regions.areas.tolist(), regions.boxes.tolist(), strict=True), strict=True)
    )
    listed = {annotation.id for annotation in entry.annotations}
    if listed and found.keys() - {0} and not listed & found.keys():
        raise UnreadableImage(
            f"{file}: holds the id {max(found)}, and none of those in its `segments_info`, such as {max(listed)}. "
            "A pixel's id must be R + 256 G + 65536 B."
        )
    annotations, problems = [], Problems()
    for annotation in entry.annotations:
        id_ = annotation.id
        if id_ not in found:
            text = f"segment {id_} is in the JSON but not here. It is dropped."
            problems.add("segment_without_pixels", file, id_, text)
            continue
        area, box = found[id_]
        wrong_area = annotation.area is not None and abs(annotation.area - area) >= 1
        wrong_box = annotation.box != NO_BOX and not boxes_agree(annotation.box, box)
        if id_ == 0 and (wrong_area or wrong_box):
            problems.add("segment_with_void_id", file, 0, "segment 0 cannot be told from void. It is dropped.")
            continue
        if wrong_area:
            text = f"segment {id_} has {area} pixels, not the `area` of {annotation.area:g}. The pixels are used."
            problems.add("wrong_area", file, id_, text)
        if wrong_box:
            problems.add("bad_box", file, id_, f"segment {id_} does not fit its `bbox`. Its mask's box is used.")
        annotations.append(annotation._replace(box=tuple(box), area=area))
    for id_ in sorted(found.keys() - listed - {0}):
        problems.add("unlisted_segment", file, id_, f"segment {id_} is not in the JSON. Its pixels become void.")
    return annotations, problems.listed
