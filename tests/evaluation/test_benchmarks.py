"""Our figures against other evaluators, run on the files that we write."""

import json
import zipfile

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.evaluation.helpers import (
    copy_labels,
    read_json,
    read_png,
    reference_pq,
    save_untrained_model,
    validation,
)
from upsnet.cli import main
from upsnet.commands.evaluate import print_scores
from upsnet.structures.categories import Categories, Category


@pytest.fixture(scope="module")
def coco(assets, tmp_path_factory):
    folder = tmp_path_factory.mktemp("coco")
    split = validation(assets / "data/coco", val_split="val2017")
    assert any(split.read(index).crowd.any() for index in range(len(split)))
    return folder, copy_labels(split, folder, sloppy=True)


def assert_same_pq(metrics, expected):
    assert 20 < expected["pq"] < 90
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, abs=1e-3)


def test_pq_on_coco_equals_the_reference_scorer(assets, coco):
    folder, metrics = coco
    truth = assets / "data/coco/annotations/panoptic_val2017.json"
    assert_same_pq(metrics, reference_pq(assets, truth, folder / "panoptic.json"))


def test_pq_on_facade_equals_the_reference_scorer_as_printed(assets, tmp_path, capsys):
    metrics = copy_labels(validation(assets / "data/facade"), tmp_path, sloppy=True)
    expected = reference_pq(assets, assets / "data/facade/annotations/panoptic_val.json", tmp_path / "panoptic.json")
    assert_same_pq(metrics, expected)
    assert read_json(tmp_path / "metrics.json") == metrics
    print_scores(metrics)
    printed = next(line.split() for line in capsys.readouterr().out.splitlines() if line.split()[:1] == ["all"])
    assert float(printed[1]) == pytest.approx(expected["pq"], abs=0.01)


@pytest.mark.parametrize(("kind", "iou_type"), [("box", "bbox"), ("mask", "segm")])
def test_ap_equals_pycocotools_on_the_official_instances(assets, coco, kind, iou_type):
    folder, metrics = coco
    truth = COCO(assets / "data/coco/annotations/instances_val2017.json")
    evaluator = COCOeval(truth, truth.loadRes(str(folder / "instances.json")), iou_type)
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    assert 10 < metrics[f"{kind}_ap"] < 90
    ours = [metrics[f"{kind}_ap{suffix}"] for suffix in ("", "50", "75")]
    assert ours == pytest.approx(100 * evaluator.stats[:3], abs=1e-3)


def write_cityscapes(root, split, count):
    """Raw scenes with ignored classes (ego vehicle, pole group, a trailer), crowds and instances."""
    random = np.random.default_rng(1)
    labels = [1, 18, 30000, 7, 8, 11, 21, 23, 24, 26, 26, 24000, 24001, 26000, 26001, 26002, 33000]
    for number in range(count):
        city = ("aachen", "ulm")[number % 2]
        ids = np.kron(random.choice(labels if split != "test" else [0, 1, 3], (4, 6)), np.ones((16, 16))).astype(int)
        files = {
            ("leftImg8bit", "leftImg8bit"): random.integers(0, 256, (64, 96, 3), np.uint8),
            ("gtFine", "gtFine_instanceIds"): ids.astype(np.uint16),
            ("gtFine", "gtFine_labelIds"): np.where(ids < 1000, ids, ids // 1000).astype(np.uint8),
        }
        for (folder, suffix), pixels in files.items():
            (root / folder / split / city).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(root / folder / split / city / f"{city}_{number:06d}_000019_{suffix}.png")


def test_pq_on_cityscapes_equals_its_own_evaluator(tmp_path):
    evaluator = pytest.importorskip("cityscapesscripts.evaluation.evalPanopticSemanticLabeling")
    converter = pytest.importorskip("cityscapesscripts.preparation.createPanopticImgs")
    write_cityscapes(tmp_path / "data", "val", 12)
    metrics = copy_labels(validation(tmp_path / "data", val_split="val"), tmp_path / "eval", sloppy=True)

    converter.convert2panoptic(str(tmp_path / "data/gtFine"), str(tmp_path), setNames=["val"])
    paths = [
        "cityscapes_panoptic_val.json",
        "cityscapes_panoptic_val",
        "eval/panoptic.json",
        "eval/panoptic",
        "pq.json",
    ]
    theirs = evaluator.evaluatePanoptic(*(str(tmp_path / path) for path in paths))
    groups = {"": "All", "_things": "Things", "_stuff": "Stuff"}
    assert_same_pq(
        metrics,
        {key + suffix: 100 * theirs[name][key] for suffix, name in groups.items() for key in ("pq", "sq", "rq")},
    )
    for row in metrics["per_class"].values():
        assert (row["pq"] or 0) == pytest.approx(100 * theirs["per_class"][row["id"]]["pq"], abs=1e-3)


def submitted(tmp_path, categories, *settings):
    """What `upsnet eval` packs for a benchmark's server, after the checks that such a server makes."""
    weights = save_untrained_model(tmp_path / "model.safetensors", categories)
    assert main(["eval", "--weights", str(weights), f"output={tmp_path}", f"data.root={tmp_path}/data", *settings]) == 0
    assert read_json(tmp_path / "eval/metrics.json")["pq"] is None
    zipfile.ZipFile(tmp_path / "eval/submission.zip").extractall(tmp_path / "server")
    assert sorted(path.name for path in (tmp_path / "server").iterdir()) == ["panoptic", "panoptic.json"]
    annotations = read_json(tmp_path / "server/panoptic.json")["annotations"]
    for annotation in annotations:
        ids = read_png(tmp_path / "server/panoptic" / annotation["file_name"])
        assert ids.shape == (64, 96)
        assert set(np.unique(ids)) - {0} == {segment["id"] for segment in annotation["segments_info"]} != set()
        assert {segment["category_id"] for segment in annotation["segments_info"]} <= {c.id for c in categories}
    return annotations


def test_cityscapes_test_split_is_packed_for_the_server(tmp_path):
    write_cityscapes(tmp_path / "data", "val", 1)
    write_cityscapes(tmp_path / "data", "test", 2)
    categories = validation(tmp_path / "data", val_split="val").categories
    assert {c.name: c.id for c in categories}["person"] == 24
    annotations = submitted(tmp_path, categories, "data.val_split=test")
    assert [annotation["image_id"] for annotation in annotations] == ["aachen_000000_000019", "ulm_000001_000019"]


def test_coco_test_dev_is_packed_for_the_server(tmp_path):
    (tmp_path / "data/test2017").mkdir(parents=True)
    (tmp_path / "data/annotations").mkdir()
    for number in (1, 16, 57):  # test-dev is a part of test2017
        pixels = np.random.default_rng(number).integers(0, 256, (64, 96, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"data/test2017/{number:012d}.jpg")
    images = [{"id": number, "file_name": f"{number:012d}.jpg", "height": 64, "width": 96} for number in (1, 57)]
    listing = {"images": images, "categories": [{"id": 1, "name": "person"}]}  # it lists only the things
    (tmp_path / "data/annotations/image_info_test-dev2017.json").write_text(json.dumps(listing))
    categories = Categories((Category(187, "sky-other-merged", False), Category(1, "person", True)))
    annotations = submitted(tmp_path, categories, "data.val_split=test-dev2017")
    assert [(a["image_id"], a["file_name"]) for a in annotations] == [(1, "000000000001.png"), (57, "000000000057.png")]
    assert {instance["image_id"] for instance in read_json(tmp_path / "eval/instances.json")} == {1, 57}
