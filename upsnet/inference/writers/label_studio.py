"""Label Studio: tasks whose predictions are brush masks, which keep every pixel, hole and part."""

from urllib.parse import quote
from xml.etree import ElementTree

from upsnet.console import printable
from upsnet.data.formats.brush import encode_brush
from upsnet.inference.coco_format import Record
from upsnet.inference.prediction import Segment
from upsnet.inference.writers.folder import FormatFolder
from upsnet.inference.writers.results import Result, Results
from upsnet.structures.categories import Category

IMAGE_TAG, LABEL_TAG = "image", "label"


def write(results: Results, folder: FormatFolder) -> None:
    """Write `tasks.json` to import, `config.xml` for the project's interface, and `images/`."""
    folder.write_json("tasks.json", (_task(result, folder, results.provenance.checksum) for result in results))
    folder.write_text("config.xml", _interface(results.categories))


def _task(result: Result, folder: FormatFolder, checksum: str) -> Record:
    file_name = folder.add_image(result, "images", for_browser=True)
    regions = (_region(result, segment) for segment in result.segments)
    prediction: Record = {"model_version": f"upsnet {checksum}", "result": regions}
    if scores := [segment.score for segment in result.segments if segment.isthing]:
        prediction["score"] = round(sum(scores) / len(scores), 4)  # for sorting the doubtful tasks first
    return {"data": {"image": f"/data/local-files/?d=images/{quote(file_name)}"}, "predictions": iter([prediction])}


def _region(result: Result, segment: Segment) -> Record:
    label = printable(segment.name)  # as in the interface, whose XML cannot hold control characters
    rle = encode_brush(result.mask(segment), segment.box[:2], result.ids.shape)
    return {
        "id": f"segment{segment.id}",
        "type": "brushlabels",
        "from_name": LABEL_TAG,
        "to_name": IMAGE_TAG,
        "original_width": result.ids.shape[1],
        "original_height": result.ids.shape[0],
        "image_rotation": 0,
        "score": segment.score,
        "value": {"format": "rle", "rle": rle, "brushlabels": [label]},
    }


def _interface(categories: list[Category]) -> str:
    view = ElementTree.Element("View")
    ElementTree.SubElement(view, "Image", name=IMAGE_TAG, value="$image", zoom="true")
    labels = ElementTree.SubElement(view, "BrushLabels", name=LABEL_TAG, toName=IMAGE_TAG)
    for category in categories:
        color = f"#{bytes(category.color or ()).hex()}"
        ElementTree.SubElement(labels, "Label", value=printable(category.name), background=color)
    ElementTree.indent(view)
    return ElementTree.tostring(view, encoding="unicode") + "\n"
