"""The hooks that leave the loop before its end: on request, or because an elastic job's hosts have changed."""

from signal import Signals
from typing import NoReturn

from upsnet.distributed.failure import RankLost
from upsnet.errors import UpsnetError
from upsnet.training.guard import Verdict
from upsnet.training.loop import Hook
from upsnet.training.requests import Interrupted
from upsnet.training.step import Outcome


class Stopped(Exception):
    """The run was asked to save and end, and has saved."""


class Stopping(Hook):
    def after_step(self, outcome: Outcome, verdict: Verdict) -> None:
        status = outcome.status
        asked = {
            "SIGUSR1": status.sigusr1,
            "SIGTERM": status.sigterm,
            "SIGINT": status.sigint,
            "STOP": status.stop_file,
        }
        if self.run.state.goes_on and any(asked.values()):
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
    def after_step(self, outcome: Outcome, verdict: Verdict) -> None:
        if self.run.state.goes_on and outcome.status.hosts_changed:
            raise RankLost
