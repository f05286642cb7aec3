"""Thresholds that a run tunes at its end."""

import pytest
import torch

import upsnet
from tests.evaluation.helpers import RELEASE
from tests.training.watching import RUN, contents, events, stop_at
from upsnet.config import load_config
from upsnet.config.root import settings
from upsnet.data.dataset.samples import TrainingSamples
from upsnet.data.opening import open_training
from upsnet.data.scenes import write_scenes
from upsnet.errors import InputError
from upsnet.inference.loading import configure
from upsnet.model.backbones import ResNet
from upsnet.training import scored_maps, tuning, validation
from upsnet.weights.model_file import read_model


@pytest.fixture
def recipe(tmp_path):
    """A few steps on from a model that finds things."""
    (path := tmp_path / "tuned.yaml").write_text(
        f"base: {RELEASE / 'finished.yaml'}\n"
        f"train: {{steps: 3, lr: 1e-4, init_from: {RELEASE / 'finished/model.safetensors'}}}\n"
        "test: {score_threshold: 0.99, stuff_area_limit: 4000}\n"
        "tune: {score_threshold: true, stuff_area_limit: true, images: 4}\n"
    )
    return path


def stored(file="model.safetensors"):
    return settings(read_model(RUN / file).config)


def names(split):
    return {split.info(index).path for index in range(len(split))}


def test_tuned_values_are_stored_scored_and_outlast_a_rerun(train, recipe, scenes):
    assert not train("train.final_eval=true", cfg=recipe, callbacks=[stop_at(2)]).finished
    assert not events("tuning") and stored()["test.score_threshold"] == 0.99
    result = train("train.final_eval=true", cfg=RUN / "config.yaml")
    (event,) = events("tuning")
    assert len(event["settings"]) == 3 and event["settings"].items() <= stored().items()
    assert event["settings"].items() <= result.metrics["settings"].items()
    assert stored()["test.score_threshold"] < 0.99 and stored()["test.stuff_area_limit"] < 4000
    before = contents(RUN)
    assert train("train.final_eval=true", cfg=recipe) == result and contents(RUN) == before
    result.weights.unlink()
    assert train("train.final_eval=true", cfg=recipe) == result
    assert result.weights.read_bytes() == before[result.weights] and len(events("tuning")) == 1

    assert upsnet.evaluate(result.weights) == result.metrics and not [*RUN.glob("eval-*")]
    model = read_model(result.weights)
    assert configure(model, load_config(recipe), [f"data.root={scenes}"]).test == model.config.test
    untuned = upsnet.evaluate(result.weights, {"test.score_threshold": 0.99, "test.stuff_area_limit": 4000})
    assert untuned["pq"] < result.metrics["pq"] - 10
    with pytest.raises(InputError, match="`upsnet eval` scores it with other settings"):
        train("test.score_threshold=0.5", cfg=recipe)


@pytest.mark.parametrize(
    "key, other", [("score_threshold", "stuff_area_limit"), ("stuff_area_limit", "score_threshold")]
)
def test_a_value_set_by_hand_is_left_alone(train, recipe, key, other):
    given = settings(load_config(recipe))
    train("train.steps=1", f"test.{key}={given[f'test.{key}']}", cfg=recipe)
    assert stored()[f"test.{key}"] == given[f"test.{key}"] and stored()[f"test.{other}"] != given[f"test.{other}"]


@pytest.mark.parametrize(("scores", "step", "tuned"), [((1, 2, 3), 3, 1), ((60, 2, 1), 1, 2)])
def test_the_best_model_is_chosen_untuned_and_then_tuned(train, recipe, monkeypatch, scores, step, tuned):
    def score(predictor, *_):
        assert predictor.test.score_threshold == 0.99
        return next(remaining), None, None

    remaining = iter(scores)
    monkeypatch.setattr(validation, "validation_pq", score)
    train("train.validate_every=1", "train.final_eval=true", cfg=recipe)
    assert read_model(RUN / "best.safetensors").step == step and len(events("tuning")) == tuned
    assert events("tuning")[-1]["settings"].items() <= stored("best.safetensors").items()


def test_held_out_images_are_tuned_on_and_never_trained_on(train, recipe, tmp_path, monkeypatch):
    write_scenes(tmp_path / "more", train=30, val=2, size=32)
    trained, tuned, tune, start = [], [], tuning.tune, TrainingSamples.__init__
    monkeypatch.setattr(tuning, "tune", lambda *given: tuned.append(names(given[1])) or tune(*given))
    monkeypatch.setattr(TrainingSamples, "__init__", lambda *given: trained.append(names(given[1])) or start(*given))
    train("data.root=more", "train.steps=1", "tune.holdout=true", cfg=recipe)
    assert (len(trained[0]), len(tuned[0]), len(trained[0] | tuned[0])) == (27, 3, 30)


@pytest.mark.parametrize(("split", "count"), [("val", 12), ("train", 0), ("holdout", None)])
def test_no_scored_image_is_tuned_on(recipe, scenes, split, count):
    config = load_config(recipe, [f"data.root={scenes}", f"data.val_split={split}"])
    whole, val = open_training(config.data)
    trained, tuned = tuning.split_for_tuning(whole, val, config)
    assert trained is whole and not names(tuned) & names(val)
    assert len(tuned) == (12 - len(val) if count is None else count)


def test_with_no_image_to_tune_on_the_run_says_so_and_finishes(train, recipe):
    assert train("train.steps=1", "data.val_split=train", cfg=recipe).finished
    assert "not tuned" in events("tuning")[0]["message"] and stored()["test.score_threshold"] == 0.99


@pytest.mark.parametrize("frozen", [5, 4])
def test_a_frozen_backbone_sees_each_scored_image_once_and_no_result_changes(train, recipe, monkeypatch, frozen):
    def score(*given):
        scores.append(validation_pq(*given))
        return 90 / len(scores), None, None  # so that the best model is an earlier one, and is tuned too

    def counted(backbone, images):
        seen.extend([] if torch.is_grad_enabled() else [images.numpy().tobytes()])
        return forward(backbone, images)

    def run(output, most_bytes):
        seen.clear(), scores.clear()
        monkeypatch.setattr(scored_maps, "MOST_BYTES", most_bytes)
        settings = [f"model.backbone.frozen_stages={frozen}", "train.validate_every=1", "train.final_eval=true"]
        result = train(*settings, "train.steps=2", f"output={output}", cfg=recipe)
        tuned = [read_model(result.weights.with_name(f"{name}.safetensors")).config.test for name in ("model", "best")]
        return len(seen), (result.metrics, tuned, [*scores])

    seen, scores, validation_pq, forward = [], [], validation.validation_pq, ResNet.forward
    monkeypatch.setattr(validation, "validation_pq", score)
    monkeypatch.setattr(ResNet, "forward", counted)
    (plain, wanted), (kept, found) = run("plain", 0), run("kept", 1 << 30)
    assert found == wanted and plain > 2 * len(set(seen))
    assert kept == (len(set(seen)) if frozen == 5 else plain)
