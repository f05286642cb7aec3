"""Comparing what a panoptic JSON file says about an image with the pixels of its label PNG."""

from upsnet.data.images import UnreadableImage
from upsnet.data.labels import read_label
from upsnet.data.records import NO_BOX, Entry, Problem, Problems, Segment
from upsnet.data.regions import Regions
from upsnet.data.shapes import boxes_agree


def audit(entry: Entry) -> tuple[list[Segment], list[Problem]]:
    """The segments as the pixels have them, and each disagreement."""
    file = str(entry.label_path)
    regions = Regions(read_label(entry))
    found = dict(
        zip(regions.values.tolist(), zip(regions.areas.tolist(), regions.boxes.tolist(), strict=True), strict=True)
    )
    listed = {segment.id for segment in entry.segments}
    if listed and found.keys() - {0} and not listed & found.keys():
        raise UnreadableImage(
            f"{file}: holds the id {max(found)}, and none of those in its `segments_info`, such as {max(listed)}. "
            "A pixel's id must be R + 256 G + 65536 B."
        )
    segments, problems = [], Problems()
    for segment in entry.segments:
        id_ = segment.id
        if id_ not in found:
            problems.add(
                "segment_without_pixels", file, id_, f"segment {id_} is in the JSON but not here. It is dropped."
            )
            continue
        area, box = found[id_]
        wrong_area = segment.area is not None and abs(segment.area - area) >= 1
        wrong_box = segment.box != NO_BOX and not boxes_agree(segment.box, box)
        if id_ == 0 and (wrong_area or wrong_box):
            problems.add("segment_with_void_id", file, 0, "segment 0 cannot be told from void. It is dropped.")
            continue
        if wrong_area:
            text = f"segment {id_} has {area} pixels, not the `area` of {segment.area:g}. The pixels are used."
            problems.add("wrong_area", file, id_, text)
        if wrong_box:
            problems.add("bad_box", file, id_, f"segment {id_} does not fit its `bbox`. Its mask's box is used.")
        segments.append(segment._replace(box=tuple(box), area=area))
    for id_ in sorted(found.keys() - listed - {0}):
        problems.add("unlisted_segment", file, id_, f"segment {id_} is not in the JSON. Its pixels become void.")
    return segments, problems.listed
