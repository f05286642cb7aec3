"""`data.partial` and `data.unlabelled`."""

import json
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import upsnet
from tests.training.jobs import TINY, assert_identical
from upsnet.config import load_config
from upsnet.data.autoconfig.fitting import fit_to_data
from upsnet.data.opening import open_training
from upsnet.data.scenes import write_scenes
from upsnet.errors import InputError
from upsnet.evaluation.tuning import Tuned
from upsnet.model.upsnet.network import UPSNet
from upsnet.structures.categories import VOID
from upsnet.training import teacher, tuning
from upsnet.training.unlabelled import open_unlabelled
from upsnet.weights.model_file import read_model


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    root = tmp_path_factory.mktemp("pool")
    write_scenes(root, train=5, val=1, size=80, seed=7)
    return root / "train"


def chosen(scenes, folder, *settings):
    config = load_config(TINY, [f"data.root={scenes}", f"data.unlabelled={folder}", "train.teacher=model", *settings])
    return sorted(Path(path).name for path in open_unlabelled(config, *open_training(config.data)).files)


@pytest.mark.parametrize("settings", [(), ("data.copies=scored",), ("data.val_split=holdout",)])
def test_no_scored_image_is_learnt_from_in_any_guise(scenes, pool, tmp_path, settings):
    shutil.copytree(pool, tmp_path / "pool")
    _, val = open_training(load_config(TINY, [f"data.root={scenes}", *settings]).data)
    for number, path in enumerate(val.paths()):
        image = Image.open(path)
        shutil.copy(path, tmp_path / f"pool/renamed_{'abc'[number]}.jpg")
        image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / f"pool/turned_{'abc'[number]}.png")
        image.resize((128, 128), Image.Resampling.BICUBIC).save(tmp_path / f"pool/enlarged_{'abc'[number]}.png")
    (tmp_path / "pool/damaged.jpg").write_text("not an image")
    assert chosen(scenes, tmp_path / "pool", *settings) == sorted(path.name for path in pool.iterdir())


def test_the_data_sets_own_folder_gives_only_its_other_images(scenes, pool, tmp_path):
    shutil.copytree(scenes, root := tmp_path / "set")
    with pytest.raises(
        InputError, match=r"`data.unlabelled`.*no image.*15 label images, 3 that are validation.*12 that"
    ):
        chosen(root, root)
    shutil.copytree(pool, root / "more")
    assert len(chosen(root, root)) == 5


@pytest.mark.parametrize(("name", "cause"), [("missing", "no such file"), (".", "has no image")])
def test_a_folder_without_images_is_refused(scenes, tmp_path, name, cause):
    with pytest.raises(InputError, match=f"`data.unlabelled`: .*{cause}"):
        chosen(scenes, tmp_path / name)


@pytest.mark.parametrize("settings", [("model.backbone.frozen_stages=5", "train.sample_reuse=2"), ()])
def test_a_taught_run_resumes_exactly(train, tmp_path, monkeypatch, settings):
    monkeypatch.setattr("upsnet.training.run.check_start", lambda config: None)
    monkeypatch.setattr(teacher, "TYPICAL_SCORE", 0.05)  # so that a model which knows nothing finds objects
    monkeypatch.setattr(teacher, "MEMORY", 0.5)
    learnt, losses = [], UPSNet.losses
    monkeypatch.setattr(
        UPSNet, "losses", lambda model, batch, *rest: learnt.append(batch) or losses(model, batch, *rest)
    )
    settings = (*settings, "data.partial=true", "train.steps=10", "train.validate_every=null")
    whole = load_file(train(*settings).weights)
    has_stuff = [int(batch.targets[0].classes[-1]) != VOID for batch in learnt]  # a teacher lists each class anew
    assert has_stuff == [False] * 8 + [True] * 12
    assert not any(name.startswith("teacher") for name in whole)

    class Stop:
        def on_step(self, step, metrics):
            if step in (2, 6):
                (tmp_path / "resumed/STOP").touch()

    while not (result := train(*settings, "output=resumed", callbacks=[Stop()])).finished:
        pass
    assert_identical(load_file(result.weights), whole)


def test_unlabelled_images_need_a_teacher(train, pool):
    with pytest.raises(InputError, match=r"`data.unlabelled` needs .*`train.teacher`"):
        train(f"data.unlabelled={pool}")


def test_ranks_are_taught_as_one_process_is(new_workplace):
    settings = ["train.batch_size=4", "train.optimizer=sgd", "train.lr=0.01", "train.steps=3", "train.warmup_steps=1"]
    settings += ["data.partial=true"]
    alone, several = new_workplace(), new_workplace("torch")
    alone.train(*settings, "data.workers=1").expect()
    several.train(*settings, ranks=3).expect().says("identical on all 3 ranks")
    assert any(name.startswith("teacher.") for name in alone.state())
    torch.testing.assert_close(several.state(), alone.state(), rtol=1e-4, atol=1e-5)


def test_self_training_cannot_be_added_to_a_run(train):
    train("train.steps=2")
    with pytest.raises(InputError, match=r"self-training.*data.partial.*train.init_from"):
        train("train.steps=4", "data.partial=true")


def test_partial_labels_are_not_tuned_on_and_their_scores_say_so(train):
    result = train("data.partial=true", "train.steps=2", "train.final_eval=true", "tune.score_threshold=true")
    assert '"tuning"' not in Path("run/events.jsonl").read_text()
    assert "does not count as" in Path("run/report.html").read_text()
    strict = upsnet.evaluate(result.weights, ["data.partial=false"])
    assert any("`data.partial`" in note for note in result.metrics["notes"]) and not strict["notes"]
    assert json.loads(Path("run/eval/metrics.json").read_text())["notes"] == result.metrics["notes"]


def test_training_on_from_partial_labels_keeps_them_partial(train):
    first = train("data.partial=true", "train.steps=1").weights
    assert read_model(train("train.steps=1", f"train.init_from={first}", "output=second").weights).config.data.partial


def test_partial_labels_leave_room_for_the_unlabelled_objects(tmp_path):
    ids = np.zeros((256, 256), np.uint8)
    ids[10:22, 10:22], ids[60:72, 90:102] = 1, 2
    for name, seed in product(("images", "masks"), range(6)):
        pixels = np.random.default_rng(seed).integers(255, size=(256, 256), dtype=np.uint8)
        (tmp_path / name).mkdir(exist_ok=True)
        Image.fromarray(pixels if name == "images" else ids).save(tmp_path / f"{name}/{seed}.png")
    caps = []
    for partial in ("false", "true"):
        config = load_config("small", [f"data.root={tmp_path}", f"data.partial={partial}", "data.label_values=objects"])
        caps.append(fit_to_data(config, open_training(config.data)[0]).test.max_instances)
    assert caps[0] == 50 and caps[1] >= 200


@pytest.mark.parametrize(("labelled", "unlabelled", "is_said"), [(40, 30, True), (200, 30, False), (4, 6, False)])
def test_the_report_says_when_many_objects_seem_unlabelled(train, monkeypatch, labelled, unlabelled, is_said):
    monkeypatch.setattr(tuning, "tune", lambda *_: Tuned({}, 12, labelled, unlabelled))
    train("train.steps=1", "tune.score_threshold=true")
    assert ("<code>data.partial=true</code>" in Path("run/report.html").read_text()) == is_said
