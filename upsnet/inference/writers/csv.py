"""Tables for a spreadsheet: the measures of each object, and the counts of each image."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from upsnet.console import printable
from upsnet.inference.writers.folder import FormatFolder
from upsnet.inference.writers.results import Results
from upsnet.structures.measures import centroid, perimeter

IMAGE_COLUMNS = ("name", "image", "frame")
OBJECT_COLUMNS = (
    *("segment_id", "class", "category_id", "isthing", "score", "area"),
    *("centroid_x", "centroid_y", "x1", "y1", "x2", "y2", "perimeter", "time"),
)
_FORMULA_START = re.compile(r'(?:^|(?<=[;\t\n]))(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])')  # full-width signs too


def write(results: Results, folder: FormatFolder) -> None:
    """Write `objects.csv` and `counts.csv`. Lengths and areas are in pixels."""
    things = [category for category in results.categories if category.isthing]
    uses = Counter([*IMAGE_COLUMNS, "objects", *(category.name for category in things)])
    headings = [c.name if uses[c.name] == 1 else f"{c.name} ({c.id})" for c in things]
    with _table(folder, "objects.csv") as add_object, _table(folder, "counts.csv") as add_counts:
        add_object([*IMAGE_COLUMNS, *OBJECT_COLUMNS])
        add_counts([*IMAGE_COLUMNS, "objects", *headings])
        for result in results:
            image = [result.name, str(result.source), result.frame]
            for segment in sorted(result.segments, key=lambda segment: segment.id):
                mask = result.mask(segment)
                x, y = centroid(mask)
                kind = [segment.id, segment.name, segment.category_id, int(segment.isthing), segment.score]
                place = [round(segment.box[0] + x, 2), round(segment.box[1] + y, 2), *segment.box]
                add_object([*image, *kind, segment.area, *place, round(perimeter(mask), 2), result.time])
            counts = Counter(segment.category_id for segment in result.segments if segment.isthing)
            add_counts([*image, counts.total(), *(counts[category.id] for category in things)])


@contextmanager
def _table(folder: FormatFolder, name: str) -> Iterator[Callable[[Sequence[object]], None]]:
    # Without the byte order mark, Excel misreads every letter beyond ASCII.
    with folder.writing(name) as path, path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        yield lambda row: writer.writerow([_as_text(cell) if isinstance(cell, str) else cell for cell in row])


def _as_text(cell: str) -> str:
    """Put an apostrophe before whatever a spreadsheet would take for a formula.

    That goes for the text after a semicolon, tab or line break too, since in many countries Excel splits rows there.
    """
    return _FORMULA_START.sub("'", printable(cell))
