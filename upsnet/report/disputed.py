"""The labels that a model most disputes, as `disputed.json` and as a page of close-ups."""

import io
import itertools
import math
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from upsnet.config import Config
from upsnet.data.labels import Labelled
from upsnet.data.made_masks import with_made_masks
from upsnet.data.opening import open_training_as
from upsnet.data.split import Split
from upsnet.evaluation.disputes import Dispute, find_disputes
from upsnet.evaluation.pictures import Crop, side_by_side
from upsnet.evaluation.records import Identity, Record, Weights, as_stored, as_text
from upsnet.inference.backends import Device
from upsnet.inference.backends.pytorch import choose_device
from upsnet.inference.loading import build_predictor
from upsnet.io.channels import to_rgb
from upsnet.report.page import fill_template, jpeg_url
from upsnet.storage.ownership import open_output
from upsnet.structures.categories import VOID
from upsnet.visualization.colors import class_colors
from upsnet.weights.model_file import read_model

LISTED = 200
LISTING, PAGE = "disputed.json", "disputed.html"


def write_disputed(weights: Path, config: Config, device: Device, folder: Path | None) -> tuple[Record, Path]:
    """Rank the training labels that `config.data` names. Returns what `disputed.json` holds, and the page's path.

    Unless given, the folder lies beside the weights, and is named after them and the data.
    """
    stored = read_model(weights)
    split = open_training_as(config.data, stored.categories)
    (split,) = with_made_masks([split], config.data, choose_device(device))
    predictor = build_predictor(stored, stored.config, device)
    scored = stored.config.model_copy(update={"data": config.data})
    identity = Identity.of(Weights(str(weights.absolute()), stored.checksum), split, scored, training=True)
    folder = folder or weights.parent / f"disputed-{stored.checksum}-{identity.data.fingerprint[:8]}"
    with open_output(folder) as output:
        output.check([LISTING, PAGE])
        disputes, labels = find_disputes(predictor, split, LISTED)
        rows, pictures = _describe(disputes, split)
        record = as_stored(identity.as_record() | {"labels": labels, "disputed": rows})
        output.write_text(LISTING, as_text(record))
        output.write_text(PAGE, fill_template(PAGE, name="Disputed labels", record=record, pictures=pictures))
    return record, folder / PAGE


def _describe(disputes: list[Dispute], split: Split) -> tuple[list[Record], list[str]]:
    """Return a row and a picture for each dispute, in their order. Each image is read once."""
    described = {}
    for index, group in itertools.groupby(sorted(disputes, key=lambda d: d.image), key=lambda d: d.image):
        truth, info = split.read(index), split.info(index)
        truth = truth._replace(image=to_rgb(truth.image))
        for dispute in group:
            mask = truth.ids == dispute.segment
            row = {
                "image_id": info.id,
                "file_name": info.file_name,
                "bbox": list(cv2.boundingRect(mask.view(np.uint8))),
                "area": int(mask.sum()),
                "label": split.categories[dispute.label].name,
                "suggestion": None if dispute.suggestion == VOID else split.categories[dispute.suggestion].name,
                "probability": float(f"{math.exp(-np.logaddexp(0, dispute.log_odds)):.3g}"),
            }
            described[dispute] = (
                row,
                _close_up(truth, mask, dispute.segment, class_colors(split.categories)[dispute.label]),
            )
    return [described[dispute][0] for dispute in disputes], [described[dispute][1] for dispute in disputes]


def _close_up(truth: Labelled, mask: np.ndarray, segment: int, color: tuple[int, int, int]) -> str:
    """Draw the bare photo beside the one with the label outlined, and return that as a data URL."""
    crop, jpeg = Crop.around(mask), io.BytesIO()
    picture = side_by_side(crop.photo(truth.image), crop.marked(truth.image, truth.ids, {segment: color}, segment))
    Image.fromarray(picture).save(jpeg, "JPEG", quality=85)
    return jpeg_url(jpeg.getvalue())
