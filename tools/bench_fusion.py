"""PQ of the panoptic head against a plain overlay of the masks on the semantic map, from the same weights.

    python tools/bench_fusion.py runs/small_r18/model.safetensors [key=value ...] [--thresholds 0.3 0.5]

The overlay is Panoptic FPN's: masks are laid best first, one that is over half hidden is dropped, and the other pixels
take their semantic class if that is stuff.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
from pycocotools import mask as coco_mask

from upsnet.data.opening import open_validation
from upsnet.evaluation.average_precision import detected_instances
from upsnet.evaluation.metrics import mean_pq
from upsnet.evaluation.panoptic_quality import PQStat, pq_stat
from upsnet.inference.loading import build_predictor, configure
from upsnet.inference.predictor import Predictor, as_prediction
from upsnet.structures.arrays import to_numpy
from upsnet.structures.outputs import Detections, Segmentation
from upsnet.weights.model_file import read_model


def overlay(labels: np.ndarray, found: Detections, num_stuff: int, stuff_area_limit: int) -> Segmentation:
    """Fuse the [H, W] semantic classes with detections at the same size, as Panoptic FPN does."""
    ids, classes = np.zeros(labels.shape, np.int32), []
    for instance in detected_instances(found, (labels.shape[0], labels.shape[1])):
        mask = coco_mask.decode(instance["segmentation"]).astype(bool)
        visible = mask & (ids == 0)
        if visible.any() and 2 * visible.sum() >= mask.sum():
            classes.append(instance["category_id"])
            ids[visible] = len(classes)
    for index in range(num_stuff):
        if (region := (labels == index) & (ids == 0)).sum() >= max(1, stuff_area_limit):
            classes.append(index)
            ids[region] = len(classes)
    return Segmentation(ids, np.array(classes, np.int64), np.ones(len(classes), np.float32), labels)


def both_ways(
    predictor: Predictor, pixels: np.ndarray, thresholds: list[float]
) -> dict[tuple[float, str], Segmentation]:
    raw, num_stuff = predictor.forward(pixels, min(thresholds)), predictor.categories.num_stuff
    size = pixels.shape[0], pixels.shape[1]
    results = {}
    for threshold in thresholds:
        test = predictor.test.model_copy(update={"score_threshold": threshold, "class_thresholds": {}})
        fused = predictor.fuse(raw, size, test)
        enlarged = raw.instances[0].above(threshold).map(to_numpy).resized(predictor.input_size(size), size)
        results[threshold, "panoptic head"] = fused
        results[threshold, "overlay"] = overlay(fused.semantic, enlarged, num_stuff, test.stuff_area_limit)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("weights", type=Path)
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--thresholds", type=float, nargs="+", help="unless given, `test.score_threshold`")
    args = parser.parse_args()
    stored = read_model(args.weights)
    config, categories = configure(stored, stored.config, args.settings), stored.categories
    predictor = build_predictor(stored, config, None)
    split = open_validation(config.data, categories, stored.config.data)

    totals: dict[tuple[float, str], PQStat] = defaultdict(lambda: PQStat.empty(len(categories)))
    for truth in map(split.read, range(len(split))):
        for way, found in both_ways(predictor, truth.image, args.thresholds or [config.test.score_threshold]).items():
            totals[way] += pq_stat(truth, as_prediction(truth.image, found, categories))
    print("| Threshold | Fusion | PQ | Things | Stuff |\n|---|---|---|---|---|")
    for (threshold, name), total in totals.items():
        figures = mean_pq(total, categories)
        print(f"| {threshold} | {name} |", " | ".join("n/a" if f is None else f"{f:.1f}" for f in figures), "|")


if __name__ == "__main__":
    main()
