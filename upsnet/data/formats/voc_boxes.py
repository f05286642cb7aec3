"""Pascal VOC's XML, as labelImg, CVAT and Roboflow write it: a file for each image, with a box for each object."""

from xml.etree import ElementTree

from upsnet.data.annotations import ImageLabels, Name
from upsnet.data.filenames import name_below
from upsnet.data.listing import Listing
from upsnet.data.records import IGNORED, Source
from upsnet.errors import InputError
from upsnet.io.fields import EncodingError, as_flag, as_integer, as_number, read_text

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read(source: Source, listing: Listing) -> None:
    paired = listing.paired((".xml",))
    names = {path: name_below(path, listing.image_folder) for path in paired}
    listing.leave_out([names[path] for path, labels in paired.items() if not labels], "XML file")
    for path, file in ((path, labels[0].path) for path, labels in paired.items() if labels):
        listing.watch(file)
        try:
            document = _parsed(file, listing.encoding)
        except EncodingError:
            raise
        except InputError as error:
            listing.skip_image(names[path], str(error))
            continue
        height, width = (as_integer(_text(document, f"size/{side}")) for side in ("height", "width"))
        size = (height, width) if height and width else None
        image = listing.add_image(path, name=names[path], size=size, label_file=file)
        for number, element in enumerate(document.iterfind("object"), 1):
            if image:
                _add_object(image, element, number)


def _parsed(file: str, encoding: str) -> ElementTree.Element:
    try:
        document = ElementTree.fromstring(read_text(file, encoding).lstrip())
    except ElementTree.ParseError as error:
        raise InputError(f"{file}: is not valid XML ({error}). Save it again.") from error
    if document.tag != "annotation":
        raise InputError(f"{file}: has no `annotation` at its top, so it is not Pascal VOC. Export it again.")
    return document


def _text(element: ElementTree.Element, path: str) -> str:
    return element.findtext(path, "").strip()


def _add_object(image: ImageLabels, element: ElementTree.Element, number: int) -> None:
    category: Name = _text(element, "name") or IGNORED
    if category is IGNORED:
        image.report("unknown_category", number, "has no `name`. It is ignored.")
    ignore = bool(as_flag(_text(element, "difficult")))
    if outline := [as_number(_text(each, ".")) for each in element.iterfind("polygon/*")]:  # Roboflow's x1, y1, ...
        image.add_polygons(category, [outline], ignore=ignore, id=number)
        return
    corners = [as_number(_text(element, f"bndbox/{corner}").replace(",", ".")) for corner in _CORNERS]
    numbers = [corner for corner in corners if corner is not None]
    if len(numbers) < 4:  # its place is unknown, so it would be learnt as background
        image.discard(f"{image.file}: object {number} needs a `bndbox` with {', '.join(_CORNERS)}. Draw it again.")
        return
    (x1, x2), (y1, y2) = sorted(numbers[::2]), sorted(numbers[1::2])
    image.add_box(category, (x1 - 1, y1 - 1, x2, y2), ignore=ignore, id=number)  # VOC counts pixels from 1
