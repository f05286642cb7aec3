"""Checkpoints, stopping, and going on."""

import json
import os
import random
import shutil
import signal
import time

import pytest
import yaml
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import upsnet
from tests.training.jobs import assert_identical, signal_at, wait_until
from tests.training.watching import RUN
from upsnet.config.loading import given_keys
from upsnet.weights.model_file import read_model

# Checkpoints fall inside the log's intervals, so that they have to carry half-summed metrics.
RECIPE = ["train.batch_size=3", "train.steps=10", "train.checkpoint_every=3", "train.log_every=2"]
RECIPE += ["train.optimizer=muon", "model.rpn.anchor_sizes=auto"]


@pytest.fixture(scope="module")
def unbroken(new_workplace):
    place = new_workplace()
    place.train(*RECIPE).expect()
    return place


@pytest.fixture
def finished(place, unbroken):
    shutil.copytree(unbroken.run, place.run)
    return place


def assert_same_run(place, unbroken):
    assert place.steps() == [2, 4, 6, 8, 10]
    assert (place.run / "metrics.jsonl").read_text() == (unbroken.run / "metrics.jsonl").read_text()
    assert_identical(place.state(), unbroken.state())
    assert_identical(*(load_file(each.run / "model.safetensors") for each in (place, unbroken)))


