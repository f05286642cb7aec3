"""One recipe on any number of ranks."""

import json
import shutil
from itertools import chain, cycle

import pytest
import torch
from safetensors.torch import load_file

from tests.training.jobs import ENGINES, assert_finite, assert_identical
from upsnet.config import load_config
from upsnet.data.scenes import write_scenes

# SGD, because AdamW turns the rounding of a gradient near zero into a full step.
RECIPE = ["train.batch_size=4", "train.optimizer=sgd", "train.lr=0.01", "train.steps=3", "train.warmup_steps=1"]
RECIPE += ["train.checkpoint_every=1"]
EMPTY_IMAGES = [
    {"do": kind, "at": "labels", "samples": [number]}
    for kind, number in [("no_things", 1), ("only_crowds", 6), ("only_void", 11)]
]


@pytest.fixture(scope="module")
def alone(new_workplace):
    place = new_workplace()
    place.result = place.train(*RECIPE, "train.final_eval=true", faults=EMPTY_IMAGES).expect()
    return place


def test_a_run_leaves_its_files(alone):
    names = {path.name for path in alone.run.iterdir()}
    assert {"config.yaml", "train.log", "report.html", "tensorboard", "model.safetensors", "eval"} <= names
    losses = {f"{name}_loss" for name in ("rpn_cls", "rpn_bbox", "cls", "bbox", "mask", "fcn", "fcn_roi", "panoptic")}
    assert alone.steps() == [1, 2, 3]
    for line in alone.lines():
        assert {"lr", "rcnn_accuracy", "panoptic_accuracy"} <= line.keys()
        assert line["loss"] == pytest.approx(sum(line[name] for name in losses), rel=1e-5)
    assert load_config(alone.run / "config.yaml").train.batch_size == 4
    alone.result.says("images/s", "waiting for data", "ETA", times=3)


def test_tensorboard_has_the_metrics(alone):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    points = EventAccumulator(str(alone.run / "tensorboard")).Reload().Scalars("loss")
    assert [point.value for point in points] == pytest.approx([line["loss"] for line in alone.lines()])


@pytest.mark.parametrize(("engine", "ranks"), [("torch", 2), ("horovod", 3), ("torch", 4)])
def test_ranks_train_and_score_as_one_process_does(new_workplace, alone, engine, ranks):
    """3 does not divide the batch; 2 does not divide the validation set, and 4 outnumbers it."""
    place = new_workplace(engine)
    result = place.train(*RECIPE, "train.final_eval=true", ranks=ranks, faults=EMPTY_IMAGES).expect()
    result.says(f"identical on all {ranks} ranks", "Training from step 0")
    assert place.events("skipped_step") == []
    assert sorted(chain(*place.samples_by_process().values())) == list(range(12))
    assert place.lines() == [pytest.approx(line, rel=1e-4) for line in alone.lines()]
    torch.testing.assert_close(place.state(), alone.state(), rtol=1e-4, atol=1e-5)

    ours, theirs = (json.loads((each.run / "eval/metrics.json").read_text()) for each in (place, alone))
    assert (ours["images"], ours["miou"]) == (3, pytest.approx(theirs["miou"], abs=0.05))
    written = json.loads((place.run / "eval/panoptic.json").read_text())["annotations"]
    assert sorted(annotation["image_id"] for annotation in written) == [13, 14, 15]


@pytest.mark.parametrize(("compress", "first", "second"), [("false", "torch", "horovod"), ("true", "horovod", "torch")])
def test_the_engines_give_the_same_weights_and_resume_each_others_runs(new_workplace, compress, first, second):
    # Wide enough for several buckets; and images without things leave some heads, and so some buckets, to the end.
    settings = [*RECIPE, f"train.compress_gradients={compress}", "model.backbone.width=32"]
    whole, mixed = new_workplace(first), new_workplace(second)
    assert f"through {first}" in whole.train(*settings, ranks=2, faults=EMPTY_IMAGES).expect().output.lower()
    (mixed.run / "checkpoints").mkdir(parents=True)
    shutil.copy(whole.checkpoints()[0], mixed.run / "checkpoints")
    result = mixed.train(*settings, ranks=2, faults=EMPTY_IMAGES).expect().says("Resuming after step 1")
    assert f"through {second}" in result.output.lower()
    assert_identical(mixed.state(), whole.state())
    assert mixed.lines() == whole.lines()[1:]


