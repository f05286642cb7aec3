"""YOLO: a text file for each image, with a line for each object.

A line holds a class number, then an outline's x y pairs or a box's centre and size, as fractions of the image's sides.
"""

import numpy as np

from upsnet.data.annotations import ImageLabels, Name
from upsnet.data.filenames import name_below
from upsnet.data.formats.class_lists import NearestLists
from upsnet.data.listing import Listing
from upsnet.data.records import AUTO, IGNORE, IGNORED, Columns, NamedValue, Source
from upsnet.errors import InputError
from upsnet.io.fields import EncodingError, read_text

_REACH = 0.5  # how far outside the image a point may lie, as a fraction of its side


def read(source: Source, listing: Listing) -> None:
    lists = NearestLists(listing)
    for named in source.classes:
        if named.name != IGNORE and all(category.name != named.name for category in listing.categories):
            listing.add_category(named.name, named.value)
    for path, labels in listing.paired((".txt",)).items():
        if source.labelled_only and not labels:
            continue
        file = labels[0].path if labels else None  # an image without a file has no objects
        image = listing.add_image(path, name=name_below(path, listing.image_folder), label_file=file)
        if image and file:
            try:
                rows = read_rows(file, listing.encoding)
            except EncodingError:
                raise
            except InputError as error:  # the object's place is unknown, so it would be learnt as background
                image.discard(str(error))
            else:
                _add_objects(image, _without_extras(rows, source.columns, listing), lists.of(file), source)


def read_rows(file: str, encoding: str) -> dict[int, np.ndarray]:
    """Return the numbers on each line of a label file, by the line's number. A decimal comma is read as a point."""
    rows = {}
    for number, line in enumerate(read_text(file, encoding).splitlines(), 1):
        if cells := line.partition("#")[0].replace(",", ".").split():
            try:
                rows[number] = row = np.array(cells, np.float64)
            except ValueError as error:
                fault = f"must hold only numbers, with spaces between them ({error!s:.80})"
                raise InputError(f"{file}: line {number} {fault}. Mend that line.") from error
            if len(row) < 5 or not np.isfinite(row).all() or not 0 <= row[0] < 2**31 or row[0] % 1:
                fault = "must hold a whole class number and then at least four finite coordinates"
                raise InputError(f"{file}: line {number} {fault}. Mend that line.")
    return rows


def _without_extras(rows: dict[int, np.ndarray], columns: Columns, listing: Listing) -> dict[int, np.ndarray]:
    """Return the rows with only their class, and their outline or box."""
    if columns == "box+keypoints":
        return {line: row[:5] for line, row in rows.items()}
    if columns == "outline+confidence+track":  # a tracker writes no number for an object that it has not taken up yet
        return {line: row[: max(len(row) - 1 - len(row) % 2, 5)] for line, row in rows.items()}
    if rows and all(len(row) % 2 == 0 for row in rows.values()):
        listing.assume("the last number of a line with an odd count of coordinates is a confidence or a track number")
        rows = {line: row[:-1] for line, row in rows.items()}
    if columns == "box+outline":
        return {line: np.delete(row, range(1, 5)) if len(row) > 5 else row for line, row in rows.items()}
    return rows


def _add_objects(image: ImageLabels, rows: dict[int, np.ndarray], own: list[NamedValue], source: Source) -> None:
    """Add a file's objects. `own` is its list of classes, of which those with one name are one class."""
    names: dict[int, Name] = {named.value: IGNORED if named.name == IGNORE else named.name for named in own}
    for line, row in rows.items():
        number, numbers = int(row[0]), row[1:]
        if np.abs(numbers - 0.5).max() > 0.5 + _REACH:
            image.discard(
                f"{image.file}: line {line} has numbers outside 0 to 1. Divide coordinates by the image's sides, and "
                "remove other columns, such as keypoints or track numbers."
            )
            return
        if source.other_values == AUTO and number not in names:
            image.listing.add_category(f"class_{number}", number)
        category = names.get(number, number)
        numbers = numbers * np.resize([image.width, image.height], len(numbers))
        if len(numbers) == 4:
            x, y, width, height = numbers.tolist()
            image.add_box(category, (x - width / 2, y - height / 2, x + width / 2, y + height / 2), id=line)
        else:
            image.add_polygons(category, [numbers], id=line)
