"""A label format of your own: a table of circles for each split, as in `train.circles.csv`.

    image,class,x,y,radius
    dish1.png,colony,31.5,20,6

Run it with `UPSNET_PLUGINS=examples/circle_format.py upsnet train --cfg small_r18 data.root=FOLDER`.
"""

import csv
from collections import defaultdict
from pathlib import Path

import numpy as np

from upsnet.data.formats import Listing, Source, register_format
from upsnet.errors import InputError

SUFFIX = ".circles.csv"
ANGLES = np.linspace(0, 2 * np.pi, 48, endpoint=False)


def detect(root: Path) -> list[Source]:
    """One source for each split under `root`, or none if the folder is in another format."""
    return [Source(file.name.removesuffix(SUFFIX), file, (root / "images",)) for file in root.glob(f"*{SUFFIX}")]


def read(source: Source, listing: Listing) -> None:
    """Add the split's images and objects. Missing images and impossible shapes are reported for us."""
    circles = defaultdict(list)
    with source.labels.open(encoding="utf-8-sig", newline="") as file:
        for line, row in enumerate(csv.DictReader(file), start=2):
            try:
                x, y, radius = (float(row[key]) for key in ("x", "y", "radius"))
                circles[row["image"]].append((line, row["class"], x, y, radius))
            except (KeyError, TypeError, ValueError) as error:
                raise InputError(f"{source.labels}, line {line}: must give image, class, x, y and radius.") from error
    for name, path in zip(circles, listing.find_images(list(circles)), strict=True):
        image = listing.add_image(path, name=name)
        for line, category, x, y, radius in circles[name]:
            outline = np.stack([x + radius * np.cos(ANGLES), y + radius * np.sin(ANGLES)], axis=1)
            image.add_polygons(category, [outline], id=line)


register_format("circles", detect, read)
