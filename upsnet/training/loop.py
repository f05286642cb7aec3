"""The training loop. Every rank runs it, and takes the same turns because it decides only on numbers that all share."""

import signal
from collections.abc import Sequence

from upsnet.data.dataset.loader import Loader
from upsnet.training.bad_steps import count_unreadable, report_skipped
from upsnet.training.context import Context
from upsnet.training.guard import Verdict
from upsnet.training.rollback import roll_back
from upsnet.training.state import all_finite
from upsnet.training.step import Outcome, Pass, Status, exchange, run_passes


class Hook:
    """Something that every rank does around the steps. It may use collectives, and may raise to end the loop."""

    def __init__(self, run: Context) -> None:
        self.run = run

    def before_steps(self) -> None:
        """Called at the start, and again after each rollback."""

    def after_step(self, outcome: Outcome, verdict: Verdict) -> None:
        """Called once the step is counted."""

    def after_steps(self) -> None:
        """Called when training has ended well."""


class Loop:
    def __init__(self, run: Context, loader: Loader, hooks: Sequence[Hook]) -> None:
        self._run, self._state, self._loader, self._hooks = run, run.state, loader, hooks
        self._warming_up = True

    def train(self) -> None:
        """Take steps until the run is finished with sound weights, going back whenever it has diverged."""
        while True:
            for hook in self._hooks:
                hook.before_steps()
            self._run.stopwatch.lap()
            while self._state.goes_on:
                self._step()
            if not self._state.guard.diverged and self._ended_alive():
                break
            roll_back(self._run)
        for hook in self._hooks:
            hook.after_steps()

    def _step(self) -> None:
        state, progress = self._state, self._state.progress
        passes, outcome, verdict = self._attempt(progress.step)
        if outcome.status.callback_ends_run:  # news of the step before, which is thus the last
            progress.ended_early = True
            return
        if outcome.status.unreadable_images:
            count_unreadable(self._run, passes)
        if verdict.skips:
            report_skipped(self._run, passes, verdict)
        else:
            state.update(outcome.gradient_norm)
        state.guard.remember(verdict, progress.step, outcome.metrics["loss"])
        progress.step += 1
        progress.seconds += outcome.status.seconds
        for hook in self._hooks:
            hook.after_step(outcome, verdict)

    def _attempt(self, step: int) -> tuple[list[Pass], Outcome, Verdict]:
        """Work out a step's gradient and judge it, leaving the weights as they are."""
        state, cluster = self._state, self._run.cluster
        passes = run_passes(state, step, self._loader, cluster, warming_up=self._warming_up)
        self._warming_up = False
        outcome = exchange(state, passes, self._status(passes), cluster)
        loss, bad_proposals = outcome.metrics["loss"], outcome.metrics["non_finite_proposals"]
        return passes, outcome, state.guard.judge(loss, outcome.gradient_norm, bad_proposals)

    def _status(self, passes: list[Pass]) -> Status:
        run, leads, received = self._run, self._run.cluster.is_leader, self._run.requests.received
        return Status(
            seconds=run.stopwatch.lap() if leads else 0.0,
            data_seconds=sum(each.data_seconds for each in passes),
            unreadable_images=sum(len(each.problems) for each in passes),
            callback_ends_run=run.callbacks.end_requested,
            hosts_changed=run.cluster.hosts_changed,
            stop_file=leads and run.folder.stop.exists(),
            sigusr1=received == signal.SIGUSR1,
            sigterm=received == signal.SIGTERM,
            sigint=received == signal.SIGINT,
        )

    def _ended_alive(self) -> bool:
        """Whether the weights are sound. After bad last steps, a batch that was good before tells."""
        health = self._state.progress.health
        if health.last_good_step < 0 or not all_finite(self._state.tensors()):
            return False
        return health.bad_steps == 0 or self._attempt(health.last_good_step)[2] in (Verdict.GOOD, Verdict.OVERFLOW)
