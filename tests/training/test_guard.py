"""Bad steps, their replay, and divergence."""

import json
import math
from dataclasses import replace

import pytest
from safetensors.torch import load_file

from tests.training.jobs import assert_finite, assert_identical, signal_at
from upsnet.config import TrainConfig
from upsnet.training.guard import FIRST_SCALE, MAX_SCALE, MIN_SCALE, SCALE_GROWS_AFTER, Guard, Health, StepVerdict

# Steps 2, 4 and 6 on two ranks, whose odd samples are rank 1's.
POISON = [
    {"do": "nan_output", "samples": [3]},
    {"do": "nan_gradient", "samples": [6]},
    {"do": "nan_proposals", "samples": [11]},
    {"do": "negative_widths", "at": "labels", "samples": [13]},
]
KILL_WEIGHTS = {"do": "scale_weights", "name": "rpn.conv.weight", "factor": math.inf}


@pytest.fixture(scope="module")
def poisoned(new_workplace):
    place = new_workplace()
    settings = ["train.optimizer=muon", "train.checkpoint_every=1", "train.keep_checkpoints=9", "train.clip_norm=1"]
    place.result = place.train(*settings, ranks=2, faults=POISON).expect()
    return place


def test_a_fault_on_one_rank_reaches_no_weights_or_optimizer_state(poisoned):
    states = dict(enumerate(map(load_file, poisoned.checkpoints()), start=1))
    assert {name.partition(".")[0] for name in states[8]} == {"model", "momentum", "variance", "updates"}
    for step in (2, 4, 6):
        assert_identical(states[step], states[step - 1])
    assert not states[3]["model.rpn.conv.weight"].equal(states[2]["model.rpn.conv.weight"])
    assert_finite(states[8])
    poisoned.result.says("identical on all 2 ranks")


def test_the_log_names_the_step_rank_image_and_loss(poisoned):
    first, second, third = (event["message"] for event in poisoned.events("skipped_step")[:3])
    assert first.startswith("Step 2 is skipped: rpn_cls_loss is nan on rank 1, with ") and first.endswith(".jpg#3.")
    assert second.startswith("Step 4 is skipped: the gradient is not finite on rank 0") and second.endswith(".jpg#6.")
    assert third.startswith("Step 6 is skipped:") and "proposals are not finite on rank 1" in third
    poisoned.result.says(first, second, third)
    assert first in (poisoned.run / "train.log").read_text()
    assert all(math.isfinite(value) for line in poisoned.lines() for value in line.values())


@pytest.mark.parametrize(
    ("step", "origin"),
    [
        (2, "the module `backbone.stages.1`"),
        (4, "backward pass, at or just before `backbone.stages.1."),
        (6, "`rpn.deltas`"),
    ],
)
def test_replay_names_the_module(poisoned, step, origin):
    record = poisoned.run / f"bad_steps/step-{step:08d}.json"
    assert record.stat().st_size < 10_000
    poisoned.train(arguments=["replay", str(record)], faults=POISON).expect().says(origin)


def test_replay_says_when_it_finds_nothing_and_refuses_other_files(poisoned):
    record = poisoned.run / "bad_steps/step-00000006.json"
    poisoned.train(arguments=["replay", str(record)]).expect(1).says("Every value was finite")
    poisoned.train(arguments=["replay", "run/config.yaml"]).expect(2).says("not the record of a bad step")
    (poisoned.folder / "damaged.json").write_text(record.read_text().replace('"step": 6', '"step": 7'))
    poisoned.train(arguments=["replay", "damaged.json"]).expect(2).says("checksum")
    (poisoned.folder / "newer.json").write_text(json.dumps({"format_version": 99}))
    poisoned.train(arguments=["replay", "newer.json"]).expect(2).says("Upgrade")


def test_a_dead_model_goes_back_past_the_checkpoint_that_holds_it(torch_place):
    # Finite weights, so that checkpoints 4 and 6 are written; but every pass overflows.
    fault = {"do": "scale_weights", "name": "fpn.laterals.0.weight", "factor": 3e37, "samples": [6], "once": True}
    settings = ["train.max_bad_steps=4", "train.checkpoint_every=2", "train.keep_checkpoints=1", "train.schedule=step"]
    result = torch_place.train(*settings, ranks=2, faults=[fault]).expect()
    result.says("Going back to step 2, at a peak rate of 0.001", "identical on all 2 ranks")
    assert torch_place.steps() == list(range(1, 9))
    assert torch_place.lines()[-1]["lr"] == pytest.approx(1e-3)
    assert len(torch_place.events("rollback")) == 1
    assert_finite(torch_place.state())


