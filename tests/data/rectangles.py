"""Data sets of plain rectangles, whose pixels tell their class."""

import numpy as np

from tests.data.exports import CAR, CATEGORIES, ROAD, annotation, open_train, save_image, save_json

SHADES = np.array([80, 160, 240], np.uint8)  # of the classes road, car and dog


def rectangles(root, images, pixels=True):
    """A split of `(height, width, [(category, x1, y1, x2, y2), ...])`, all on road. Without `pixels` they are black."""
    content = {"images": [], "annotations": [], "categories": CATEGORIES}
    for number, (height, width, objects) in enumerate(images, 1):
        content["images"].append({"id": number, "file_name": f"{number}.png", "height": height, "width": width})
        image = np.zeros((height, width), np.uint8)
        for category, x1, y1, x2, y2 in [(ROAD, 0, 0, width, height), *objects]:
            content["annotations"].append(annotation(len(content["annotations"]), number, category, x1, y1, x2, y2))
            image[y1:y2, x1:x2] = SHADES[category - ROAD] * pixels
        save_image(root / f"train/{number}.png", image, compress_level=1)
    save_json(root / "annotations/instances_train.json", content)
    return open_train(root)


def scattered(rng, height, width, count, side, category=CAR):
    """An image with `count` squares at random places."""
    corners = rng.integers(0, (width - side + 1, height - side + 1), (count, 2)).tolist()
    return height, width, [(category, x, y, x + side, y + side) for x, y in corners]