def test_kill_9_changes_nothing(place, unbroken):
    # Before any checkpoint; after a line of metrics that the checkpoint lacks; halfway through writing one.
    faults = [signal_at(7, "SIGKILL"), signal_at(14, "SIGKILL"), signal_at(15, "SIGKILL", at="checkpoint")]
    for saved in ([], [3], [3]):
        place.train(*RECIPE, faults=faults).expect(-signal.SIGKILL)
        assert place.saved_steps() == saved
    with (place.run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 8, "lo')

    job = place.start(*RECIPE, faults=[{"do": "wait_for", "path": "never", "samples": [29]}])
    wait_until(lambda: 6 in place.saved_steps(), "a checkpoint")
    time.sleep(random.Random(1).uniform(0, 0.2))
    job.kill()
    place.train(*RECIPE).expect().says("Resuming after step")
    assert_same_run(place, unbroken)
    assert sorted(path.name for path in (place.run / "checkpoints").iterdir()) == [p.name for p in place.checkpoints()]
    assert place.saved_steps() == [6, 9, 10]


@pytest.mark.parametrize(
    ("engine", "fault"),
    [("horovod", signal_at(14, "SIGKILL")), ("torch", signal_at(15, "SIGKILL", at="checkpoint"))],
    ids=["another rank in a step", "the leader in a checkpoint"],
)
def test_kill_9_changes_nothing_on_three_ranks(new_workplace, engine, fault):
    """Three is the fewest on which the order of a sum shows in its rounding."""
    place, unbroken = new_workplace(engine), new_workplace(engine)
    unbroken.train(*RECIPE, ranks=3).expect()
    assert -signal.SIGKILL in place.train(*RECIPE, ranks=3, faults=[fault]).codes
    place.train(*RECIPE, ranks=3).expect().says("Resuming after step 3")
    assert_same_run(place, unbroken)


def test_every_way_of_asking_saves_and_stops(place, unbroken):
    def stops(fault, code, step, *settings):
        result = place.train(*RECIPE, *settings, faults=[fault]).expect(code)
        result.says(f"after step {step}, which is saved")
        assert place.saved_steps()[-1] == step
        model = read_model(place.run / "model.safetensors")
        assert model.unfinished and (model.step == step) == (code == 0)
        assert "unfinished" in (place.run / "report.html").read_text()

    stops(signal_at(1, "SIGUSR1"), 0, 1)
    # As a scheduler sends it. These steps also show that loader workers change nothing.
    stops(signal_at(7, "SIGTERM") | {"do": "signal_group"}, 143, 3, "data.workers=2")
    stops({"do": "signal_group", "name": "SIGINT", "samples": [10]}, 130, 4)
    stops({"do": "write", "path": "run/STOP", "samples": [13]}, 0, 5)
    place.train(*RECIPE).expect()
    assert_same_run(place, unbroken)
    assert [path.name for path in place.run.glob("*.safetensors")] == ["model.safetensors"]
    assert not read_model(place.run / "model.safetensors").unfinished


def test_a_signal_to_one_rank_stops_all_and_another_number_resumes(place, unbroken):
    place.train(*RECIPE, ranks=3, faults=[signal_at(14, "SIGTERM")]).expect(143).says("Stopped by SIGTERM after step 5")
    place.train(*RECIPE, ranks=2).expect().says("Resuming after step 5", "identical on all 2 ranks")
    assert [line["loss"] for line in place.lines()] == pytest.approx(
        [line["loss"] for line in unbroken.lines()], rel=0.01
    )


def test_damaged_checkpoints_are_passed_over(finished, unbroken):
    *_, older, newest = finished.checkpoints()
    os.truncate(newest, newest.stat().st_size // 2)
    content = bytearray(older.read_bytes())
    content[-1000] ^= 1
    older.write_bytes(content)
    finished.train(*RECIPE).expect().says("is damaged", times=2).says("checksum", "Resuming after step 6")
    assert_same_run(finished, unbroken)


def test_a_full_disk_spares_the_last_checkpoint(place, unbroken):
    result = place.train(*RECIPE, faults=[{"do": "full_disk", "bytes": 200_000, "samples": [10]}])
    result.says("could not be written", times=3).says("The disk is full")
    assert result.codes != [0]
    assert [path.name for path in (place.run / "checkpoints").iterdir()] == ["step-00000003.safetensors"]
    place.train(*RECIPE).expect().says("Resuming after step 3")
    assert_same_run(place, unbroken)


def test_a_finished_run_is_left_alone(finished):
    before = finished.files()
    finished.train(*RECIPE, ranks=2).expect().says("has already finished")
    assert finished.files() == before
    shutil.rmtree(finished.run / "checkpoints")
    before = finished.files()
    finished.train(*RECIPE).expect(2).says("no checkpoint to go on from")
    assert finished.files() == before


def test_a_longer_schedule_applies_and_fitted_values_stay(finished):
    def anchors():
        return yaml.safe_load((finished.run / "config.yaml").read_text())["model"]["rpn"]["anchor_sizes"]

    fitted, last_rate = anchors(), finished.lines()[-1]["lr"]
    result = finished.train(*RECIPE, "train.steps=16", "data.sizes=32").expect()
    result.says("train.steps: 10 -> 16", "data.sizes: [64] -> [32]")
    assert finished.steps() == list(range(2, 17, 2))
    assert finished.lines()[5]["lr"] > 5 * last_rate
    assert anchors() == fitted


def test_what_cannot_be_resumed_is_refused(finished, tmp_path):
    shutil.copytree(finished.data, tmp_path / "data")
    for labels in (tmp_path / "data/annotations").glob("*.json"):
        labels.write_text(labels.read_text().replace("boat", "ship"))
    with safe_open(finished.checkpoints()[-1], "pt") as file:
        metadata = file.metadata()
    before = finished.files()
    finished.train(*RECIPE, f"data.root={tmp_path / 'data'}").expect(2).says("other classes", "ship (thing)")
    finished.train(*RECIPE, "model.box_head.width=8").expect(2).says(
        "`model.box_head.width` is 16", "--cfg run/config.yaml"
    )
    finished.train(*RECIPE, "train.batch_size=6").expect(2).says("train.batch_size: 3 -> 6")
    assert finished.files() == before
    save_file(finished.state(), finished.checkpoints()[-1], metadata | {"format_version": "99"})
    finished.train(*RECIPE).expect(2).says("Upgrade")


def test_a_second_run_on_a_folder_in_use_is_refused(place, unbroken):
    first = place.start(*RECIPE, faults=[{"do": "wait_for", "path": "go", "samples": [13]}])
    wait_until(lambda: place.steps() == [2, 4], "the first run")
    place.train(*RECIPE, "train.lr=1").expect(2).says("is in use by another run")
    (place.folder / "go").touch()
    first.wait().expect()
    assert_same_run(place, unbroken)


def test_a_time_budget_sets_the_schedule_and_survives_a_stop(torch_place):
    def seconds_spent():
        with safe_open(torch_place.checkpoints()[-1], "pt") as file:
            return json.loads(file.metadata()["run"])["progress"]["seconds"]

    settings = ["train.minutes=0.05", "train.steps=2", "train.warmup_steps=10000"]
    faults = [{"do": "sleep", "seconds": 1, "samples": [0]}, signal_at(1, "SIGUSR1")]
    torch_place.train(*settings, ranks=2, faults=faults).expect()
    assert torch_place.saved_steps() == [1] and seconds_spent() >= 1
    torch_place.train(*settings, ranks=2).expect()
    rates = [line["lr"] for line in torch_place.lines()]
    assert rates[0] == pytest.approx(2e-4)
    # A third of the way down the cosine, or more, with the warm-up over. A slow machine has fewer steps.
    assert all(rate < 1.51e-3 for rate in rates[1:]) and rates[1:] == sorted(rates[1:], reverse=True)
    assert seconds_spent() >= 3


def test_the_clock_calls_for_checkpoints(place):
    faults = [{"do": "sleep", "seconds": 0.3, "samples": [0, 2, 4]}]
    place.train("train.steps=3", "train.checkpoint_minutes=0.01", faults=faults).expect()
    assert place.saved_steps() == [1, 2, 3]


def test_validation_does_not_disturb_training(place, unbroken):
    place.train(*RECIPE, "train.validate_every=2", "train.final_eval=true", faults=[signal_at(10, "SIGUSR1")]).expect()
    place.train(*RECIPE, "train.validate_every=2", "train.final_eval=true").expect().says("Resuming after step 4")
    assert_same_run(place, unbroken)
    assert [event["step"] for event in place.events("validation")] == [2, 4, 6, 8, 10]


@pytest.mark.parametrize(("change", "factor"), [("data.scale=1", 1), ("data.scale=0.5", 0.5), ("data.sizes=96", 1.5)])
def test_a_run_that_goes_on_at_another_scale_predicts_at_that_one(train, change, factor):
    train("train.steps=1", "data.scale=1", "test.scale=trained")
    weights = train("train.steps=2", change, "test.scale=trained").weights
    assert upsnet.load(weights).test.resize_factor == factor


def test_a_run_keeps_a_default_that_has_changed_and_drops_a_setting_that_is_left_out(train, monkeypatch):
    def with_other_defaults(*arguments):
        return given_keys(*arguments) - {"data.val_split", "train.momentum"}

    with monkeypatch.context() as patch:
        patch.setattr("upsnet.training.api.given_keys", with_other_defaults)
        train("train.steps=1", "data.val_split=holdout", "train.momentum=0.5", "train.clip_norm=5")
    for steps in (2, 3):
        config = read_model(train(f"train.steps={steps}").weights).config
        assert (config.data.val_split, config.train.momentum, config.train.clip_norm) == ("holdout", 0.5, None)
    assert "The training data has changed" not in (RUN / "train.log").read_text()
    assert read_model(train("train.steps=4", "train.momentum=0.9").weights).config.train.momentum == 0.9
