"""Data sets of boxes, and a stand-in for SAM."""

import json

import numpy as np

from upsnet.data import made_masks, sam


def use_stand_in(monkeypatch, rejects=lambda box: False):
    """Replace SAM's network by one that finds the ellipse in each box. Returns the list of the images that it sees."""
    seen = []

    def logits(self, image, boxes):
        seen.append(image)
        y, x = (np.mgrid[:128, :128] + 0.5) * sam.SIDE / 128
        for x1, y1, x2, y2 in boxes:
            distance = np.hypot((2 * x - x1 - x2) / (x2 - x1), (2 * y - y1 - y2) / (y2 - y1)).astype(np.float32)
            yield (0.3 if rejects((x1, y1, x2, y2)) else 1) - distance

    monkeypatch.setattr(sam.Sam, "__init__", lambda *_: None)
    monkeypatch.setattr(sam.Sam, "_logits", logits)
    monkeypatch.setattr(made_masks, "find_spec", lambda _: True)
    return seen


def without_masks(file, chosen=lambda annotation: True):
    """Leave only their boxes to some annotations of a COCO file."""
    content = json.loads(file.read_text())
    for annotation in filter(chosen, content["annotations"]):
        del annotation["segmentation"]
    file.write_text(json.dumps(content))
