"""What every rank does between steps: report, save, and stop when asked. Validation has a module of its own."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from signal import Signals
from typing import NoReturn

from upsnet.data.split import Split
from upsnet.data.unlabelled import Unlabelled
from upsnet.distributed.cluster import Cluster
from upsnet.distributed.failure import RankLost
from upsnet.errors import UpsnetError
from upsnet.training.callbacks import Callbacks
from upsnet.training.folder import RunFolder
from upsnet.training.guard import StepVerdict
from upsnet.training.scored_maps import ScoredMaps
from upsnet.training.signals import Interrupted, StopRequests
from upsnet.training.state import TrainingState
from upsnet.training.step import StepResult


class Stopwatch:
    """Measures training time, without start-up and validation."""

    def __init__(self) -> None:
        self._lap_began = time.monotonic()

    def lap(self) -> float:
        """Return the seconds since the last call."""
        began, self._lap_began = self._lap_began, time.monotonic()
        return self._lap_began - began

    @contextmanager
    def paused(self) -> Iterator[None]:
        paused_at = time.monotonic()
        yield
        self._lap_began += time.monotonic() - paused_at


@dataclass
class Context:
    """The parts of a run that the loop and its hooks share."""

    state: TrainingState
    cluster: Cluster
    train: Split
    val: Split | None
    tuning: Split  # the images that thresholds may be tuned on
    requests: StopRequests
    callbacks: Callbacks  # only the leader has any
    leaders_folder: RunFolder | None
    unlabelled: Unlabelled | None = None
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    scored_maps: ScoredMaps = field(default_factory=ScoredMaps)
    saved_at: float = field(default_factory=time.monotonic)
    saved_step: int | None = None

    @property
    def folder(self) -> RunFolder:
        assert self.leaders_folder, "only the leader has the folder"
        return self.leaders_folder

    def save_checkpoint(self) -> bool:
        """Save a checkpoint on the leader, and return whether that worked. The other ranks get False."""
        self.saved_at, self.saved_step = time.monotonic(), self.state.progress.step
        if not self.cluster.is_leader:
            return False
        self.cluster.watchdog.note("saving a checkpoint", slow=True)
        return self.folder.save_checkpoint(self.state)


class Hook:
    """Something that every rank does around the steps. It may use collectives, and may raise to end the loop."""

    def __init__(self, run: Context) -> None:
        self.run = run

    def before_steps(self) -> None:
        """Called at the start, and again after each rollback."""

    def after_step(self, result: StepResult, verdict: StepVerdict) -> None:
        """Called once the step is counted."""

    def after_steps(self) -> None:
        """Called when training has finished."""


class Reporting(Hook):
    """Gives the callbacks each step, and every `train.log_every` steps the means. Non-finite steps are left out."""

    def before_steps(self) -> None:
        self._lr = self.run.state.lr
        self.run.cluster.watchdog.note("opening the logs", slow=True)
        self.run.callbacks.on_start(self.run.state.progress.step)

    def after_step(self, result: StepResult, verdict: StepVerdict) -> None:
        state, callbacks, metrics = self.run.state, self.run.callbacks, result.metrics
        self._lr, step = metrics["lr"], state.progress.step
        self.run.cluster.watchdog.note(f"calling the callbacks after step {step}", slow=True)
        if verdict is not StepVerdict.NON_FINITE:
            state.progress.add_metrics({name: metrics[name] for name in state.metric_names})
            data_seconds = result.status.data_seconds / self.run.cluster.size
            callbacks.on_step(step, metrics | {"seconds": result.status.seconds, "data_seconds": data_seconds})
        if step % state.config.train.log_every == 0:
            self._report_means()

    def after_steps(self) -> None:
        self._report_means()

    def _report_means(self) -> None:
        progress = self.run.state.progress
        if means := progress.take_means():
            self.run.callbacks.on_means(progress.step, {"lr": self._lr, **means})


class Saving(Hook):
    """Saves a checkpoint when one is due by the step or by the clock, and at the end."""

    def after_step(self, result: StepResult, verdict: StepVerdict) -> None:
        run, config = self.run, self.run.state.config.train
        age_after_next_step = time.monotonic() - run.saved_at + 2 * result.status.seconds
        by_the_clock = age_after_next_step >= 60 * config.checkpoint_minutes
        if run.state.should_continue and (run.state.progress.step % config.checkpoint_every == 0 or by_the_clock):
            run.save_checkpoint()

    def after_steps(self) -> None:
        self.run.save_checkpoint()


class Stopped(Exception):
    """The run was asked to stop, and has saved a checkpoint."""


class Stopping(Hook):
    """Saves and leaves the loop when any rank has had a signal, or the leader has seen a `STOP` file."""

    def after_step(self, result: StepResult, verdict: StepVerdict) -> None:
        status = result.status
        asked = {
            "SIGUSR1": status.sigusr1,
            "SIGTERM": status.sigterm,
            "SIGINT": status.sigint,
            "STOP": status.stop_file,
        }
        if self.run.state.should_continue and any(asked.values()):
            self._stop(next(name for name, ranks in asked.items() if ranks))

    def after_steps(self) -> None:
        """Honour a signal that came during the last step, before the evaluation begins."""
        received = self.run.cluster.allgather(self.run.requests.received)
        if number := next((each for each in received if each in (Signals.SIGTERM, Signals.SIGINT)), None):
            raise Interrupted(f"Stopped by {number.name} after the last step. Run the same command to finish.", number)

    def _stop(self, asked_by: str) -> NoReturn:
        run, step = self.run, self.run.state.progress.step
        saved = run.cluster.broadcast(run.save_checkpoint())
        message = f"Stopped by {asked_by} after step {step}, which is {'saved' if saved else 'NOT saved'}."
        if run.cluster.is_leader:
            run.folder.stop.unlink(missing_ok=True)
            run.folder.record(step, "stopped", message)
        run.cluster.barrier()
        message += " Run the same command to resume."
        if not saved:
            raise UpsnetError(message)
        raise Stopped(message) if asked_by in ("STOP", "SIGUSR1") else Interrupted(message, Signals[asked_by])


class Resizing(Hook):
    """Leaves the loop when an elastic job's hosts have changed, so that the ranks can meet anew."""

    def after_step(self, result: StepResult, verdict: StepVerdict) -> None:
        if self.run.state.should_continue and result.status.hosts_changed:
            raise RankLost
