import json
import tracemalloc

import numpy as np
import pytest

from tests.evaluation.helpers import (
    Copyist,
    category,
    copy_labels,
    evaluate,
    read_json,
    read_png,
    segments,
    validation,
    write_split,
)
from upsnet.commands.evaluate import print_scores
from upsnet.errors import InputError
from upsnet.evaluation.evaluate import validation_pq
from upsnet.evaluation.ranks import Alone

CATEGORIES = [category(5, "car", 1), category(0, "road", 0), category(9, "dog", 1)]
STRIPES = np.kron([[1, 2, 3, 3]], np.ones((16, 8), int))


def simple_split(root, count=3, name="val"):
    write_split(root, name, CATEGORIES, [(STRIPES, segments(5, 9, 0))] * count)
    return validation(root, val_split=name)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_labels_themselves_score_100(tmp_path):
    metrics = copy_labels(simple_split(tmp_path / "data"), tmp_path / "eval")
    for key in ("pq", "sq", "rq", "pq_things", "pq_stuff", "box_ap", "mask_ap", "miou"):
        assert metrics[key] == 100
    assert [metrics["per_class"]["car"][key] for key in ("id", "tp", "fp", "fn")] == [5, 3, 0, 0]


def test_validation_gives_the_same_pq_in_silence_and_keeps_to_its_subset(tmp_path, caplog, capsys):
    split = simple_split(tmp_path / "data", 7)
    full = copy_labels(split, tmp_path / "eval", sloppy=True)
    before, _ = contents(tmp_path), (caplog.clear(), capsys.readouterr())
    with caplog.at_level("INFO", "upsnet"):
        quick = validation_pq(Copyist(split, sloppy=True), split, Alone())
    assert quick == (full["pq"], full["pq_things"], full["pq_stuff"])
    assert (caplog.text, *capsys.readouterr(), contents(tmp_path)) == ("", "", "", before)
    predictor = Copyist(split, sloppy=True)
    assert validation_pq(predictor, split, Alone(), 3) == validation_pq(predictor, split, Alone(), 3) != quick
    assert predictor.calls == 6


def test_pixels_decide_when_the_json_disagrees_with_them(tmp_path):
    listed = [{**segment, "area": 1} for segment in segments(5, 9, 0)]
    without_pixels = {"id": 77, "category_id": 5, "iscrowd": 0, "area": 500}
    images = [(STRIPES, [*listed, listed[2], without_pixels]), (STRIPES, listed[1:])]
    write_split(tmp_path / "data", "val", CATEGORIES, images)
    metrics = copy_labels(validation(tmp_path / "data", val_split="val"), tmp_path / "eval")
    assert metrics["pq"] == metrics["mask_ap"] == 100
    assert {name: row["tp"] for name, row in metrics["per_class"].items()} == {"road": 2, "car": 1, "dog": 2}


def test_results_carry_the_ids_of_the_split_that_is_scored(tmp_path):
    trained = simple_split(tmp_path / "data", name="train").categories
    renumbered = [category(0, "dog", 1), category(40, "car", 1), category(5, "road", 0)]
    write_split(tmp_path / "data", "val", renumbered, [(STRIPES, segments(40, 0, 5), {"id": "a-1"})])
    assert copy_labels(validation(tmp_path / "data", trained), tmp_path / "eval")["pq"] == 100
    (annotation,) = read_json(tmp_path / "eval/panoptic.json")["annotations"]
    category_of = {segment["id"]: segment["category_id"] for segment in annotation["segments_info"]}
    ids = read_png(tmp_path / "eval/panoptic" / annotation["file_name"])
    assert [category_of[id] for id in ids[0, ::8]] == [40, 0, 5, 5]
    instances = read_json(tmp_path / "eval/instances.json")
    found = {(instance["image_id"], instance["category_id"], *instance["bbox"]) for instance in instances}
    assert found == {("a-1", 40, 0, 0, 8, 16), ("a-1", 0, 8, 0, 8, 16)}


