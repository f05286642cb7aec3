import json
import shutil

import numpy as np
import pytest
import torch

from tests.evaluation.helpers import RELEASE, read_json
from tests.report.test_page import Page
from upsnet.commands.disputes import report_disputes
from upsnet.config import Config, DataConfig
from upsnet.evaluation import disputes
from upsnet.evaluation.disputes import Opinions, rank
from upsnet.structures.categories import VOID, Categories, Category


def classes(stuff, things):
    return Categories(tuple(Category(n, str(n), n >= stuff) for n in range(stuff + things)))


def opinions(labels, of_box):
    count, of_box = len(labels), np.asarray(of_box, np.float32)
    return Opinions(np.arange(count), np.ones(count, int), np.asarray(labels), of_box, of_box, np.zeros((count, 4)))


def test_wrong_labels_come_before_the_right_ones_of_a_class_that_the_model_learnt_badly():
    random = np.random.default_rng(0)
    truth = np.repeat([1, 2, 3], [300, 300, 60])
    looks = np.array([[0, 0, 0, 0], [0, 3, 0, 0], [0, 0, 3, 0], [0, 3, 0, -6]])  # it never believes in class 3
    of_box = torch.tensor(looks[truth] + random.normal(0, 0.3, (660, 4))).softmax(1).numpy()
    labels, planted = truth.copy(), [0, 1, 300, 301, 600]
    labels[planted] = [2, 3, 1, 3, 2]
    assert set(np.argsort(of_box[np.arange(660), labels])[:5]).isdisjoint(planted)
    with torch.no_grad():
        first = sorted(rank(opinions(labels, of_box), classes(1, 3)), reverse=True)[:5]
    assert {(dispute.image, dispute.suggestion) for dispute in first} == {(n, truth[n]) for n in planted}


def test_with_one_thing_class_the_alternative_is_no_object_and_a_lone_stuff_class_has_none():
    ranked = sorted(rank(opinions([1, 1, 0], [[0.1, 0.9], [0.8, 0.2], [1, 0]]), classes(1, 1)), reverse=True)
    assert [(dispute.image, dispute.suggestion) for dispute in ranked] == [(1, VOID), (0, VOID)]


@pytest.mark.parametrize("shape", [(24, 36), (7, 5), (3, 4)])
def test_segment_means_agree_with_an_enlarged_map(shape):
    coarse, ids = np.random.default_rng(0).random((2, 6, 9), np.float32), np.ones(shape, np.int32)
    ids[shape[0] // 3 :, shape[1] // 2 :] = 2
    boxes = np.array([[0, 0, *shape[::-1]], [shape[1] // 2, shape[0] // 3, *shape[::-1]]], np.float32)
    fine, fine_ids = np.kron(coarse, np.ones(shape)), np.kron(ids, np.ones((6, 9)))
    expected = [fine[:, fine_ids == id_].mean(1) for id_ in (1, 2)]
    means = disputes._segment_means(coarse, ids, np.array([1, 2]), boxes)
    assert means == pytest.approx(np.array(expected), abs=1e-4 if shape == (24, 36) else 0.06)


@pytest.mark.parametrize("images_per_fit", [5000, 6])
def test_a_trained_model_finds_a_planted_class(tmp_path, capsys, monkeypatch, images_per_fit):
    monkeypatch.setattr(disputes, "IMAGES_PER_FIT", images_per_fit)
    root = shutil.copytree(RELEASE / "scenes", tmp_path / "<u>data")
    labels = read_json(root / "annotations/panoptic_train.json")
    things = {category["id"]: category["name"] for category in labels["categories"] if category["isthing"]}
    annotation = labels["annotations"][3]
    segment = max((s for s in annotation["segments_info"] if s["category_id"] in things), key=lambda s: s["area"])
    right = segment["category_id"]
    segment["category_id"] = wrong = next(id_ for id_ in things if id_ != right)
    (root / "annotations/panoptic_train.json").write_text(json.dumps(labels))

    weights = RELEASE / "finished/model.safetensors"
    record = report_disputes(weights, Config(data=DataConfig(root=root)), output=tmp_path / "out")
    first = record["disputed"][0]
    assert [first[key] for key in ("image_id", "bbox", "label", "suggestion")] == [
        *(annotation["image_id"], segment["bbox"], things[wrong], things[right])
    ]
    assert record == read_json(tmp_path / "out/disputed.json")
    assert record["labels"] == sum(len(each["segments_info"]) for each in labels["annotations"])
    assert first["file_name"] in capsys.readouterr().out.splitlines()[4]
    page = Page((tmp_path / "out/disputed.html").read_text())
    assert len(page.values("src")) == len(record["disputed"]) and "<u>data" in page.text
