"""Folders of predictions that earlier releases wrote can be added to."""

import csv
import json
import shutil
from pathlib import Path

import pytest

from tests.evaluation.helpers import read_json
from tests.inference.test_command import save, snapshot
from upsnet.cli import main
from upsnet.storage.ownership import OutputFolder

RELEASES = Path(__file__).parents[1] / "release"


@pytest.fixture
def add_to(tmp_path, monkeypatch, photo):
    monkeypatch.chdir(tmp_path)
    save(photo, "new.png")

    def run(release, *words):
        if not Path("out").exists():
            shutil.copytree(RELEASES / release / "predicted", "out")
        weights = RELEASES / release / "finished/model.safetensors"
        return main(["predict", "--weights", str(weights), "--output", "out", "new.png", *words])

    return run


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_every_result_stays_listed_with_all_that_was_stated(add_to, capsys, release):
    old = read_json(RELEASES / release / "predicted/panoptic.json")
    settings = old["info"].pop("settings", {})
    for _ in range(2):
        assert add_to(release) == 0
        (group,) = read_json(Path("out/panoptic.json"))["earlier"]
        assert group["categories"] == old["categories"]
        assert group["info"].items() >= (old["info"] | {"format_version": 2}).items()
        assert (group["info"]["settings"] or {}).items() >= settings.items()  # with the keys that were added since
        for key in ("images", "annotations"):
            assert all(new.items() >= stated.items() for new, stated in zip(group[key], old[key], strict=True))
    # Release 0.1 did not say which model made its results.
    assert ("other or unknown weights" in capsys.readouterr().err) == (release == "0.1.0")


def test_the_formats_of_the_same_model_grow(add_to):
    old = RELEASES / "0.2.0/predicted"
    assert add_to("0.2.0", "--format", "coco,csv") == 0
    with open("out/csv/objects.csv") as new, open(old / "csv/objects.csv") as stated:
        assert [row[:-3] for row in csv.reader(new) if row[0] != "new"] == list(
            csv.reader(stated)
        )  # but the new columns
    for copy in (old / "coco/images").iterdir():
        assert Path("out/coco/images", copy.name).read_bytes() == copy.read_bytes()
    counts = [len(read_json(folder / "coco/annotations.json")["images"]) for folder in (old, Path("out"))]
    assert counts[1] == counts[0] + 1


@pytest.mark.parametrize("name", ["panoptic.json", "coco/upsnet-predictions.json"])
def test_a_folder_of_a_later_release_is_refused(add_to, capsys, name):
    assert add_to("0.2.0") == 0
    content = read_json(Path("out", name))
    content.get("info", content)["format_version"] = 99
    OutputFolder(Path("out")).write_text(name, json.dumps(content))
    before = snapshot()
    assert add_to("0.2.0", "--format", "coco") == 2
    assert "Upgrade" in capsys.readouterr().err and snapshot() == before
