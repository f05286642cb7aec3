"""What each release stored opens whole, and gives what that release got from it.

The tolerances allow for another processor's rounding, which can move a pixel on a border. No default and no loss is
compared with that of a release.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image
from safetensors import safe_open
from safetensors.numpy import load_file

import upsnet
from tests.release.conftest import SURFACE, other_value
from upsnet.cli import main
from upsnet.config import Config, load_config
from upsnet.config.loading import config_from_tree, fields, flatten, given_keys
from upsnet.config.root import settings
from upsnet.storage.migrations import migrate
from upsnet.weights.model_file import read_model

pytestmark = pytest.mark.usefixtures("release")
MODEL = "finished/model.safetensors"
CASES = {
    "plain": (MODEL, []),
    "augmented": (MODEL, ["test.flip=true", "test.extra_sizes=[80]"]),
    "tiled": (MODEL, ["test.scale=1.25", "test.tile=64"]),
    "best": ("finished/best.safetensors", []),
    "onnx": ("model.onnx", []),
}


def read(path):
    return json.loads(Path(path).read_text())


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def newest_checkpoint(run):
    """Return the tensors and the record of a run's newest checkpoint, as they are stored."""
    path = max(Path(run, "checkpoints").glob("step-*"))
    with safe_open(path, "np") as file:
        return load_file(path), json.loads(file.metadata()["run"])


def other_defaults(kept=()):
    keys = SURFACE["defaults"].keys() - {"format_version", *kept}
    return {key: other_value(key, value) for key, value in settings(Config()).items() if key in keys}


def assert_holds(new, old, tolerance, place=""):
    """Assert that everything in `old` is in `new`, which may hold more."""
    if isinstance(old, dict):
        for key in old.keys() - {"format_version", "crc32", "info", "path"}:
            assert key in new, f"{place}/{key}"
            assert_holds(new[key], old[key], tolerance, f"{place}/{key}")
    elif isinstance(old, list):
        assert len(new) == len(old), place
        for index, pair in enumerate(zip(new, old, strict=True)):
            assert_holds(*pair, tolerance, f"{place}/{index}")
    else:
        assert new == (pytest.approx(old, **tolerance) if isinstance(old, float) else old), place


def assert_predicts_the_same(case):
    weights, overrides = CASES[case]
    segment = upsnet.load(weights, device="cpu", overrides=overrides)
    segments, ids = read("expected/segments.json")[case], np.load(f"expected/ids-{case}.npz")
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


@pytest.mark.parametrize(
    ("release", "case"),
    [("0.1.0", "plain"), ("0.1.0", "augmented"), *(("0.2.0", c) for c in CASES)],
    indirect=["release"],
)
def test_a_model_predicts_the_same_whatever_the_defaults(case, change_defaults):
    if case == "onnx":
        pytest.importorskip("onnxruntime")
    assert_predicts_the_same(case)
    change_defaults(other_defaults())
    assert_predicts_the_same(case)


def test_a_stored_config_keeps_its_values_and_gains_every_later_key(change_defaults, caplog):
    with safe_open(MODEL, "np") as file:
        model = json.loads(file.metadata()["upsnet"])["config"]
    bad_step = read(next(Path("diverged/bad_steps").glob("*.json")))["config"]
    trees = [model, bad_step, newest_checkpoint("stopped")[1]["config"]]
    trees.append(yaml.safe_load(Path("stopped/config.yaml").read_text()))

    def opened():
        stored = [config_from_tree(tree, "a file") for tree in trees[1:3]]
        return [read_model(MODEL).config, *stored, load_config("stopped/config.yaml")]

    configs = opened()
    for tree, config in zip(trees, configs, strict=True):
        assert_holds(settings(config), dict(flatten(tree)), {"abs": 0})
        lacking = fields().keys() - migrate("config", dict(flatten(tree)), "a file").keys()
        assert not lacking, "a new key needs its earlier behaviour in storage/migrations/configs.py"
    assert not caplog.records
    change_defaults(other_defaults())
    assert opened() == configs


def test_an_experiment_file_follows_today_s_defaults(change_defaults):
    change_defaults({"test.overlap_limit": 0.9})
    assert load_config("finished.yaml").test.overlap_limit == 0.9