def test_an_empty_group_reads_not_applicable(tmp_path, capsys):
    images = [(np.ones((8, 8), int), segments(0)), (np.zeros((8, 8), int), [])]
    write_split(tmp_path / "data", "val", [category(0, "road", 0)], images)
    metrics = copy_labels(validation(tmp_path / "data", val_split="val", stuff="road"), tmp_path / "eval")
    assert (metrics["images"], metrics["pq"], metrics["pq_stuff"]) == (2, 100, 100)
    written = json.loads((tmp_path / "eval/metrics.json").read_text(), parse_constant=pytest.fail)
    assert written["pq_things"] is written["box_ap"] is written["mask_ap"] is None
    print_scores(metrics)
    assert ["things", *["n/a"] * 6] in [line.split() for line in capsys.readouterr().out.splitlines()]


def test_with_things_only_a_whole_image_mask_scores_nothing(tmp_path):
    class Greedy(Copyist):
        def _spoil(self, ids, classes, random):
            return np.ones_like(ids), [max(classes)]

    write_split(tmp_path / "data", "val", [category(1, "cell", 1)], [((STRIPES == 1).astype(int), segments(1))])
    split = validation(tmp_path / "data", val_split="val")
    assert validation_pq(Greedy(split, sloppy=True), split, Alone()).all == 0


def test_results_stay_in_their_folder_whatever_the_file_names(tmp_path):
    names = ["a\\same.png", "b/same.png", "../val/up.png", "caf\xe9 1.PNG"]
    write_split(tmp_path / "data", "val", CATEGORIES, [(STRIPES, segments(5, 9, 0), {"file_name": n}) for n in names])
    listing = read_json(tmp_path / "data/annotations/panoptic_val.json")
    listing["annotations"][0]["file_name"] = "../panoptic_val/0.png"
    listing["annotations"][1]["file_name"] = "..\\..\\1.png"
    (tmp_path / "data/annotations/panoptic_val.json").write_text(json.dumps(listing))
    before = contents(tmp_path)
    assert copy_labels(validation(tmp_path / "data", val_split="val"), tmp_path / "eval")["images"] == 4
    assert {name: data for name, data in contents(tmp_path).items() if not name.startswith("eval/")} == before
    written = [annotation["file_name"] for annotation in read_json(tmp_path / "eval/panoptic.json")["annotations"]]
    assert sorted(written) == sorted(path.name for path in (tmp_path / "eval/panoptic").iterdir())


def test_hundreds_of_instances_and_classes_all_count(tmp_path):
    ids = np.kron(np.arange(1, 401).reshape(20, 20), np.ones((3, 3), int))
    categories = [category(n, f"class {n}", int(n > 0)) for n in range(262)]
    write_split(tmp_path / "data", "val", categories, [(ids, segments(*range(261), *[261] * 139))])
    metrics = copy_labels(validation(tmp_path / "data", val_split="val"), tmp_path / "eval")
    assert metrics["pq"] == metrics["box_ap"] == metrics["mask_ap"] == metrics["miou"] == 100
    assert metrics["per_class"]["class 261"]["tp"] == 139
    assert len(np.unique(read_png(tmp_path / "eval/panoptic/0.png"))) == 400


@pytest.mark.parametrize("before_opening", [False, True])
def test_an_unreadable_image_is_named_counted_and_left_out(tmp_path, caplog, before_opening):
    split = simple_split(tmp_path / "data")
    photo = tmp_path / "data/val/1.png"
    photo.write_bytes(photo.read_bytes()[:200])
    metrics = copy_labels(validation(tmp_path / "data", val_split="val") if before_opening else split, tmp_path / "e")
    assert (metrics["images"], metrics["unreadable"], metrics["pq"]) == (2, 1, 100)
    assert str(photo) in caplog.text


