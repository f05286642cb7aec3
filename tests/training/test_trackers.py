"""Logging to the real MLflow and Weights & Biases clients, in their local and offline modes."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.training.watching import RUN, At, events, stop_at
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


@pytest.mark.parametrize("silent_from", ["get-by-name", "log-batch", "update"])
def test_a_server_that_stops_answering_holds_up_no_step(train, monkeypatch, silent_from):
    pytest.importorskip("mlflow")
    hangs, released, overdue = threading.Event(), threading.Event(), []

    class Server(BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if silent_from in self.path and not hangs.is_set():
                hangs.set()
                overdue.append(not released.wait(60))
            body = json.dumps({"experiment": {"experiment_id": "1"}, "run": {"info": {"run_id": "a" * 32}}}).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST = answer

    with ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr("upsnet.training.trackers.CLOSE_SECONDS", 0, raising=False)
        try:
            result = train("train.steps=3", "train.trackers=mlflow", callbacks=[At(1, lambda: not hangs.wait(60))])
            assert hangs.is_set() and not overdue and result.finished
        finally:
            released.set()
            for thread in threading.enumerate():
                if thread.name == "mlflow":
                    thread.join()
            server.shutdown()
    assert "mlflow has not answered" in (RUN / "train.log").read_text()


def test_a_missing_tracker_is_refused_before_any_work(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match="pip install wandb"):
        train("train.trackers=[wandb]")
    assert not RUN.exists()