def test_several_images_in_a_micro_batch_give_the_same_losses(place, alone):
    place.train(*RECIPE, "train.images_per_pass=3", faults=EMPTY_IMAGES).expect()
    assert [line["loss"] for line in place.lines()] == pytest.approx([line["loss"] for line in alone.lines()], rel=1e-3)


@pytest.mark.parametrize("setting", ["precision=bfloat16", "precision=float16", "compress_gradients=true"])
def test_low_precision_follows_float32(place, alone, setting):
    result = place.train(*RECIPE, f"train.{setting}", ranks=2, faults=EMPTY_IMAGES).expect()
    result.says("identical on all 2 ranks")
    assert [line["loss"] for line in place.lines()] == pytest.approx([line["loss"] for line in alone.lines()], rel=0.03)
    # The momentum after one step is the gradient at equal weights. Later, the two runs sample different RoIs.
    ours, theirs = (
        torch.cat([tensor.flatten() for name, tensor in load_file(first).items() if name.startswith("momentum.")])
        for first in (place.checkpoints()[0], alone.checkpoints()[0])
    )
    assert not torch.equal(ours, theirs)
    assert 0.95 < ours.norm() / theirs.norm() < 1.05  # so the loss scale was undone
    assert torch.cosine_similarity(ours, theirs, dim=0) > 0.99
    assert_finite(load_file(place.run / "model.safetensors"))


def test_a_batch_override_scales_the_recipe_and_is_logged_once(place):
    result = place.train("train.batch_size=8", ranks=2).expect().says("scale with it")
    assert "train.lr=0.004, train.steps=2" in result.output
    assert (place.run / "train.log").read_text().count("scale with it") == 1
    assert place.steps() == [1, 2]


def test_bad_starts_are_refused_once_and_leave_nothing(place, tmp_path):
    engines = cycle(ENGINES)

    def refused(message, *settings, **options):
        place.engine = next(engines)
        result = place.train(*settings, ranks=2, **options).expect(2).says(message, "error: ")
        assert "Traceback" not in result.output
        assert not place.run.exists()

    refused("Did you mean `train.lr`", "train.lrr=1")
    refused("Rank 1: ", by_rank={1: ["data.root=nowhere"]})
    refused("model.backbone.norm=group", "model.backbone.norm=frozen")
    refused("cannot share `train.batch_size`", "train.batch_size=1")
    refused("train.lr: 0.002 -> 0.5", by_rank={1: ["train.lr=0.5"]})
    write_scenes(tmp_path / "other", train=12, val=3, size=64, seed=1)
    refused("differ in training data", by_rank={1: [f"data.root={tmp_path / 'other'}"]})


def test_only_rank_0_needs_the_run_folder_and_the_starting_weights(place, alone, tmp_path):
    shutil.copytree(place.data, tmp_path / "copy")
    shutil.copy(alone.run / "model.safetensors", tmp_path)
    start = f"train.init_from={tmp_path / 'model.safetensors'}"
    elsewhere = {1: ["output=unseen", f"data.root={tmp_path / 'copy'}", "train.init_from=missing.safetensors"]}
    place.train(start, "train.steps=2", ranks=2, by_rank=elsewhere).expect()
    (tmp_path / "model.safetensors").unlink()
    result = place.train(start, "train.steps=4", "train.final_eval=true", ranks=2, by_rank=elsewhere).expect()
    result.says("Resuming after step 2", "identical on all 2 ranks")
    assert place.steps() == [1, 2, 3, 4]
    assert not (place.folder / "unseen").exists()
