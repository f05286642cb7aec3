"""Train Ultralytics' smallest segmentation model for some minutes on the CPU, and score it as `upsnet eval` would.

    pip install ultralytics  # under the AGPL, so in an environment of its own that also has upsnet
    python tools/peer_ultralytics.py --data ROOT --output OUT --size 416

It trains in Ultralytics' own loop, on each thing's whole mask. Nothing is downloaded, so it starts from random weights
unless `--weights` names a file such as yolo26n-seg.pt. The scores, and what it started from, go to OUT/scores.json.
"""

import argparse
import json
import os
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import peer_harness as harness  # beside this file
import torch
from PIL import Image
from pycocotools import mask as coco_mask

from upsnet.config import DataConfig
from upsnet.data.labels import Labelled
from upsnet.data.opening import open_training
from upsnet.data.split import Split
from upsnet.evaluation.average_precision import labelled_instances, match, precision
from upsnet.evaluation.metrics import mean_percent, mean_pq
from upsnet.evaluation.panoptic_quality import PQStat, pq_stat
from upsnet.inference.outlines import as_ring, joined, trace
from upsnet.inference.predictor import as_prediction
from upsnet.io.channels import to_rgb
from upsnet.structures.outputs import Segmentation

NETWORK = "yolo26n-seg.yaml"
LEAST_SCORE = 0.001  # for AP, as in Ultralytics' own validation

Found = tuple[np.ndarray, np.ndarray, np.ndarray]  # bool masks [N, H, W], things [N] from 0 and scores [N], best first


def whole_things(split: Split, index: int, truth: Labelled) -> list[dict[str, Any]]:
    """Return an image's things as COCO annotations, with whole masks where the labels overlap."""
    instances = split.instances(index)
    return labelled_instances(truth, split.categories) if instances is None else instances


def write_data(split: Split, folder: Path) -> Path:
    """Write the things of a split in YOLO's format, and return the file that describes it."""
    for name in ("images", "labels"):
        (folder / name).mkdir(parents=True)
    for index in range(len(split)):
        truth, lines = split.read(index), []
        Image.fromarray(to_rgb(truth.image)).save(folder / f"images/{index}.png", compress_level=1)
        for thing in whole_things(split, index, truth):
            if not thing["iscrowd"] and (parts := trace(coco_mask.decode(thing["segmentation"]).astype(bool))):
                ring = joined(list(map(as_ring, parts))) / truth.ids.shape[::-1]
                lines.append(" ".join(map(str, [thing["category_id"] - split.categories.num_stuff, *ring.flat])))
        (folder / f"labels/{index}.txt").write_text("\n".join(lines))
    (folder / "val.txt").write_text("./images/0.png")  # it insists on validating, which must cost it no time
    names = [category.name for category in split.categories if category.isthing]
    (file := folder / "data.yaml").write_text(json.dumps({"train": "images", "val": "val.txt", "names": names}))
    return file


def score(split: Split, predict: Callable[[np.ndarray], Found], options: argparse.Namespace) -> dict[str, Any]:
    """Return mask AP on whole masks, and things PQ at each threshold, where the better of two masks gets a pixel."""
    categories, matches = split.categories, defaultdict(list)
    stats = dict.fromkeys(options.thresholds, PQStat.empty(len(categories)))
    for index in range(len(split))[: options.limit]:
        truth = split.read(index)
        masks, things, scores = predict(to_rgb(truth.image))
        classes = things + categories.num_stuff
        rles = [coco_mask.encode(np.asfortranarray(mask, np.uint8)) for mask in masks]
        detected = [
            {"category_id": class_, "score": value, "segmentation": rle, "bbox": coco_mask.toBbox(rle).tolist()}
            for class_, value, rle in zip(classes.tolist(), scores.tolist(), rles, strict=True)
        ]
        for key, matched in match(whole_things(split, index, truth), detected).items():
            matches[key].append(matched)
        for threshold in stats:
            ids, count = np.zeros(truth.ids.shape, np.int32), int((scores > threshold).sum())
            for number in range(count, 0, -1):
                ids[masks[number - 1]] = number
            shown, numbers = np.unique(np.append(0, ids), return_inverse=True)
            found = Segmentation(
                numbers[1:].reshape(ids.shape).astype(np.int32), *(c[shown[1:] - 1] for c in (classes, scores))
            )
            stats[threshold] += pq_stat(truth, as_prediction(truth.image, found, categories))
    table = np.stack([precision(matches["mask", class_]) for class_ in range(len(categories))])
    return {
        "mask_ap": mean_percent(table.mean(1)),
        "mask_ap50": mean_percent(table[:, 0]),
        "pq_things": {threshold: mean_pq(stat, categories).things for threshold, stat in stats.items()},
    }


def offline_yolo(settings_folder: Path) -> Any:
    """Import Ultralytics with its telemetry, trackers and downloads off, and return its class `YOLO`."""
    settings_folder.mkdir()
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(settings_folder))
    import ultralytics

    ultralytics.settings.update({key: False for key, value in ultralytics.settings.items() if value is True})
    for font in ("Arial.ttf", "Arial.Unicode.ttf"):  # it would fetch one even offline, although nothing is drawn
        (ultralytics.utils.USER_CONFIG_DIR / font).touch()
    return ultralytics.YOLO


def main() -> None:
    parser = harness.common_parser(__doc__, "a data set that upsnet reads")
    parser.add_argument("--size", type=int, default=416, help="longer side of the images, a multiple of 32")
    parser.add_argument("--weights", type=Path, help="a pretrained .pt file to start from")
    parser.add_argument(
        "--vertical-flip", action="store_true", help="also flip images vertically, as suits micrographs"
    )
    parser.set_defaults(batch_size=4, thresholds=[0.05, 0.1, 0.25, 0.5])
    options = parser.parse_args()
    if options.weights and not options.weights.is_file():
        parser.error(f"{options.weights}: no such file")
    harness.set_up(options)
    output, (train, val) = options.output.resolve(), open_training(DataConfig(root=options.data))
    assert val, "the data has too few images to hold some out"

    yolo = offline_yolo(output / "settings")
    model = yolo(options.weights or NETWORK)
    model.add_callback("on_train_start", lambda _: torch.set_num_threads(options.threads))  # it sets its own number
    model.train(
        data=write_data(train, output / "data"),
        project=output,
        time=options.minutes / 60,
        imgsz=options.size,
        batch=options.batch_size,
        nbs=options.batch_size,  # its default would add up 64 images for each of very few steps
        overlap_mask=False,
        flipud=0.5 * options.vertical_flip,
        seed=options.seed,
        device="cpu",
        workers=0,
        cache="ram",
        amp=False,
        val=False,
        plots=False,
    )
    trained = yolo(model.trainer.last)

    def predict(pixels: np.ndarray) -> Found:
        (result,) = trained(
            Image.fromarray(pixels), imgsz=options.size, conf=LEAST_SCORE, retina_masks=True, verbose=False
        )
        masks = result.masks.data.bool().numpy() if result.masks else np.zeros((0, *pixels.shape[:2]), bool)
        order = np.argsort(-(scores := result.boxes.conf.numpy()))
        return masks[order], result.boxes.cls.long().numpy()[order], scores[order]

    start = options.weights.name if options.weights else f"random weights ({NETWORK})"
    facts = {"started_from": start, "minutes": options.minutes, "epochs": model.trainer.epoch + 1}
    text = json.dumps(facts | score(val, predict, options), indent=1)
    (output / "scores.json").write_text(text)
    print(text)


if __name__ == "__main__":
    main()
