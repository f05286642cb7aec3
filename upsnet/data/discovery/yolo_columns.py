"""Telling YOLO's label files from other text, and judging what the numbers on their lines are."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from upsnet.data.discovery.class_names import find_class_names, is_class_list
from upsnet.data.discovery.pairing import Link, find_links
from upsnet.data.discovery.tree import Tree
from upsnet.data.formats.yolo import read_rows
from upsnet.data.records import AUTO, IGNORE, Columns, Source, spread
from upsnet.errors import InputError
from upsnet.io.fields import glimpse

_START = rb"(?m)^[ \t]*\d+(?:\.0*)?(?:[ \t]+-?(?:[01]?[.,]\d*|[01]|[\d.]+e-\d+)(?!\S)){%d}"  # a class, and fractions
_LINE, _OUTLINE = re.compile(_START % 4), re.compile(_START % 6)
_JUDGED_FILES = 100


def is_label_file(file: str, outlines: bool = False) -> bool:
    """Tell whether a file begins with YOLO's lines, or with `outlines` whether those hold more than a box."""
    is_candidate = not is_class_list(os.path.basename(file)) and os.path.isfile(file)
    return is_candidate and bool((_OUTLINE if outlines else _LINE).search(glimpse(Path(file), 512)))


def link_text_files(tree: Tree) -> list[Link]:
    """Empty files are images without objects, and there may be many, so the examples are sought among the others."""
    texts = tree.free_labels((".txt",))
    by_folder: dict[str, list[str]] = {}
    for path in texts:
        by_folder.setdefault(os.path.dirname(path), []).append(os.path.join(tree.root, path))
    holds_labels = {}

    def is_example(path: str) -> bool:
        if (folder := os.path.dirname(path)) not in holds_labels:
            filled = (file for file in by_folder[folder] if os.path.isfile(file) and os.path.getsize(file))
            holds_labels[folder] = any(is_label_file(file) for _, file in zip(range(8), filled, strict=False))
        file = os.path.join(tree.root, path)
        return holds_labels[folder] and os.path.isfile(file) and (not os.path.getsize(file) or is_label_file(file))

    return find_links(texts, tree.free_images(), is_example, lambda label, image: True)


def judge_lines(tree: Tree, sources: Sequence[Source]) -> dict[str, Any]:
    """Return the fields of `Source` that say how these splits' lines are read, and what their classes are called."""
    rows: list[np.ndarray] = []
    for labels in spread([labels for source in sources for labels in tree.labelled(source)], _JUDGED_FILES):
        try:
            rows += read_rows(labels[0], tree.encoding).values()
        except InputError:  # reading names it
            continue
    fields: dict[str, Any] = {"notes": (), "question": ""}
    if not sources[0].classes:
        names = find_class_names(tree, sources, {int(row[0]) for row in rows})
        fields = {"classes": () if names.file_name else tuple(names.classes), "class_list": names.file_name}
        fields |= {"other_values": IGNORE if names.classes else AUTO, "notes": names.notes, "question": names.question}
        if not names.classes:
            fields["notes"] = ("the classes are called class_0, class_1 and so on (`data.class_names` names them)",)
    if sources[0].columns == "outline":
        fields["columns"], note, question = _columns([row[1:] for row in rows])
        fields["notes"] += (note,) * bool(note)
        fields["question"] = fields["question"] or question
    return fields


def _columns(rows: list[np.ndarray]) -> tuple[Columns, str, str]:
    """Return what the numbers after the class are, with what that assumes and what it leaves to ask."""
    even, long = [row for row in rows if len(row) % 2 == 0 and len(row) > 4], [row for row in rows if len(row) > 5]
    lasts = np.array([row[-1] for row in even])
    ends_whole = len(even) > 2 and (lasts % 1 == 0).all() and not any(row[:-2].max() > 1.5 for row in even)
    if ends_whole and (lasts.max() > 1 or all(row[-2] % 1 and row[1] % 1 for row in even)):
        return "outline+confidence+track", "the last two numbers of a line are a confidence and a track number", ""
    if long and all(map(_begins_with_its_box, long)):
        return "box+outline", "the first four numbers of a line are the box of the outline that follows", ""
    if long and len({len(row) for row in long}) == 1 and _have_keypoints(np.array(long)):
        question = (
            "The lines look like boxes with keypoints, as for pose, and not like outlines. Export polygons; or if they "
            "are outlines, set `columns: outline`."
        )
        return "box+keypoints", "", question
    corners = [row[:8].reshape(4, 2) for row in long if len(row) in (8, 9)]
    is_parallel = [np.abs(c[0] + c[2] - c[1] - c[3]).max() < 2e-3 for c in corners]
    is_turned = any(np.abs(c[1] - c[0]).min() > 5e-3 for c in corners)
    if len(corners) == len(long) > 2 and np.mean(is_parallel) > 0.8 and is_turned:
        question = (
            "Every line is a turned rectangle. If these are oriented boxes, no mask can be learnt from them; "
            "if they are "
            "true outlines, delete `undecided` from the description."
        )
        return "outline", "", question
    return "outline", "", ""


def _begins_with_its_box(row: np.ndarray) -> bool:
    points = row[4 : len(row) // 2 * 2].reshape(-1, 2)
    low, high = points.min(axis=0), points.max(axis=0)
    return len(points) > 2 and bool(np.abs(row[:4] - [*(low + high) / 2, *(high - low)]).max() < 0.01)


def _have_keypoints(rows: np.ndarray) -> bool:
    """Tell whether lines [N, K] are a box and then points inside it, each perhaps with a flag or a confidence.

    An outline may lie in the box that its first two points would give, but then its second point does too.
    """
    centre, size, rest = rows[:, None, :2], rows[:, None, 2:4], rows[:, 4:]
    is_box = (np.abs(centre - 0.5) + size / 2 <= 0.52).all(axis=(1, 2))
    is_no_point = (np.abs(size - centre) > 0.55 * size).any(axis=(1, 2))
    for step in (2, 3) if rest.shape[1] > 2 else (2,):
        points = rest[:, : rest.shape[1] // step * step].reshape(len(rows), -1, step)
        is_inside = (np.abs(points[..., :2] - centre) <= 0.55 * size + 0.01).all(axis=2)
        fits = is_box & (is_inside | ~points[..., :2].any(axis=2)).all(axis=1)  # 0 0 is a point that is hidden
        has_flags = step == 3 and np.isin(points[..., 2], (0, 1, 2)).all()
        if rest.shape[1] % step < 2 and fits.mean() > 0.7 and (has_flags or (fits & is_no_point).mean() > 0.25):
            return True
    return False
