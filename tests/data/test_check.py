import json

import pytest

from tests.data.exports import instances, names, panoptic, write
from upsnet.commands.check_data import check_data
from upsnet.data.formats import coco
from upsnet.data.images import read_image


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


def test_problems_past_the_cheap_checks_are_found_and_none_twice(tmp_path, check, monkeypatch):
    monkeypatch.setattr(coco, "COMPARED_IMAGES", 1)
    content = panoptic([f"{i}.png" for i in range(4)])
    for annotation in content["annotations"][:2]:
        annotation["segments_info"].append({"id": 5, "category_id": 2, "bbox": [0, 0, 1, 1]})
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
