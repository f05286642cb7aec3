"""A run's curves in TensorBoard, MLflow and Weights & Biases."""

import importlib.util
import io
import logging
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Literal

from upsnet.config import Config
from upsnet.config.root import settings
from upsnet.errors import InputError
from upsnet.training.callbacks import Callback, Metrics, TrainingResult
from upsnet.training.folder import RunFolder
from upsnet.training.logs import LogFile

log = logging.getLogger(__name__)
Ending = Literal["finished", "stopped", "failed"]
CLOSE_SECONDS = 60  # that the end of a run waits for a tracker
_SCORES = ("pq", "sq", "rq", "pq_things", "pq_stuff", "miou", "box_ap", "mask_ap")


class Chart(Callback, ABC):
    """Draws the means of the metrics, and each validation's PQ as `val_pq`, over the steps."""

    @abstractmethod
    def plot(self, step: int, values: Metrics) -> None:
        """Add one point to each named curve."""

    def on_means(self, step: int, metrics: Metrics) -> None:
        self.plot(step, metrics)

    def on_validation(self, step: int, metrics: Metrics) -> None:
        self.plot(step, {f"val_{name}": value for name, value in metrics.items() if name in _SCORES})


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

    A resumed run continues the same tracker run. Every call to the client is made by a thread, in order, so that a
    slow server holds up no step. A tracker that fails is reported and dropped.
    """

    name: str

    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._config, self._folder = config, folder
        self._title = folder.path.resolve().name
        self._is_abandoned, self._step = False, 0
        earlier = folder.events_of("tracker", tracker=self.name)
        self._id: str | None = earlier[-1]["id"] if earlier else None
        self._is_recorded = bool(earlier)
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # None ends the thread
        self._thread = threading.Thread(target=self._make_calls, name=self.name, daemon=True)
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
        if self._thread.ident is None:
            self._thread.start()

    def on_step(self, step: int, metrics: Metrics) -> None:
        self._record_id()

    def plot(self, step: int, values: Metrics) -> None:
        self._step = step
        self._calls.put(partial(self._log, step, dict(values)))

    def on_end(self, result: TrainingResult) -> None:
        self._ending = "finished" if result.finished else "stopped"
        if scores := {f"eval_{name}": result.metrics[name] for name in _SCORES if result.metrics.get(name) is not None}:
            self.plot(self._step, scores)

    def close(self) -> None:
        if self._thread.ident is None:
            return
        self._calls.put(partial(self._finish, self._ending))
        self._calls.put(None)
        self._thread.join(CLOSE_SECONDS)
        if self._thread.is_alive():
            self._is_abandoned = True
            log.warning("%s has not answered in %d s, so its curves are incomplete.", self.name, CLOSE_SECONDS)
        self._record_id()

    def _record_id(self) -> None:
        """Store the tracker run's id once it is known. Only the main thread writes to the run's folder."""
        if self._id and not self._is_recorded:
            self._is_recorded, message = True, f"The {self.name} run is {self._id}."
            self._folder.record(self._step, "tracker", message, tracker=self.name, id=self._id)

    def _make_calls(self) -> None:
        try:
            self._id = self._open(self._id)
            while (call := self._calls.get()) and not self._is_abandoned:
                call()
        except Exception as error:  # each client raises its own kinds, and none may end the run
            if not self._is_abandoned:
                log.warning("Logging to %s has failed, and training goes on without it: %s", self.name, error)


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