def test_a_new_evaluation_replaces_the_last_and_spares_other_files(tmp_path):
    copy_labels(simple_split(tmp_path / "data", 5, "train"), tmp_path / "eval")
    mine = {"notes.txt": b"mine", "panoptic/mine.png": b"mine"}
    for name, data in mine.items():
        (tmp_path / "eval" / name).write_bytes(data)
    split = simple_split(tmp_path / "data", 1)
    copy_labels(split, tmp_path / "eval")
    copy_labels(split, tmp_path / "fresh")
    again, fresh = contents(tmp_path / "eval"), contents(tmp_path / "fresh")
    assert again.keys() == fresh.keys() | mine.keys()
    assert all(again[name] == data for name, data in (fresh | mine).items() if not name.startswith("."))


@pytest.mark.parametrize("name", ["panoptic.json", "metrics.json", "panoptic/2.png", "panoptic", "examples"])
def test_a_file_of_the_users_in_the_way_is_refused_before_any_work(tmp_path, name):
    split, path = simple_split(tmp_path / "data"), tmp_path / "eval" / name
    path.parent.mkdir(parents=True)
    path.write_text("mine")
    predictor = Copyist(split)
    with pytest.raises(InputError, match=f"{name}: .* did not write"):
        evaluate(predictor, split, tmp_path / "eval")
    assert (predictor.calls, path.read_text()) == (0, "mine")


def test_a_failed_evaluation_leaves_the_last_one_whole(tmp_path):
    class Failing(Copyist):
        def segment(self, rgb, detections=False):
            if self.calls == 5:
                raise RuntimeError("out of memory")
            return super().segment(rgb, detections)

    split = simple_split(tmp_path / "data", 6)
    copy_labels(split, tmp_path / "eval")
    before = contents(tmp_path / "eval")
    with pytest.raises(RuntimeError, match="out of memory"):
        evaluate(Failing(split, sloppy=True), split, tmp_path / "eval", Alone())
    assert contents(tmp_path / "eval") == before


def test_the_examples_are_the_best_and_the_worst_images(tmp_path):
    class Worsening(Copyist):
        def _spoil(self, ids, classes, random):
            return np.where(np.arange(16)[:, None] < (self.calls * 7) % 11, 0, ids), classes

    write_split(tmp_path / "data", "val", CATEGORIES, [(STRIPES, segments(5, 9, 0))] * 11)
    split = validation(tmp_path / "data", val_split="val")
    evaluate(Worsening(split, sloppy=True), split, tmp_path / "eval", Alone())
    examples = read_json(tmp_path / "eval/examples.json")
    assert [example["pq"] for example in examples["best"]] == [100, 93.75, 87.5, 81.25]
    assert [example["pq"] for example in examples["worst"]] == [0, 0, 0, 56.25]
    assert examples["best"][0]["file_name"] == "10.png"


def test_memory_does_not_grow_with_the_pixels_of_a_split(tmp_path, monkeypatch):
    """Measured in the last round, with no thread at work. test_workers.py bounds what the threads hold."""
    monkeypatch.setattr("upsnet.evaluation.evaluate._MOST_QUEUED_PIXELS", 0)
    ids = np.kron(STRIPES, np.ones((16, 8), int))
    peaks = []
    for count in (8, 20):
        write_split(tmp_path / f"{count}", "val", CATEGORIES, [(ids, segments(5, 9, 0))] * count)
        split = validation(tmp_path / f"{count}", val_split="val")
        predictor, held = Copyist(split), []

        class Watching(Alone):
            def allgather(self, item, held=held):
                held.append(tracemalloc.get_traced_memory()[0])
                return [item]

        tracemalloc.start()
        evaluate(predictor, split, tmp_path / "eval", Watching())
        tracemalloc.stop()
        peaks.append(held[-2])
    assert (peaks[1] - peaks[0]) / 12 < ids.size / 4  # bytes for each further image
