"""Logging to the real MLflow and Weights & Biases clients, in their local and offline modes."""

import json
import sys
from pathlib import Path

import pytest

from tests.training.watching import RUN, events, stop_at
from upsnet.errors import InputError
from upsnet.storage.integrity import read_json_lines

SETTINGS = ["train.steps=4", "train.validate_every=2", "train.final_eval=true"]


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    folders = {f"WANDB_{name}_DIR": str(tmp_path / "home") for name in ("CACHE", "CONFIG", "DATA")}
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "WANDB_ERROR_REPORTING": "false"}
    local = {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db", "WANDB_MODE": "offline"}
    for name, value in (folders | quiet | local).items():
        monkeypatch.setenv(name, value)


def stopped_and_resumed(train, tracker):
    train(*SETTINGS, f"train.trackers={tracker}", callbacks=[stop_at(3)])
    result = train(*SETTINGS, f"train.trackers={tracker}")
    (event,) = events("tracker")
    return result, event["id"], {line["step"]: line["loss"] for line in read_json_lines(RUN / "metrics.jsonl")}


def test_mlflow_gets_one_run_with_settings_curves_and_scores(train):
    mlflow = pytest.importorskip("mlflow")
    result, run_id, losses = stopped_and_resumed(train, "mlflow")
    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("upsnet").experiment_id])
    assert (run.info.run_id, run.info.status, run.data.params["train.steps"]) == (run_id, "FINISHED", "4")
    assert {point.step: point.value for point in client.get_metric_history(run_id, "loss")} == losses
    assert [point.step for point in client.get_metric_history(run_id, "val_pq")] == [2, 4]
    assert run.data.metrics["eval_miou"] == result.metrics["miou"]
    assert mlflow.active_run() is None


def test_wandb_gets_one_run_with_settings_curves_and_scores(train):
    wandb = pytest.importorskip("wandb")
    try:
        result, run_id, losses = stopped_and_resumed(train, "wandb")
        assert wandb.run is None
    finally:
        wandb.teardown()
    records = [
        record for path in sorted(RUN.glob(f"wandb/offline-*/run-{run_id}.wandb")) for record in records_in(path)
    ]
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
    ]
    assert {row["step"]: row["loss"] for row in rows if "loss" in row} == losses
    assert [row["eval_miou"] for row in rows if "eval_miou" in row] == [result.metrics["miou"]]
    assert {
        item.value_json for record in records for item in record.run.config.update if item.key == "train.steps"
    } == {"4"}


def records_in(path):
    """The records of an offline run. Its file is a LevelDB log: blocks of 32 KiB, with a header for each piece."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, record = Path(path).read_bytes(), 7, b""
    while at + 7 <= len(content):
        if -at % 32768 < 7:
            at += -at % 32768
        length, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        record, at = record + content[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(record)
            record = b""


def test_a_failing_tracker_does_not_end_the_run(train, monkeypatch):
    pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://")
    assert train("train.steps=2", "train.trackers=mlflow").finished
    assert (RUN / "train.log").read_text().count("Logging to mlflow has failed") == 1


def test_a_missing_tracker_is_refused_before_any_work(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match="pip install wandb"):
        train("train.trackers=[wandb]")
    assert not RUN.exists()