def test_a_sustained_blow_up_goes_back_too(place):
    fault = {"do": "scale_weights", "name": "rpn.objectness.weight", "factor": 1e7, "samples": [6], "once": True}
    place.train("train.max_bad_steps=3", faults=[fault]).expect().says("By step 6", "Going back to step 0")
    assert place.events("skipped_step") == []
    assert place.steps() == list(range(1, 9))
    assert max(line["loss"] for line in place.lines()) < 10


def test_too_high_a_rate_ends_with_code_3_and_a_lower_one_then_works(place):
    settings = ["train.optimizer=sgd", "train.max_bad_steps=2", "train.max_rollbacks=2", "train.checkpoint_every=1"]
    result = place.train(*settings, "train.lr=1e9", "train.precision=float16", ranks=2).expect(3)
    result.says("Training has diverged", "lower `train.lr`", "bfloat16").says("Going back", times=2)
    assert "Traceback" not in result.output
    assert not (place.run / "model.safetensors").exists()
    place.train(*settings, "train.lr=0.01", "train.steps=3").expect()
    assert_finite(place.state())


def test_a_model_that_dies_in_the_last_steps_is_not_passed_off_as_trained(place):
    fault = {"do": "scale_weights", "name": "fpn.laterals.0.weight", "factor": 3e37, "samples": [6]}
    place.train("train.steps=4", "train.max_rollbacks=0", faults=[fault]).expect(3)
    assert not (place.run / "model.safetensors").exists()


def test_a_bad_last_image_does_not_fail_the_run(place):
    place.train("train.steps=3", "train.max_rollbacks=0", faults=[{"do": "nan_output", "samples": [5]}]).expect()
    assert [event["step"] for event in place.events("skipped_step")] == [3]


def test_bad_starting_weights_are_not_blamed_on_the_rate(place):
    fault = KILL_WEIGHTS | {"samples": [0]}
    result = place.train("train.steps=2", "train.max_rollbacks=1", "train.checkpoint_every=1", faults=[fault])
    result.expect(3).says("No step has ever been good")
    assert place.checkpoints() == []


def test_all_ranks_halve_the_loss_scale_together(torch_place):
    fault = {"do": "nan_gradient", "samples": [3]}
    result = torch_place.train("train.steps=4", "train.compress_gradients=true", ranks=2, faults=[fault]).expect()
    result.says(f"The loss scale falls to {FIRST_SCALE / 2:g}", "identical on all 2 ranks")


def test_the_loss_scale_is_bounded_and_overflow_at_its_floor_counts():
    health = Health()
    guard = Guard(TrainConfig(precision="float16"), health)
    for step in range(20 * SCALE_GROWS_AFTER):
        guard.remember(guard.judge(1.0, 1.0, 0), step, 1.0)
    assert guard.loss_scale == MAX_SCALE
    verdicts = []
    while not guard.diverged:
        verdicts.append(guard.judge(1.0, math.inf, 0))
        guard.remember(verdicts[-1], 0, 1.0)
    assert verdicts == [StepVerdict.OVERFLOW] * 16 + [StepVerdict.NON_FINITE] * 10
    assert guard.loss_scale == MIN_SCALE


@pytest.mark.parametrize(
    ("losses", "diverges"),
    [
        ([1, math.nan, math.nan] * 20, True),  # never ten in a row
        ([1, 1, math.nan] * 200, False),
        ([1, 1, 1, 500] * 100, False),  # spikes
        ([1.01**step for step in range(400)], True),  # a slow climb must not become the new normal
    ],
)
def test_which_histories_count_as_divergence(losses, diverges):
    health, states = Health(), []
    guard = Guard(TrainConfig(), health)
    for step, loss in enumerate(losses):
        guard.remember(guard.judge(loss, 1.0, 0), step, loss)
        states.append(replace(health))
    assert any(Guard(TrainConfig(), state).diverged for state in states) == diverges


def test_going_back_to_step_0_keeps_the_only_weights_and_refunds_the_time(place):
    settings = ["train.max_bad_steps=2", "train.minutes=100", "train.validate_every=null"]
    place.train(*settings, faults=[signal_at(4, "SIGTERM")]).expect(143)
    (checkpoint,) = place.checkpoints()
    content = checkpoint.read_bytes()
    faults = [KILL_WEIGHTS | {"samples": [6], "once": True}, signal_at(0, "SIGTERM", once=False)]
    place.train(*settings, faults=faults).expect(143).says("Going back to step 0")
    assert checkpoint.with_suffix(".abandoned").read_bytes() == content
    assert place.lines()[0]["lr"] == pytest.approx(1e-4, rel=1e-12)  # as at the start of the schedule, and halved
