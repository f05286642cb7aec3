"""Logging to MLflow and Weights & Biases. Each client's own environment variables say where to."""

import importlib.util
import logging
import os
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, Literal

from upsnet.config import Config
from upsnet.config.changes import settings
from upsnet.errors import InputError
from upsnet.training.callbacks.charts import Chart
from upsnet.training.callbacks.events import Metrics
from upsnet.training.folder import RunFolder
from upsnet.training.result import TrainingResult

log = logging.getLogger(__name__)
Ending = Literal["finished", "stopped", "failed"]
_SCORES = ("pq", "sq", "rq", "pq_things", "pq_stuff", "miou", "box_ap", "mask_ap")


class Tracker(Chart):
    """One of our runs is one of the tracker's, also when it is resumed. A failing tracker is reported and dropped."""

    name: str

    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._config, self._folder = config, folder
        self._title = folder.path.resolve().name
        self._is_open, self._has_failed, self._step = False, False, 0
        self._ending: Ending = "failed"

    @abstractmethod
    def _open(self, run_id: str | None) -> str:
        """Go on with the tracker's run, or create it with our settings. Returns its id."""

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
        except Exception as error:  # each client has its own, and none may cost a night's training
            self._has_failed = True
            log.warning("Logging to %s has failed, and training goes on without it: %s", self.name, error)
            return None


class MLflow(Tracker):
    """It uses a client of its own, so a script's active MLflow run is left alone."""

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
