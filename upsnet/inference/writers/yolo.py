"""YOLO segmentation: a line for each object, which holds its class and one polygon."""

import yaml

from upsnet.inference.outlines import joined
from upsnet.inference.writers.folder import FormatFolder
from upsnet.inference.writers.results import Results


def write(results: Results, folder: FormatFolder) -> None:
    """Write `data.yaml`, `images/` and `labels/`."""
    numbers = {category.id: number for number, category in enumerate(results.categories)}
    for result in results:
        folder.add_image(result, "images")
        lines = []
        for segment in result.segments:
            points = joined(result.rings(segment)) / result.ids.shape[::-1]
            lines.append(f"{numbers[segment.category_id]} {' '.join(f'{value:.7f}' for value in points.flat)}\n")
        folder.write_text(f"labels/{result.name}.txt", "".join(lines))
    description = {
        "train": "images",
        "val": "images",  # Ultralytics refuses a file without it
        "names": dict(enumerate(category.name for category in results.categories)),
        "stuff": [category.name for category in results.categories if not category.isthing],
    }
    folder.write_text("data.yaml", yaml.safe_dump(description, sort_keys=False, allow_unicode=True))
