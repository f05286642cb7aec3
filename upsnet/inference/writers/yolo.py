"""YOLO segmentation: a line for each object, which holds its class and one polygon."""

from collections.abc import Iterator

import yaml

from upsnet.inference.json_text import ROWS_AT_A_TIME
from upsnet.inference.outlines import joined
from upsnet.inference.writers.folder import FormatFolder
from upsnet.inference.writers.results import Result, Results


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
    """Yield the text of a label file, in pieces. `numbers` has the class's number for each category's id."""
    for segment in result.segments:
        points = joined(result.rings(segment)) / result.ids.shape[::-1]
        yield str(numbers[segment.category_id])
        for start in range(0, len(points), ROWS_AT_A_TIME):
            yield "".join(f" {value:.7f}" for value in points[start : start + ROWS_AT_A_TIME].ravel().tolist())
        yield "\n"