@pytest.mark.parametrize("release", ["0.1.0"], indirect=True)
def test_a_path_an_array_and_a_pillow_image_are_taken_and_drawn():
    segment, path = upsnet.load(Path(MODEL)), Path("scenes/val/val_00000.jpg")
    with Image.open(path) as image:
        for given in (path, np.array(image), image):
            prediction = segment(given)
            assert (prediction.ids == np.load("expected/ids-plain.npz")[path.name]).mean() > 0.99
    assert (prediction.draw().shape, prediction.draw().dtype) == ((64, 64, 3), np.uint8)
    with pytest.raises(ValueError, match="missing"):
        segment("missing.jpg")


def test_predict_writes_the_same_files_over_its_old_results(release):
    formats = ["--format", "coco,csv"] * Path("predicted/coco").exists()
    assert (
        main(["predict", "--weights", MODEL, "--device", "cpu", "--output", "predicted", *formats, "scenes/val"]) == 0
    )
    names = [
        {path.relative_to(root) for path in root.rglob("[!.]*")} for root in (release / "predicted", Path("predicted"))
    ]
    assert names[0] <= names[1]
    assert not [name for name in names[1] if "kept" in name.name or "-2" in name.name]
    new, old = read("predicted/panoptic.json"), read(release / "predicted/panoptic.json")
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
    new = read(f"{folder}/eval/metrics.json")
    assert_holds(new, {key: value for key, value in old.items() if isinstance(value, int | float)}, {"abs": 1.0})
    assert_holds(new["per_class"], old["per_class"], {"abs": 1.0})
    assert new.keys() >= old.keys()
    assert new["settings"]["test.smooth_outlines"] == read_model(MODEL).config.test.smooth_outlines
    for name in ("panoptic.json", "panoptic", "instances.json", "examples.json", "examples"):
        assert Path(folder, "eval", name).exists()
    assert Path("finished/report.html").is_file()


def test_old_results_are_compared_with_new_ones(capfd):
    assert main(["eval", "--weights", MODEL, "--device", "cpu", "output=flipped", "test.flip=true"]) == 0
    capfd.readouterr()
    assert main(["compare", "finished", "flipped/eval"]) == 0
    assert f"{read('finished/eval/metrics.json')['pq']:.1f}" in capfd.readouterr().out


def test_a_finished_run_is_left_alone(release):
    assert main(["train", "--cfg", "finished.yaml"]) == 0
    for name in ("model.safetensors", "metrics.jsonl", "eval/metrics.json"):
        assert Path("finished", name).read_bytes() == (release / "finished" / name).read_bytes()


@pytest.mark.parametrize("release", ["0.2.0"], indirect=True)
def test_a_run_keeps_its_way_of_scoring_under_a_paper_s_recipe_unless_the_user_says(release):
    """The recipes have gained these keys since, and the fixtures were trained without them."""
    keys = ["test.smooth_outlines", "data.copies"]
    stored, recipe = settings(load_config("finished/config.yaml")), settings(load_config("r50_coco"))
    assert all(stored[key] != recipe[key] for key in keys)
    for name in ("r50_coco", "r101_coco", "r50_cityscapes"):
        assert not given_keys(name) & set(keys)
    assert given_keys("r50_coco", {key: recipe[key] for key in keys}) >= set(keys)

    own = {key: value for key, value in stored.items() if key not in keys}
    Path("paper.yaml").write_text(yaml.safe_dump(own | {"base": "r50_coco"}))
    assert main(["train", "--cfg", "paper.yaml"]) == 0
    assert Path(MODEL).read_bytes() == (release / MODEL).read_bytes()
    assert main(["train", "--cfg", "paper.yaml", "test.smooth_outlines=false"]) == 2


def test_a_finished_run_refuses_other_data(capfd):
    shutil.copytree("scenes", "other")
    labels = Path("other/annotations/panoptic_train.json")
    fewer = read(labels)
    fewer["annotations"][0]["segments_info"].pop()
    labels.write_text(json.dumps(fewer))
    assert main(["train", "--cfg", "finished.yaml", "data.root=other"]) == 2
    assert "this one differs in" in " ".join(capfd.readouterr().err.split())


