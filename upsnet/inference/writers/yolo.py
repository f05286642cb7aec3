"""YOLO segmentation: a line for each object, which holds its class and one polygon."""

import logging
from collections.abc import Iterator

import yaml

from upsnet.inference.outlines import joined, shortened
from upsnet.inference.writers.folder import FormatFolder
from upsnet.inference.writers.results import Result, Results

log = logging.getLogger(__name__)


def write(results: Results, folder: FormatFolder) -> None:
    """Write `data.yaml`, `images/` and `labels/`."""
    numbers = {category.id: number for number, category in enumerate(results.categories)}
    for result in results:
        folder.add_image(result, "images")
        folder.write_text(f"labels/{result.name}.txt", _lines(result, numbers))
    description = {
        "train": "images",
        "val": "images",  # Ultralytics refuses a file without it
        "names": dict(enumerate(category.name for category in results.categories)),
        "stuff": [category.name for category in results.categories if not category.isthing],
    }
    folder.write_text("data.yaml", yaml.safe_dump(description, sort_keys=False, allow_unicode=True))


def _lines(result: Result, numbers: dict[int, int]) -> Iterator[str]:
    """Yield the lines of a label file. `numbers` has the class's number for each category's id."""
    for segment in result.segments:
        rings = result.rings(segment, join=True)
        if segment.isthing and rings[1:]:  # each line is an object, so only stuff can be cut into bands
            log.warning("%s: a `%s` is too intricate for YOLO, and is simplified.", result.source, segment.name)
            rings = [shortened(joined(rings))]
        for ring in rings:
            values = (ring / result.ids.shape[::-1]).ravel().tolist()
            yield f"{numbers[segment.category_id]} {' '.join(f'{value:.7f}' for value in values)}\n"
