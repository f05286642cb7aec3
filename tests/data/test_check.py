import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.data.exports import DOG, annotation, id_map, instances, names, panoptic, polygon, rle, save_json, write
from upsnet.commands.check_data import check_data
from upsnet.config import DataConfig
from upsnet.data import listing
from upsnet.data.formats import coco
from upsnet.data.index import Index
from upsnet.data.opening import open_training
from upsnet.io.images import encode_ids, read_image
from upsnet.storage import cache_folder


@pytest.fixture
def check(tmp_path, capsys):
    def run(root, *overrides):
        code = check_data([root], overrides, True, tmp_path / "sheet.png")
        return code, json.loads(capsys.readouterr().out)

    return run


def hollow(path):
    """Damage that only decoding finds."""
    content = path.read_bytes()
    path.write_bytes(content[:60] + content[-12:])


def test_a_clean_data_set(tmp_path, check):
    write(tmp_path / "data", panoptic(names(3)))
    write(tmp_path / "data", instances(["v.jpg"]), "val")
    code, report = check(tmp_path / "data", "data.sizes=48")
    assert (code, report["problems"], report["stuff"]) == (0, [], ["road"])
    assert {name: (s["images"], s["segments"]) for name, s in report["splits"].items()} == {
        "train": (3, 12),
        "val": (1, 4),
    }
    assert report["splits"]["train"]["classes"]["car"] == {"segments": 6, "crowds": 0}
    assert report["objects"]["size_percentiles"]["50"] == pytest.approx(2 * 80**0.5, abs=0.1)
    assert read_image(report["sheet"]).std() > 20


def test_seen_is_what_training_and_scoring_get(tmp_path, check):
    content = panoptic([f"{i}.png" for i in range(8)])
    content["annotations"][0]["segments_info"][1]["iscrowd"] = 1
    write(root := tmp_path / "data", content)
    hollow(root / "train/3.png")
    seen = check(root, "data.holdout=0.4", "data.ignore=dog")[1]["seen"]
    sides = open_training(DataConfig(root=root, holdout=0.4, ignore="dog"))
    for side, split in zip((seen["train"], seen["val"]), sides, strict=True):
        files = sorted({f"train/{split.info(i).file_name}" for i in range(len(split))} - {"train/3.png"})
        count, means = len(files), np.mean([read_image(root / file) for file in files], axis=(0, 1, 2))
        assert count and side == {
            "files": files,
            "pixels": 24 * 32 * count,
            "void_pixels": (4 * 32 + 24) * count,  # the unlabelled rows, and the dog
            "channel_means": pytest.approx(means, abs=0.01),
            "classes": {
                "road": {"objects": 0, "pixels": 392 * count},
                "car": {"objects": 2 * count - ("train/0.png" in files), "pixels": 224 * count},
            },
        }
    assert check(root, "data.holdout=0")[1]["seen"]["val"] is None


def test_problems_past_the_cheap_checks_are_found_and_none_twice(tmp_path, check, monkeypatch):
    monkeypatch.setattr(coco, "COMPARED_IMAGES", 1)
    content = panoptic([f"{i}.png" for i in range(4)])
    for item in content["annotations"][:2]:
        item["segments_info"].append({"id": 5, "category_id": 2, "bbox": [0, 0, 1, 1]})
    write(tmp_path / "data", content)
    hollow(tmp_path / "data/train/3.png")
    code, report = check(tmp_path / "data")
    found = [(p["kind"], p["file"].rpartition("/")[2], p["id"]) for p in report["problems"]]
    assert found == [
        ("segment_without_pixels", "0.png", 5),
        ("segment_without_pixels", "1.png", 5),
        ("unreadable_image", "3.png", 4),
    ]
    assert (code, report["splits"]["train"]["images"], report["splits"]["train"]["segments"]) == (0, 3, 12)
    hollow(tmp_path / "data/train/2.png")
    assert check(tmp_path / "data")[0] == 1


def test_data_that_cannot_be_trained_on_is_still_reported(tmp_path, check):
    (tmp_path / "data").mkdir()
    code, report = check(tmp_path / "data")
    assert code == 1 and "found no labels" in report["problems"][0]["message"]
    write(tmp_path / "data", instances()).write_text('{"images": [')
    write(tmp_path / "data", instances(), "val")
    code, report = check(tmp_path / "data")
    (problem,) = report["problems"]
    assert (code, report["splits"]["val"]["segments"]) == (1, 4) and "not valid JSON" in problem["message"]


def test_the_report_for_people_keeps_names_as_text_and_writes_nothing_among_the_data(tmp_path, capsys, monkeypatch):
    content = instances(["a.jpg", "[red]b.jpg"])
    content["categories"][2]["name"] = "[/dog]"
    write(tmp_path, content, files=["a.jpg"])
    monkeypatch.chdir(tmp_path)
    before = set(tmp_path.rglob("*"))
    assert check_data([tmp_path], [], False, None) == 0
    text = capsys.readouterr().out
    assert "[/dog]" in text and "[red]b.jpg: no such file" in text and "can be trained on" in text
    assert set(tmp_path.rglob("*")) == before


