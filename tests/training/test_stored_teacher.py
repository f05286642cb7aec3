"""`train.teacher`."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import upsnet
from tests.training.jobs import ROOT, assert_identical
from upsnet.config.loading import updated
from upsnet.data.dataset.samples import TrainingSamples
from upsnet.errors import InputError
from upsnet.io.images import read_pixels
from upsnet.io.resizing import resize
from upsnet.model.upsnet.network import UPSNet
from upsnet.operators.boxes import iou
from upsnet.structures.batch import Batch, Sample, Target
from upsnet.structures.categories import VOID
from upsnet.training.step import ReuseCache
from upsnet.training.teacher import StoredTeacher
from upsnet.weights.model_file import read_model

MODEL, PHOTOS = ROOT / "tests/release/0.2.0/finished/model.safetensors", ROOT / "tests/release/0.1.0/scenes/train"


def taught(pixels, scale):
    """Return the labels that the teacher gives an image for a student that is trained at `scale` times its own."""
    stored = read_model(MODEL)
    config = updated(
        stored.config, {"train.teacher": MODEL, "test.trained_scale": scale * stored.config.test.trained_scale}
    )
    pixels, none = resize(pixels, *(round(scale * side) for side in pixels.shape[:2])), torch.zeros(0, 4)
    ids = torch.ones(pixels.shape[:2], dtype=torch.int32)
    target = Target(ids, torch.tensor([VOID, VOID]), none, none, seed=0, is_partial=True)
    batch = Batch.collate([Sample(torch.from_numpy(pixels), target, "a")])
    return StoredTeacher(stored.build(), config).complete(batch, None).targets[0]


@pytest.mark.parametrize("scale", [1.5, 3])
def test_a_teacher_sees_samples_at_its_own_scale(scale):
    overlaps, agreement = [], []
    for path in sorted(PHOTOS.iterdir())[:4]:
        pixels = resize(read_pixels(path), 64, 64)
        own, scaled = taught(pixels, 1), taught(pixels, scale)
        overlaps += iou(own.boxes * scale, scaled.boxes).amax(1).tolist() if len(scaled.boxes) else [0] * len(own.boxes)
        centres = ((torch.arange(64) + 0.5) * scale).long()
        agreement.append((scaled.classes[scaled.ids][centres][:, centres] == own.classes[own.ids]).float().mean())
    assert len(overlaps) >= 3 and np.median(overlaps) > 0.7 and np.mean(agreement) > 0.85


@pytest.mark.parametrize("has_pool", [True, False])
def test_it_teaches_from_the_first_step_and_the_run_resumes_exactly(train, tmp_path, monkeypatch, has_pool):
    learnt, losses = [], UPSNet.losses
    monkeypatch.setattr(
        UPSNet, "losses", lambda model, batch, *rest: learnt.append(batch) or losses(model, batch, *rest)
    )
    settings = [f"train.teacher={MODEL}", "train.steps=4", "train.validate_every=null"]
    settings += [f"data.unlabelled={PHOTOS}"] * has_pool
    whole = load_file(train(*settings).weights)
    assert [batch.targets[0].is_partial for batch in learnt] == [False, True] * 4
    assert all((Path(batch.names[0]).parent == PHOTOS) == has_pool for batch in learnt[1::2])
    assert sum(len(batch.targets[0].boxes) for batch in learnt[1::2]) > 0

    class Stop:
        def on_step(self, step, metrics):
            if step == 2:
                (tmp_path / "resumed/STOP").touch()

    assert not train(*settings, "output=resumed", callbacks=[Stop()]).finished
    assert_identical(load_file(train(*settings, "output=resumed").weights), whole)


def test_the_teacher_sees_a_reused_sample_once_which_changes_no_weight(train, monkeypatch):
    looks, look = [], StoredTeacher._look
    monkeypatch.setattr(StoredTeacher, "_look", lambda *words: looks.append(1) or look(*words))
    settings = [f"train.teacher={MODEL}", "train.steps=4", "train.sample_reuse=2"]
    kept, count = load_file(train(*settings).weights), len(looks)
    monkeypatch.setattr(ReuseCache, "of", lambda *_: None)
    assert_identical(load_file(train(*settings, "output=plain").weights), kept)
    assert len(looks) - count == 2 * count > 0


def test_images_that_are_labelled_twice_count_once_towards_the_unreadable(train, monkeypatch):
    draw = TrainingSamples.draw
    monkeypatch.setattr(TrainingSamples, "draw", lambda *words: (draw(*words)[0], ["a is damaged", "b is damaged"]))
    with pytest.raises(InputError, match="2 of the 12 training images are unreadable"):
        train(f"train.teacher={MODEL}", "train.steps=2")


def test_a_teacher_of_other_classes_is_refused(train):
    name = read_model(MODEL).categories[-1].name
    with pytest.raises(InputError, match=f"`train.teacher`: .*other classes.*{name}.*data.rename"):
        train(f"train.teacher={MODEL}", f"data.rename={{{name}: other}}")


def test_a_student_knows_the_images_that_its_teacher_learnt(train, scenes):
    teacher = train("train.steps=1", "output=teacher", "data.train_split=val", "data.val_split=train").weights
    student = train("train.steps=1", f"train.teacher={teacher}").weights
    with pytest.raises(InputError, match="was trained on 3 of the 3 images"):
        upsnet.evaluate(student)