def test_the_report_shows_old_results_beside_new_ones(release):
    Path("finished/report.html").unlink()
    assert main(["eval", "--weights", MODEL, "--device", "cpu", "test.score_threshold=0.99"]) == 0
    assert Path("finished/eval/metrics.json").read_bytes() == (release / "finished/eval/metrics.json").read_bytes()
    assert f"{read('finished/eval/metrics.json')['pq']:.2f}" in Path("finished/report.html").read_text()


class OneStep:
    def on_step(self, step, metrics):
        return True


@pytest.mark.parametrize(
    ("run", "experiment", "longer"),
    [("stopped", "stopped/config.yaml", []), ("finished", "finished.yaml", ["train.steps=303"])],
    ids=["from its stored config", "made longer"],
)
def test_a_run_resumes_with_its_weights_optimiser_state_and_step(run, experiment, longer):
    before, old = newest_checkpoint(run)
    lines = read_lines(f"{run}/metrics.jsonl")
    # A step with no gradient and no rate leaves the weights as they were, and only lets the optimiser's averages decay.
    idle = ["train.clip_norm=1e-30", "train.lr=1e-30", "train.weight_decay=0", "train.final_eval=false"]
    upsnet.train(experiment, [*longer, *idle], [OneStep()])

    after, new = newest_checkpoint(run)
    assert [new["progress"][key] - old["progress"][key] for key in ("step", "updates")] == [1, 1]
    assert after.keys() == before.keys()
    averages = {name for name in before if name.startswith(("momentum.", "variance."))}
    assert sum(before[name].any() for name in averages) > len(averages) / 2
    factors = {"model": 1, "momentum": old["config"]["train"]["momentum"], "variance": 0.999, "updates": 1}
    for name, tensor in before.items():
        kind = name.partition(".")[0]
        np.testing.assert_allclose(after[name], factors[kind] * tensor + (kind == "updates"), 1e-5, 1e-20, err_msg=name)
    assert_holds(read_lines(f"{run}/metrics.jsonl")[: len(lines)], lines, {"abs": 0})
    for name in ("config.yaml", "train.log", "events.jsonl", "report.html", "tensorboard"):
        assert Path(run, name).exists()


def test_the_original_command_resumes_a_run_in_the_same_way_whatever_the_defaults(change_defaults):
    stored = settings(load_config("stopped/config.yaml"))
    shutil.copytree("stopped", "copy")
    assert main(["train", "--cfg", "stopped.yaml", "output=copy"]) == 0
    change_defaults(other_defaults(kept=["auto"]) | {"model.learn_unlabelled": "auto"})
    assert main(["train", "--cfg", "stopped.yaml"]) == 0

    model, unchanged = read_model("stopped/model.safetensors"), read_model("copy/model.safetensors")
    assert (model.step, model.unfinished, model.checksum) == (8, False, unchanged.checksum)
    assert {key for key, value in settings(model.config).items() if value != stored[key]} <= {"train.validate_every"}


def test_a_new_run_starts_from_the_model():
    new_run = ["output=new", f"train.init_from={MODEL}", "train.steps=1", "train.lr=1e-30", "train.final_eval=false"]
    assert main(["train", "--cfg", "finished.yaml", *new_run]) == 0
    new = load_file("new/model.safetensors")
    for name, tensor in load_file(MODEL).items():
        np.testing.assert_allclose(new[name], tensor, atol=1e-20)


def test_a_bad_step_is_replayed(capfd):
    record = next(Path("diverged/bad_steps").glob("*.json"))
    assert main(["replay", str(record), "data.root=scenes"]) == 0
    said = " ".join("".join(capfd.readouterr()).split())
    assert Path(read(record)["faults"][0]["images"][0]).name in said
    assert "first non-finite value is in the output of the module `" in said


@pytest.mark.parametrize("release", ["0.2.0"], indirect=True)
def test_exit_codes():
    assert main(["check-data", "--json", "--output", "sheet.jpg", "scenes"]) == 0
    assert main(["import", "missing.pth", "--output", "imported.safetensors"]) == 2
    assert main(["train", "--cfg", "stopped.yaml", "train.no_such_key=1"]) == 2
    diverging = ["output=new", "train.lr=1e30", "train.max_bad_steps=1", "train.max_rollbacks=0"]
    assert main(["train", "--cfg", "stopped.yaml", *diverging]) == 3