def test_counts_are_of_what_training_sees_in_every_image(tmp_path, check, monkeypatch):
    monkeypatch.setattr(listing, "PAINTED_IMAGES", 1)
    content = instances(names(3))
    content["annotations"][8:] = [annotation(1, 2, DOG, 4, 16, 8, 22) | {"segmentation": rle(4, 16, 8, 22)}]
    content["annotations"][1]["segmentation"] = []
    write(tmp_path / "data", content)
    _, report = check(tmp_path / "data", "data.rename={dog: fox}", "data.masks_from_boxes=null")
    counts = report["splits"]["train"]
    assert {name: c["segments"] for name, c in counts["classes"].items()} == {"road": 2, "car": 3, "fox": 2}
    assert (counts["ignored"], counts["empty_images"]) == (1, 1) and "1 of its 3 images" in report["warnings"][0]
    assert report["problem_counts"] == {"no_mask": 1, "hidden_object": 1}


@pytest.mark.parametrize(
    ("second", "images", "is_named"),
    [((20, 2, 30, 12), 4, True), ((20, 2, 30, 12), 2, False), ((13, 2, 23, 12), 8, False), ((20, 2, 22, 4), 8, False)],
    ids=["half are pairs", "a few are", "cut by a pole", "a speck"],
)
def test_a_class_whose_labels_join_separate_objects_is_named(tmp_path, check, second, images, is_named):
    content = instances(names(8))
    content["annotations"] = [annotation(n, n + 1, DOG, 2, 2, 12, 12) for n in range(8)]
    for each in content["annotations"][:images]:
        each["segmentation"].append(polygon(*second))
    write(tmp_path / "data", content)
    warnings = " ".join(check(tmp_path / "data", "data.holdout=0")[1]["warnings"])
    assert ("`data.connected_parts=[dog]`" in warnings) == is_named


def test_no_earlier_index_is_trusted(tmp_path, check, monkeypatch):
    png = write(tmp_path / "data", panoptic()).with_suffix("") / "a.png"
    assert check(tmp_path / "data")[1]["problems"] == []
    monkeypatch.setattr(Index, "is_fresh", lambda self: True)  # as on a disk that keeps no dates
    png.write_bytes(encode_ids(id_map() * (id_map() != 70_003)))
    assert check(tmp_path / "data")[1]["problem_counts"] == {"segment_without_pixels": 1}


def test_the_sheet_replaces_only_an_earlier_sheet(tmp_path, check):
    write(tmp_path / "data", instances())
    (tmp_path / "sheet.png").write_text("mine")
    assert [check(tmp_path / "data")[1]["sheet"] for _ in range(2)] == [str(tmp_path / "sheet-2.png")] * 2
    assert (tmp_path / "sheet.png").read_text() == "mine"


def test_a_folder_that_cannot_be_written_costs_no_findings(tmp_path, capsys, monkeypatch):
    write(tmp_path / "data", instances())
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").touch()  # permissions would not stop root
    assert check_data([tmp_path / "data"], [], True, None) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["splits"]["train"]["images"] == 1 and Path(report["sheet"]).is_relative_to(cache_folder())


@pytest.mark.parametrize("as_json", [False, True])
def test_names_that_are_not_utf_8(tmp_path, capsys, monkeypatch, as_json):
    root, content = tmp_path / "caf\udce9", instances(["\udcff.jpg", "gone\udcfe.jpg"])
    content["categories"][2]["name"] = "dog\x1b[2J\udc80"
    write(root, content, files=["\udcff.jpg"])
    monkeypatch.chdir(tmp_path)
    assert check_data([root], [], as_json, None) == 0
    text = capsys.readouterr().out
    assert "no such file" in text and "\x1b" not in text and list(tmp_path.glob("runs/check-data/caf*.jpg"))


def test_weights_add_the_ranking_of_disputed_labels(tmp_path, capsys):
    release = Path(__file__).parents[1] / "release/0.1.0"
    root = Path(shutil.copytree(release / "scenes", tmp_path / "data"))
    content = json.loads((file := root / "annotations/panoptic_train.json").read_text())
    things = [segment for segment in content["annotations"][0]["segments_info"] if segment["category_id"] > 3]
    wrong = max(things, key=lambda segment: segment["area"])
    wrong["category_id"] = 4 + wrong["category_id"] % 3
    save_json(file, content)
    arguments = tmp_path / "out", release / "finished/model.safetensors", "cpu"
    assert check_data([root], [], True, *arguments) == 0
    first = json.loads(capsys.readouterr().out)["disputes"]["disputed"][0]
    assert (first["file_name"], first["bbox"]) == (content["images"][0]["file_name"], wrong["bbox"])
    assert check_data([root], [], False, *arguments) == 0
    assert "looks like" in capsys.readouterr().out and (tmp_path / "out/disputed.html").is_file()


def test_findings_come_even_where_nothing_can_be_written(tmp_path, capsys, caplog, monkeypatch):
    write(tmp_path / "data", instances())
    (tmp_path / "file").touch()
    monkeypatch.setenv("UPSNET_CACHE", str(tmp_path / "file"))
    assert check_data([tmp_path / "data"], [], True, tmp_path / "file/sheet.png") == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["splits"]["train"]["segments"], report["sheet"]) == (4, None) and "UPSNET_CACHE" in caplog.text
