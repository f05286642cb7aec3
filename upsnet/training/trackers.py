"""A run's curves in TensorBoard, MLflow and Weights & Biases."""

import importlib.util
import io
import logging
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal

from upsnet.config import Config
from upsnet.config.changes import settings
from upsnet.errors import InputError
from upsnet.training.callbacks import Callback, Metrics, TrainingResult
from upsnet.training.folder import RunFolder
from upsnet.training.logs import LogFile

log = logging.getLogger(__name__)
Ending = Literal["finished", "stopped", "failed"]
_SCORES = ("pq", "sq", "rq", "pq_things", "pq_stuff", "miou", "box_ap", "mask_ap")


class Chart(Callback, ABC):
    """Draws the means of the metrics, and each validation's PQ as `val_pq`, over the steps."""

    @abstractmethod
    def plot(self, step: int, values: Metrics) -> None:
        """Add one point to each named curve."""

    def on_means(self, step: int, metrics: Metrics) -> None:
        self.plot(step, metrics)

    def on_validation(self, step: int, metrics: Metrics) -> None:
        self.plot(step, {f"val_{name}": value for name, value in metrics.items() if name.startswith("pq")})


class TensorBoard(Chart):
    """Writes event files with TensorBoard's encoders.

    TensorBoard's own writer has a thread that fails for good on a full disk, and would end the run.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def on_start(self, step: int) -> None:
        """Begin a file, whose first events tell TensorBoard to forget the points after `step`."""
        self._file = LogFile(self._folder / f"events.out.tfevents.{time.time():.6f}.upsnet")
        self._write(file_version="brain.Event:2")
        self._write(step=step + 1, session_log={"status": "START"})

    def plot(self, step: int, values: Metrics) -> None:
        self._write(step=step, summary={"value": [{"tag": tag, "simple_value": x} for tag, x in values.items()]})

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event  # slow to import, and only the leader needs it
        from tensorboard.summary.writer.record_writer import RecordWriter

        RecordWriter(record := io.BytesIO()).write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._file.append(record.getvalue())


class Tracker(Chart):
    """An experiment tracker, whose own environment variables say where it logs to.

    A resumed run continues the same tracker run. A tracker that fails is reported and dropped.
    """

    name: str

    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._config, self._folder = config, folder
        self._title = folder.path.resolve().name
        self._is_open, self._has_failed, self._step = False, False, 0
        self._ending: Ending = "failed"

    @abstractmethod
    def _open(self, run_id: str | None) -> str:
        """Continue the tracker's run `run_id`, or create one with our settings. Return its id."""

    @abstractmethod
    def _log(self, step: int, values: Metrics) -> None: ...

    @abstractmethod
    def _finish(self, ending: Ending) -> None: ...

    def on_start(self, step: int) -> None:
        self._step = step
        if not self._is_open:
            earlier = self._folder.events_of("tracker", tracker=self.name)
            run_id = self._attempt(self._open, earlier[-1]["id"] if earlier else None)
            self._is_open = run_id is not None
            if self._is_open and not earlier:
                self._folder.record(step, "tracker", f"The {self.name} run is {run_id}.", tracker=self.name, id=run_id)

    def plot(self, step: int, values: Metrics) -> None:
        self._step = step
        self._attempt(self._log, step, values)

    def on_end(self, result: TrainingResult) -> None:
        self._ending = "finished" if result.finished else "stopped"
        if scores := {f"eval_{name}": result.metrics[name] for name in _SCORES if result.metrics.get(name) is not None}:
            self.plot(self._step, scores)

    def close(self) -> None:
        if self._is_open:
            self._attempt(self._finish, self._ending)

    def _attempt(self, action: Callable[..., Any], *arguments: object) -> Any:
        if self._has_failed:
            return None
        try:
            return action(*arguments)
        except Exception as error:  # each client raises its own kinds, and none may end the run
            self._has_failed = True
            log.warning("Logging to %s has failed, and training goes on without it: %s", self.name, error)
            return None


class MLflow(Tracker):
    """Logs through a client of its own, so that a script's active MLflow run is left alone."""

    name = "mlflow"

    def _open(self, run_id: str | None) -> str:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = client = MlflowClient()
        if run_id is None:
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "upsnet")
            found = client.get_experiment_by_name(name)
            experiment = found.experiment_id if found else client.create_experiment(name)
            run_id = client.create_run(experiment, run_name=self._title).info.run_id
            client.log_batch(run_id, params=[Param(key, str(value)) for key, value in settings(self._config).items()])
        client.update_run(run_id, status="RUNNING")
        self._run_id = run_id
        return run_id

    def _log(self, step: int, values: Metrics) -> None:
        from mlflow.entities import Metric

        now = round(1000 * time.time())
        self._client.log_batch(self._run_id, metrics=[Metric(key, value, now, step) for key, value in values.items()])

    def _finish(self, ending: Ending) -> None:
        status = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}[ending]
        self._client.set_terminated(self._run_id, status)


class WeightsAndBiases(Tracker):
    name = "wandb"

    def _open(self, run_id: str | None) -> str:
        import wandb

        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "upsnet"),
            name=os.environ.get("WANDB_NAME", self._title),
            dir=os.environ.get("WANDB_DIR", self._folder.path),
            id=run_id,
            resume="allow" if run_id else None,
            config=settings(self._config),
            reinit="create_new",  # a script's own run stays the current one
            settings=wandb.Settings(console="off"),
        )
        self._run.define_metric("*", step_metric="step")  # its own count cannot go back after a rollback
        return str(self._run.id)

    def _log(self, step: int, values: Metrics) -> None:
        self._run.log({"step": step, **values})

    def _finish(self, ending: Ending) -> None:
        self._run.finish(exit_code=int(ending == "failed"))


TRACKERS: dict[str, Callable[[Config, RunFolder], Tracker]] = {"mlflow": MLflow, "wandb": WeightsAndBiases}


def check_trackers(names: Iterable[str]) -> None:
    for name in names:
        if importlib.util.find_spec(name) is None:
            raise InputError(f"`train.trackers` names {name}, which is not installed. Run `pip install {name}`.")
