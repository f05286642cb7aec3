"""What release 0.1.0 stored opens, and gives what that release got from it.

The tolerances allow for another processor's rounding, which can move a pixel on a border or swap two sampled boxes.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import upsnet
from tests.release.conftest import RELEASE, expected
from upsnet.cli import main

pytestmark = pytest.mark.usefixtures("release")
MODEL = "finished/model.safetensors"


def read(path):
    return json.loads(Path(path).read_text())


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def assert_holds(new, old, tolerance, place=""):
    """Everything in `old` is in `new`, which may hold more."""
    if isinstance(old, dict):
        for key in old.keys() - {"format_version", "info"}:
            assert key in new, f"{place}/{key}"
            assert_holds(new[key], old[key], tolerance, f"{place}/{key}")
    elif isinstance(old, list):
        assert len(new) == len(old), place
        for index, pair in enumerate(zip(new, old, strict=True)):
            assert_holds(*pair, tolerance, f"{place}/{index}")
    else:
        assert new == (pytest.approx(old, **tolerance) if isinstance(old, float) else old), place


@pytest.mark.parametrize(
    ("case", "overrides"), [("plain", []), ("augmented", ["test.flip=true", "test.extra_sizes=[80]"])]
)
def test_the_model_predicts_the_same(case, overrides):
    segment = upsnet.load(MODEL, device="cpu", overrides=overrides)
    segments, ids = expected("segments.json")[case], np.load(f"expected/ids-{case}.npz")
    assert {old["isthing"] for each in segments.values() for old in each} == {True, False}
    for name, old_segments in segments.items():
        prediction = segment(f"scenes/val/{name}")
        assert prediction.ids.dtype == np.int32
        assert (prediction.ids == ids[name]).mean() > 0.998
        for new, old in zip(prediction.segments, old_segments, strict=True):
            for field in ("id", "category_id", "name", "isthing"):
                assert getattr(new, field) == old[field]
            assert new.score == pytest.approx(old["score"], abs=1e-3)
            assert new.area == pytest.approx(old["area"], abs=4)
            assert list(new.box) == pytest.approx(old["box"], abs=1)


def test_a_path_an_array_and_a_pillow_image_are_taken_and_drawn():
    segment, path = upsnet.load(Path(MODEL)), Path("scenes/val/val_00000.jpg")
    with Image.open(path) as image:
        for given in (path, np.array(image), image):
            prediction = segment(given)
            assert (prediction.ids == np.load("expected/ids-plain.npz")[path.name]).mean() > 0.99
    assert (prediction.draw().shape, prediction.draw().dtype) == ((64, 64, 3), np.uint8)
    with pytest.raises(ValueError, match="missing"):
        segment("missing.jpg")


def test_predict_writes_the_same_files_over_its_old_results():
    assert main(["predict", "--weight_path", MODEL, "--device", "cpu", "--output", "predicted", "scenes/val"]) == 0
    for path in (RELEASE / "predicted").rglob("[!.]*"):
        assert path.relative_to(RELEASE).exists()
    new, old = read("predicted/panoptic.json"), read(RELEASE / "predicted/panoptic.json")
    for annotation in old["annotations"]:
        for segment in annotation["segments_info"]:
            segment |= {"area": pytest.approx(segment["area"], abs=4), "bbox": pytest.approx(segment["bbox"], abs=1)}
    assert_holds(new, old, {"abs": 1e-3})


@pytest.mark.parametrize(
    ("arguments", "folder"), [([], "finished"), (["--cfg", "finished.yaml", "output=scores"], "scores")]
)
def test_evaluation_gives_the_same_scores(arguments, folder):
    old = read("finished/eval/metrics.json")
    assert min(old["pq_things"], old["pq_stuff"]) > 10
    written = Path("finished/eval/metrics.json").stat().st_mtime_ns
    assert main(["eval", "--weights", MODEL, "--device", "cpu", *arguments]) == 0
    assert Path(folder, "eval/metrics.json").stat().st_mtime_ns > written
    assert_holds(read(f"{folder}/eval/metrics.json"), old, {"abs": 1.0})
    for name in ("panoptic.json", "panoptic", "instances.json", "examples.json", "examples"):
        assert Path(folder, "eval", name).exists()
    assert Path("finished/report.html").is_file()


def test_a_finished_run_is_left_alone():
    assert main(["train", "--cfg", "finished.yaml"]) == 0
    for name in ("model.safetensors", "metrics.jsonl", "eval/metrics.json"):
        assert Path("finished", name).read_bytes() == (RELEASE / "finished" / name).read_bytes()


@pytest.mark.parametrize(
    ("run", "arguments"),
    [
        ("stopped", ["stopped.yaml"]),
        ("stopped", ["stopped/config.yaml"]),
        ("finished", ["finished.yaml", "train.steps=303", "train.schedule=poly", "train.final_eval=false"]),
    ],
    ids=["sgd", "from its stored config", "muon, made longer"],
)
def test_a_run_resumes_to_what_the_release_reached(run, arguments):
    before = load_file(max(Path(run, "checkpoints").glob("step-*")))
    assert main(["train", "--cfg", *arguments]) == 0

    # `stopped` ended between two lines of its log, so its next line also has a step from before the upgrade.
    new_lines, old_lines = read_lines(f"{run}/metrics.jsonl"), read_lines(f"expected/{run}-metrics.jsonl")
    for new, old in zip(new_lines, old_lines, strict=True):
        assert new.keys() >= old.keys()
        assert (new["step"], new["lr"]) == (old["step"], pytest.approx(old["lr"]))
        assert_holds(new, {key: value for key, value in old.items() if "loss" in key}, {"rel": 0.02, "abs": 2e-3})

    after, old = load_file(f"{run}/model.safetensors"), np.load(f"expected/{run}-changes.npz")
    changes = np.concatenate([(after[name] - before[f"model.{name}"]).flatten()[:16] for name in old["names"]])
    assert np.linalg.norm(changes - old["changes"]) < 0.05 * np.linalg.norm(old["changes"])
    for name in ("config.yaml", "train.log", "events.jsonl", "report.html", "tensorboard"):
        assert Path(run, name).exists()


def test_a_new_run_starts_from_the_model():
    new_run = ["output=new", f"train.init_from={MODEL}", "train.steps=1", "train.final_eval=false"]
    assert main(["train", "--cfg", "finished.yaml", *new_run]) == 0
    assert read_lines("new/metrics.jsonl")[0]["loss"] < read_lines("finished/metrics.jsonl")[0]["loss"] / 1.5


def test_a_bad_step_is_replayed(capfd):
    assert main(["replay", "diverged/bad_steps/step-00000002.json", "data.root=scenes"]) == 0
    said = " ".join("".join(capfd.readouterr()).split())
    assert "train_00007.jpg" in said
    assert "first non-finite value is in the output of the module `backbone" in said


def test_exit_codes():
    assert main(["check-data", "--json", "--output", "sheet.jpg", "scenes"]) == 0
    assert main(["import", "missing.pth", "--output", "imported.safetensors"]) == 2
    assert main(["train", "--cfg", "stopped.yaml", "train.no_such_key=1"]) == 2
    diverging = ["output=new", "train.lr=1e30", "train.max_bad_steps=1", "train.max_rollbacks=0"]
    assert main(["train", "--cfg", "stopped.yaml", *diverging]) == 3
