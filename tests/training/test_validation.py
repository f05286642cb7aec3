"""Learning, the PQ curve, the best model and patience."""

import runpy
import sys

import pytest
from safetensors.torch import load_file

from tests.training.jobs import ROOT, TINY, assert_identical
from tests.training.watching import RUN, At, Recorder, events, stop_at
from upsnet.data.scenes import write_scenes
from upsnet.training import validation
from upsnet.weights.model_file import read_model


def test_a_short_run_learns_and_keeps_its_best_model(train, tmp_path):
    write_scenes(tmp_path / "scenes", train=48, val=12, size=64)
    seen, recipe = Recorder(), ROOT / "tests/release/0.1.0/finished.yaml"
    settings = ["data.root=scenes", "train.checkpoint_every=60", "train.keep_checkpoints=9", "train.final_eval=true"]
    result = train(*settings, cfg=recipe, callbacks=[seen])
    assert result.metrics["pq_things"] > 40 and result.metrics["pq_stuff"] > 70
    scores = {step: metrics["pq"] for step, metrics in seen.validations.items()}
    assert scores == {event["step"]: event["pq"] for event in events("validation")}
    assert list(scores) == [60, 120, 180, 240, 300] and scores[300] > scores[60]
    saved = load_file(RUN / f"checkpoints/step-{read_model(RUN / 'best.safetensors').step:08d}.safetensors")
    best = load_file(RUN / "best.safetensors")
    assert_identical(best, {name: saved[f"model.{name}"] for name in best})


@pytest.fixture
def scripted(monkeypatch):
    """Makes validations score the given PQs in turn, and lists how many images each was asked for."""

    def script(*scores):
        def score(predictor, split, cluster, images):
            asked.append(images)
            return next(remaining), None, None

        asked, remaining = [], iter(scores)
        monkeypatch.setattr(validation, "validation_pq", score)
        return asked

    return script


def test_validation_keeps_to_a_tenth_of_the_training_time(train, scripted, monkeypatch, tmp_path):
    """On a clock of the test's own, a step takes 10 s and an image is scored in 0.1 s."""
    write_scenes(tmp_path / "scenes", train=2, val=60, size=32)
    asked = scripted(*range(9))
    monkeypatch.setattr("upsnet.training.hooks.Stopwatch.lap", lambda self: 10.0)
    monkeypatch.setattr(validation, "time", type("Clock", (), {"monotonic": lambda: 0.1 * sum(asked)}))
    train("data.root=scenes", "train.steps=20", callbacks=[stop_at(9)])
    train("data.root=scenes", "train.steps=20")
    assert [event["step"] for event in events("validation")] == [4, 8, 12, 16, 20]
    assert len(set(asked[1:])) == 1 and 0.05 < 0.1 * sum(asked) / 200 < 0.1


def test_patience_ends_a_run_well_and_outlasts_a_stop(train, scripted):
    scripted(10, 60, 20, 30, 80, 10, 10, 10, 10)
    settings = ["train.steps=12", "train.validate_every=1", "train.patience=2"]
    assert not train(*settings, callbacks=[stop_at(3)]).finished
    result = train(*settings)
    assert result.finished and not read_model(result.weights).unfinished
    assert (read_model(result.weights).step, read_model(RUN / "best.safetensors").step) == (4, 2)
    assert train(*settings) == result and len(events("finished")) == 1
    assert read_model(train(*settings, "train.patience=3").weights).step == 8


@pytest.mark.parametrize(
    ("images", "scores", "last", "best"),
    [(4, (40, 33, 35, 34), 4, 4), (4, (40, 20, 20), 3, 1), (60, (40, 39, 40), 3, 3), (60, (40, 33, 35), 3, 1)],
    ids=["noise", "collapse", "plateau", "decline"],
)
def test_only_evidence_beyond_noise_prefers_an_earlier_model_or_ends_the_run(
    train, scripted, tmp_path, images, scores, last, best
):
    write_scenes(tmp_path / "scenes", train=2, val=images, size=32)
    scripted(*scores)
    result = train(
        "data.root=scenes", "data.copies=scored", "train.steps=4", "train.validate_every=1", "train.patience=2"
    )
    assert (read_model(result.weights).step, read_model(RUN / "best.safetensors").step) == (last, best)
    name = "model.safetensors" if best == last else "best.safetensors"
    assert f"The model to use is {RUN / name}" in (RUN / "train.log").read_text()


def test_a_best_model_on_other_images_is_kept(train, scripted, tmp_path):
    scripted(9, 1, 1, 2, 3)
    train("train.steps=4", "train.validate_every=2", callbacks=[stop_at(3)])
    write_scenes(tmp_path / "other", train=12, val=3, size=64, seed=1)
    train("train.steps=6", "train.validate_every=2", "data.root=other")
    train("train.steps=8", "train.validate_every=2")
    assert [read_model(path).step for path in sorted(RUN.glob("best*"))] == [2, 6, 8]


def test_the_example_callback_ends_the_run_at_its_goal(train, scenes, scripted, monkeypatch):
    scripted(10, 26, 30)
    settings = [f"data.root={scenes}", "output=run", "train.validate_every=2", "train.final_eval=false"]
    monkeypatch.setattr(sys, "argv", ["", str(TINY), *settings])
    names = runpy.run_path(str(ROOT / "examples/good_enough_callback.py"), run_name="__main__")
    assert names["callback"].curve == {2: 10, 4: 26} and read_model(names["result"].weights).step == 4


def test_patience_does_not_count_a_step_twice_after_a_crash(train, scripted):
    scripted(0, 50, 20, 10, 60, 70, 80)  # the first is for the trial that is timed
    settings = ["train.steps=20", "train.patience=2"]
    with pytest.raises(ZeroDivisionError):
        train(*settings, callbacks=[At(9, lambda: 1 / 0)])
    assert read_model(train(*settings).weights).step == 20
    assert [event["step"] for event in events("validation")] == [4, 8, 8, 12, 16, 20]
