import copy

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from upsnet.evaluation.average_precision import match, precision
from upsnet.structures.measures import run_lengths


def random_instances(random, image_id, count):
    """Boxes on a coarse grid, so that IoUs and scores often tie, or meet a threshold exactly."""
    instances = []
    for _ in range(count):
        (x, y), (width, height) = random.integers(0, 3, 2).tolist(), random.integers(3, 6, 2).tolist()
        instances.append(
            {
                "image_id": image_id,
                "category_id": int(random.integers(2)),
                "bbox": [x, y, width, height],
                "segmentation": run_lengths(random.random((height, width)) < 0.95, x, y, (8, 8)),
                "area": 1,
                "iscrowd": int(random.random() < 0.15),
                "score": int(random.integers(5)) / 4,
            }
        )
    return instances


def as_coco(images):
    coco = COCO()
    instances = [instance for image in copy.deepcopy(images) for instance in image]
    coco.dataset = {
        "images": [{"id": n, "height": 8, "width": 8} for n in range(len(images))],
        "categories": [{"id": 0}, {"id": 1}],
        "annotations": [{**instance, "id": n} for n, instance in enumerate(instances, 1)],
    }
    coco.createIndex()
    return coco


@pytest.mark.parametrize(("kind", "iou_type"), [("box", "bbox"), ("mask", "segm")])
def test_streamed_ap_equals_a_plain_pycocotools_run(kind, iou_type):
    random = np.random.default_rng(0)
    truth, detected = ([random_instances(random, n, random.integers(12)) for n in range(150)] for _ in range(2))
    evaluator = COCOeval(as_coco(truth), as_coco(detected), iou_type)
    evaluator.evaluate()
    evaluator.accumulate()
    matches = [match(*image) for image in zip(truth, detected, strict=True)]
    for index in (0, 1):
        expected = evaluator.eval["precision"][:, :, index, 0, -1].mean(1)
        assert expected[0] > 0.1
        assert precision([image[kind, index] for image in matches if (kind, index) in image]) == pytest.approx(expected)


def test_a_class_never_detected_scores_0_and_one_never_labelled_has_no_score():
    instances = [{**random_instances(np.random.default_rng(0), 0, 1)[0], "category_id": 0, "iscrowd": 0}]
    assert (precision([match(instances, [])["mask", 0]]) == 0).all()
    assert np.isnan(precision([match([], instances)["mask", 0]])).all()


@pytest.mark.parametrize(("is_partial", "wanted"), [(False, 1 / 3), (True, 1 / 2)])
def test_under_partial_labels_a_detection_is_false_only_on_a_labelled_object(is_partial, wanted):
    def square(x, side, score=0):
        mask = run_lengths(np.ones((side, side), bool), x, 0, (4, 12))
        return {"category_id": 0, "bbox": [x, 0, side, side], "segmentation": mask, "iscrowd": 0, "score": score}

    matches = match([square(0, 4)], [square(6, 4, 0.9), square(0, 2, 0.8), square(0, 4, 0.7)], is_partial)
    assert [precision([matches[kind, 0]]).mean() for kind in ("box", "mask")] == pytest.approx([wanted] * 2)
