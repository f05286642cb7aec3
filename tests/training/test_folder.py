"""Training never costs a user a file, weights or scores, and never trusts a damaged one."""

import shutil
from itertools import count
from pathlib import Path

import pytest
import torch
from safetensors.torch import save

from tests.storage.full_disk import size_limit
from tests.training.jobs import TINY
from tests.training.watching import RUN, At, contents, events, stop_at, zero_a_stretch
from upsnet.data.scenes import write_scenes
from upsnet.errors import InputError, UpsnetError
from upsnet.storage.integrity import read_json_lines
from upsnet.storage.ownership import LEDGER, RUN_FILES
from upsnet.training import checkpoint
from upsnet.weights.model_file import read_model

SHORT = "train.steps=3"
FOREIGN_TENSORS = save({"weight": torch.ones(3)})


def put(path, content=b"the user's own"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def assert_refused(train, message, *settings, **options):
    before = contents(".")
    with pytest.raises(InputError, match=message):
        train(*settings, **options)
    assert contents(".") == before


@pytest.mark.parametrize(
    "name",
    [
        *RUN_FILES,
        "STOP",
        ".lock",
        "checkpoints",
        "checkpoints/step-00000003.safetensors",
        "bad_steps/step-00000001.json",
    ],
)
def test_a_file_of_the_users_is_never_in_the_way(train, name):
    put(Path(name), FOREIGN_TENSORS)
    assert_refused(train, "which upsnet did not write", "output=.")


def test_other_files_in_the_folder_are_left_alone(train):
    names = [".tmp1234", ".notes.1.partial", "checkpoints/.tmpab", "checkpoints/step-1.safetensors", "eval/notes.txt"]
    for name in [*names, "bad_steps/weights-old.txt", "tensorboard/events.out.tfevents.1", "mine.yaml"]:
        put(Path(name), TINY.read_bytes())
    before = contents(".")
    for settings in ([SHORT], ["train.steps=6"]):
        train(*settings, "output=.", "train.checkpoint_every=1", "train.keep_checkpoints=1", cfg="mine.yaml")
    assert before.items() <= contents(".").items()


def test_a_run_resumes_on_the_description_that_it_stored(train):
    train(SHORT)
    assert read_model(train("train.steps=4", f"data.root={RUN}/data-description.yaml").weights).step == 4


def test_an_edited_config_of_the_run_is_used_and_kept(train):
    train(SHORT)
    edited = (RUN / "config.yaml").read_text().replace("  steps: 3", "  steps: 4  # one more")
    (RUN / "config.yaml").write_text(edited)
    assert read_model(train(cfg=RUN / "config.yaml").weights).step == 4
    assert (RUN / "config.kept-1.yaml").read_text() == edited


@pytest.mark.parametrize("left", ["model.safetensors", "best.safetensors"])
def test_the_only_weights_are_never_replaced(train, left):
    train("train.validate_every=2", callbacks=[stop_at(3)])
    assert_refused(train, "a file that this run would replace", f"train.init_from=run/../run/{left}")
    shutil.rmtree(RUN / "checkpoints")
    next(path for path in RUN.glob("*.safetensors") if path.name != left).unlink()
    assert_refused(train, f"no checkpoint to go on from.*init_from=run/{left}")


def test_a_finished_model_outlasts_further_training(train):
    first = read_model(train(SHORT).weights).checksum
    assert not train("train.steps=9", callbacks=[stop_at(5)]).finished
    train("train.steps=9")
    models = {path.name: read_model(path) for path in RUN.glob("model*.safetensors")}
    assert {name: model.step for name, model in models.items()} == {
        "model.kept-1.safetensors": 3,
        "model.safetensors": 9,
    }
    assert models["model.kept-1.safetensors"].checksum == first


def test_settings_that_change_what_the_weights_mean_cannot_be_resumed(train):
    train(callbacks=[stop_at(2)])
    for setting in [
        *("pixel_format=caffe", "inclusive_boxes=true", "backbone.stride_in_1x1=true", "rpn.round_anchors=true"),
        *("rpn.anchor_sizes=[8,16,32,64,128]", "rpn.anchor_ratios=[1,2,4]"),
    ]:
        assert_refused(train, f"`model.{setting.partition('=')[0]}` is .* cannot change", f"model.{setting}")
    assert train("model.rpn.test_proposals=20", "model.panoptic_head.loss_weight=1", "test.size=32").finished


def test_a_finished_run_names_what_it_would_ignore(train, scenes, tmp_path):
    settings = [SHORT, "train.final_eval=true"]
    first = train(*settings)
    write_scenes(tmp_path / "other", train=12, val=3, size=64, seed=1)
    assert_refused(train, "differs in .*training data", *settings, "data.root=other")
    assert_refused(train, r"train\.lr: 0\.002 -> 0\.1", *settings, "train.lr=0.1")
    assert_refused(train, r"train\.steps: 3 -> 2", *settings, "train.steps=2")
    assert_refused(train, r"test\.flip: False -> True.*upsnet eval", *settings, "test.flip=true")
    shutil.copytree(scenes, "moved")
    assert train(*settings, "data.root=moved", "train.timeout=5", "train.log_every=2") == first


@pytest.mark.parametrize("name", ["model.safetensors", "eval/metrics.json", "report.html"])
def test_a_finished_runs_damaged_files_are_written_again(train, name):
    first = train(SHORT, "train.final_eval=true")
    checksum = read_model(first.weights).checksum
    zero_a_stretch(RUN / name)
    assert train(SHORT, "train.final_eval=true").metrics["pq"] == first.metrics["pq"]
    assert read_model(first.weights).checksum == checksum
    assert b"\0" not in (RUN / "eval/metrics.json").read_bytes() + (RUN / "report.html").read_bytes()


@pytest.mark.parametrize("name", ["metrics.jsonl", "events.jsonl"])
def test_damaged_lines_are_named_and_skipped(train, name):
    train(callbacks=[stop_at(3)])
    first, *rest = (RUN / name).read_bytes().splitlines(keepends=True)
    damaged = [b"{not json}\n", b"\0\0\xff\n", b"[1]\n", first.replace(b'"step": ', b'"step": 1')]
    (RUN / name).write_bytes(b"".join([first, *damaged, *rest]))
    train()
    assert all(f"{name}, line {number} is damaged" in (RUN / "train.log").read_text() for number in range(2, 6))
    assert [line["step"] for line in read_json_lines(RUN / "metrics.jsonl")] == list(range(1, 9))


@pytest.mark.parametrize("lost", [None, "config.yaml", "model.safetensors", "report.html"])
def test_a_copy_resumes_without_its_ledger_or_with_a_damaged_one(train, lost):
    train(callbacks=[stop_at(3)])
    shutil.copytree(RUN, "copy", ignore=shutil.ignore_patterns(".*"))
    if lost:
        Path("copy", LEDGER).write_text((RUN / LEDGER).read_text().replace(lost, "\0"))
    assert read_model(train("output=copy").weights).checksum == read_model(train().weights).checksum


def test_logs_outlast_a_full_disk(train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    full = size_limit(700)  # within a line, for each of the logs
    filling = [At(1, full.__enter__), At(6, lambda: full.__exit__(None, None, None))]
    train("train.validate_every=4", callbacks=filling)
    assert [line["step"] for line in read_json_lines(RUN / "metrics.jsonl")] == list(range(1, 9))
    assert [point.step for point in EventAccumulator("run/tensorboard").Reload().Scalars("loss")] == list(range(1, 9))
    assert (RUN / "train.log").read_text().count("metrics.jsonl cannot be written") == 1
    assert events("finished")


def test_a_schedule_that_never_decays_is_refused_but_in_a_trial_or_a_resumed_run(train):
    with pytest.raises(InputError, match=r"never decay.*`train.decay_steps=\[\]`"):
        train("train.steps=500", "train.schedule=step")
    train("train.steps=1", "train.schedule=step")
    train("train.steps=500", "train.schedule=step", callbacks=[stop_at(2)])
    assert (RUN / "train.log").read_text().count("The rate will never decay") == 2


def test_names_stay_text_in_the_log(train, scenes):
    odd = "a\x1b[31m\u732b"
    shutil.copytree(scenes, odd)
    train("train.steps=1", f"data.root={odd}", f"output={odd}-run")
    log = Path(f"{odd}-run/train.log").read_text()
    assert "\x1b" not in log and "[31m\u732b-run" in log


def test_a_run_stores_a_description_that_opens_the_same_data_and_keeps_an_edited_one(train):
    result, description = train("train.steps=1"), RUN / "data-description.yaml"
    assert train("train.steps=1", f"data.root={description}") == result  # other data would be refused
    description.write_text(edited := description.read_text() + "# checked\n")
    train("train.steps=2")
    assert description.read_text() == edited


def test_checkpoints_that_keep_failing_end_the_run_and_it_resumes(train, monkeypatch):
    settings = ["train.steps=8", "train.checkpoint_every=1", "train.validate_every=null"]
    failing, replacing = {2, 4, 5, 6}, checkpoint.replacing

    def flaky(path):
        if int(path.stem[5:]) in failing:
            raise OSError("no space")
        return replacing(path)

    monkeypatch.setattr(checkpoint, "replacing", flaky)
    monkeypatch.setattr(checkpoint, "monotonic", count(1, 120).__next__)
    with pytest.raises(UpsnetError, match=r"step-00000006.* could not be written.*run the same command"):
        train(*settings)
    failing.clear()
    assert train(*settings).finished and "Resuming after step 3" in (RUN / "train.log").read_text()
