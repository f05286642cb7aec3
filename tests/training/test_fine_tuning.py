"""The settings that `train.init_from` carries over."""

import shutil
from pathlib import Path

import pytest

from tests.training.jobs import TINY
from tests.training.watching import RUN, stop_at
from upsnet.data.scenes import write_scenes
from upsnet.weights.model_file import read_model


@pytest.fixture
def fine_tune(train, scenes, tmp_path, monkeypatch):
    """Trains on from a model whose user dropped a class and turned off two things that the shipped recipe does."""
    monkeypatch.setattr("upsnet.config.loading.EXPERIMENTS", tmp_path.resolve())
    (recipe := tmp_path / "small.yaml").write_text(f"base: {TINY}\ndata: {{flip: auto, color: 0.2}}\n")
    plain = read_model(train("train.steps=1", "output=plain").weights).categories
    *names, dropped = (category.name for category in plain)
    first = train(
        "train.steps=1", "output=first", "data.flip=false", "data.color=0", f"data.drop={dropped}", cfg=recipe
    )

    def fine_tune(*settings, **options):
        return read_model(train(f"train.init_from={first.weights}", *settings, cfg=recipe, **options).weights)

    fine_tune.names, fine_tune.dropped = names, dropped
    return fine_tune


def test_settings_that_describe_the_data_carry_over_and_outlast_a_resume(fine_tune, scenes):
    shutil.copytree(scenes, "corrected")
    fine_tune("data.root=corrected", "train.steps=3", callbacks=[stop_at(2)])
    assert f"anew: data.drop='[{fine_tune.dropped}]' data.flip=false data.color=0" in (RUN / "train.log").read_text()
    Path("first/model.safetensors").write_bytes(b"")
    model = fine_tune("data.root=corrected", "train.steps=3")
    assert (model.step, model.config.data.flip, model.config.data.color) == (3, False, 0)
    assert [category.name for category in model.categories] == fine_tune.names


def test_what_is_given_anew_wins(fine_tune):
    data = fine_tune("train.steps=1", "data.flip=true", "data.drop=[]").config.data
    assert (data.flip, data.drop, data.color) == (True, (), 0)


def test_nothing_carries_over_to_data_with_other_classes(fine_tune, tmp_path):
    write_scenes(tmp_path / "other", train=4, val=1, size=32)
    for path in tmp_path.glob("other/annotations/*.json"):
        path.write_text(path.read_text().replace('"name": "', '"name": "other ').replace('"name":"', '"name":"other '))
    data = fine_tune("train.steps=1", "data.root=other").config.data
    assert (data.drop, data.color) == ((), 0.2)
    assert "are not carried over" in (RUN / "train.log").read_text()
