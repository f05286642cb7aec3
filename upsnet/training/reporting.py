"""The hook that turns steps into events for the callbacks."""

from upsnet.training.guard import Verdict
from upsnet.training.loop import Hook
from upsnet.training.step import Outcome


class Reporting(Hook):
    """Reports each step, and every `train.log_every` steps their means. Non-finite steps are left out of both."""

    def before_steps(self) -> None:
        self._lr = self.run.state.lr
        self.run.cluster.watchdog.note("opening the logs", slow=True)
        self.run.callbacks.on_start(self.run.state.progress.step)

    def after_step(self, outcome: Outcome, verdict: Verdict) -> None:
        state, callbacks, metrics = self.run.state, self.run.callbacks, outcome.metrics
        self._lr, step = metrics["lr"], state.progress.step
        self.run.cluster.watchdog.note(f"calling the callbacks after step {step}", slow=True)
        if verdict is not Verdict.NON_FINITE:
            state.progress.add_metrics({name: metrics[name] for name in state.metric_names})
            data_seconds = outcome.status.data_seconds / self.run.cluster.size
            callbacks.on_step(step, metrics | {"seconds": outcome.status.seconds, "data_seconds": data_seconds})
        if step % state.config.train.log_every == 0:
            self._report_means()

    def after_steps(self) -> None:
        self._report_means()

    def _report_means(self) -> None:
        progress = self.run.state.progress
        if means := progress.take_means():
            self.run.callbacks.on_means(progress.step, {"lr": self._lr, **means})
