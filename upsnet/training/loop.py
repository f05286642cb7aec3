"""The training loop. Every rank runs it, and takes the same turns because it decides only on numbers that all share."""

import logging
import math
import signal
import time
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import NoReturn

from upsnet.data.loader import Loader
from upsnet.data.splits import Split
from upsnet.errors import DivergedError, InputError, UpsnetError
from upsnet.training.bad_steps import report_skipped
from upsnet.training.cluster import Cluster
from upsnet.training.folder import RunFolder
from upsnet.training.guard import Verdict
from upsnet.training.logs import MetricsLog, metrics_log
from upsnet.training.pulse import RankLost
from upsnet.training.results import validate
from upsnet.training.signals import SIGNALS, Interrupted, Stopped, StopRequests
from upsnet.training.state import TrainingState, all_finite
from upsnet.training.step import Outcome, exchange, run_passes

log = logging.getLogger(__name__)


@dataclass
class Loop:
    state: TrainingState
    train: Split
    val: Split | None
    loader: Loader
    cluster: Cluster
    stop: StopRequests
    folder: RunFolder | None  # on rank 0
    _clock: float = field(default_factory=time.monotonic)  # up to when training time has been counted
    _saved_at: float = field(default_factory=time.monotonic)

    def run(self) -> None:
        while True:
            with metrics_log(self.folder, self.state) if self.folder else nullcontext() as metrics:
                self._clock = time.monotonic()
                while self.state.share_done < 1 and not self.state.guard.diverged:
                    outcome = self._step(metrics)
                    self._between_steps(outcome, metrics)
            if not self.state.guard.diverged and self._ended_alive():
                break
            self._roll_back()
        self._save()

    def _step(self, metrics: MetricsLog | None) -> Outcome:
        state, progress, lr = self.state, self.state.progress, self.state.lr
        outcome, verdict = self._attempt(progress.step)
        if outcome.news["problems"]:
            self._count_unreadable(outcome.problems)
        if verdict.skips:
            report_skipped(state, outcome, verdict, self.cluster, self.folder)
        else:
            state.update(outcome.gradient_norm)
        state.guard.remember(verdict, progress.step, outcome.loss)
        progress.step += 1
        progress.seconds += outcome.news["seconds"]

        if verdict is not Verdict.NON_FINITE:
            progress.add_metrics(outcome.metrics)
        if metrics:
            metrics.follow(outcome.loss, lr, outcome.news["data_seconds"] / self.cluster.size)
        if state.log_is_due and (means := progress.take_means()) and metrics:
            metrics.write(dict(zip(outcome.passes[0].metrics, means, strict=False)), lr)
        return outcome

    def _attempt(self, step: int) -> tuple[Outcome, Verdict]:
        """Work out a step's gradient and judge it, leaving the weights as they are."""
        outcome = run_passes(self.state, step, self.loader, self.cluster)
        exchange(self.state, outcome, self._news(outcome), self.cluster)
        return outcome, self.state.guard.judge(outcome.loss, outcome.gradient_norm, outcome.non_finite_proposals)

    def _news(self, outcome: Outcome) -> dict[str, float]:
        """What this rank has to tell the others."""
        before, self._clock = self._clock, time.monotonic()
        return {
            "seconds": self._clock - before if self.cluster.rank == 0 else 0,
            "data_seconds": outcome.data_seconds,
            "problems": len(outcome.problems),
            "hosts_changed": self.cluster.hosts_changed,
            "STOP": self.folder is not None and self.folder.stop.exists(),
            **{number.name: self.stop.received == number for number in SIGNALS},
        }

    def _between_steps(self, outcome: Outcome, metrics: MetricsLog | None) -> None:
        config, step = self.state.config.train, self.state.progress.step
        if self.state.guard.diverged or self.state.share_done == 1:
            return
        if asked := [name for name in (*(number.name for number in SIGNALS), "STOP") if outcome.news[name]]:
            self._stop(asked[0])
        validates = config.validate_every and step % config.validate_every == 0
        after_next_step = time.monotonic() - self._saved_at + 2 * outcome.news["seconds"]
        if validates or step % config.checkpoint_every == 0 or after_next_step >= 60 * config.checkpoint_minutes:
            self._save()
        if validates and self.val is not None and self.val.labelled:
            started = time.monotonic()
            pq = validate(self.state, self.val, self.cluster, self.folder)
            if metrics and pq is not None:
                metrics.plot({"val_pq": pq})
            self._clock += time.monotonic() - started
        if outcome.news["hosts_changed"]:
            raise RankLost

    def _save(self) -> bool:
        if self.folder is None:
            return False
        self.cluster.watchdog.note("saving a checkpoint", slow=True)
        self._saved_at = time.monotonic()
        self.folder.metrics.sync()  # so that not even a power cut leaves a checkpoint ahead of its metrics
        return self.folder.checkpoints.save(self.state)

    def _stop(self, asked_by: str) -> NoReturn:
        step, saved = self.state.progress.step, self._save()
        message = f"Stopped by {asked_by} after step {step}, " + ("which is saved." if saved else "which is NOT saved.")
        if self.folder:
            self.folder.stop.unlink(missing_ok=True)
            self.folder.record(step, "stopped", message)
        message, saved = self.cluster.from_first((f"{message} Run the same command to resume.", saved))
        if not saved:
            raise UpsnetError(message)
        raise Stopped(message) if asked_by in ("STOP", "SIGUSR1") else Interrupted(message, signal.Signals[asked_by])

    def _count_unreadable(self, own: list[str]) -> None:
        progress, share = self.state.progress, self.state.config.data.max_unreadable
        met = dict.fromkeys(problem for problems in self.cluster.allgather(own) for problem in problems)
        new = [problem for problem in met if problem not in progress.unreadable]
        count = len(progress.unreadable) + len(new)
        if count > math.ceil(share * len(self.train)):
            progress.unreadable = []  # they may be mended by the time the run resumes
            self.cluster.from_first(self._save())
            raise InputError(
                f"{count} of the {len(self.train)} training images are unreadable, over `data.max_unreadable`={share}. "
                f"`upsnet check-data` lists them all; mend them and run again to resume. The latest: {[*met][-1]}"
            )
        progress.unreadable += new
        if self.folder is None:
            return
        for problem in new:
            log.warning("Skipping an unreadable image (%d so far): %s", count, problem)
            self.folder.record(progress.step + 1, "unreadable_image", problem)

    def _ended_alive(self) -> bool:
        """Bad last steps may be the fault of their images, or of dead weights. A batch that was good before tells."""
        health = self.state.progress.health
        if health.last_good_step < 0 or not all_finite(self.state.tensors()):
            return False
        return health.trouble == 0 or self._attempt(health.last_good_step)[1] in (Verdict.GOOD, Verdict.OVERFLOW)

    def _roll_back(self) -> None:
        state, failed = self.state, self.state.progress
        finding = f"By step {failed.step} the loss or its gradient had become non-finite, or had blown up"
        if failed.health.rollbacks >= state.config.train.max_rollbacks:
            self.cluster.allgather(None)  # rank 0 may still be writing
            tries = f"after {failed.health.rollbacks} rollbacks (`train.max_rollbacks`)"
            raise DivergedError(f"Training has diverged. {finding}, {tries}. {state.guard.likely_cause()}")
        self.cluster.watchdog.note("going back to a healthy checkpoint", slow=True)
        if self.folder:
            self._restore_healthy(self.folder)
            rate = state.config.train.lr * state.progress.health.lr_factor
            message = f"{finding}. Going back to step {state.progress.step}, at a peak rate of {rate:g}."
            log.warning("%s", message)
            self.folder.record(failed.step, "rollback", message)
        state.share(self.cluster)

    def _restore_healthy(self, folder: RunFolder) -> None:
        state, failed = self.state, self.state.progress
        if checkpoint := folder.checkpoints.newest(up_to_step=failed.health.healthy_step):
            state.restore(checkpoint.tensors, checkpoint.progress)
        else:
            state.start_afresh()
        progress = state.progress
        progress.seconds = failed.seconds  # a time budget is not refunded
        progress.health.rollbacks, progress.health.scale = failed.health.rollbacks + 1, failed.health.scale
        progress.health.trouble, progress.health.healthy_step = 0, progress.step
        folder.checkpoints.discard_after(progress.step)
        folder.rewind(progress.step)
        if checkpoint:
            self._save()
