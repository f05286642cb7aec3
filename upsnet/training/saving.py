"""The hook that decides when a checkpoint is due."""

import time

from upsnet.training.guard import Verdict
from upsnet.training.loop import Hook
from upsnet.training.step import Outcome


class Saving(Hook):
    def after_step(self, outcome: Outcome, verdict: Verdict) -> None:
        run, config = self.run, self.run.state.config.train
        age_after_next_step = time.monotonic() - run.saved_at + 2 * outcome.status.seconds
        by_the_clock = age_after_next_step >= 60 * config.checkpoint_minutes
        if run.state.goes_on and (run.state.progress.step % config.checkpoint_every == 0 or by_the_clock):
            run.save_checkpoint()

    def after_steps(self) -> None:
        self.run.save_checkpoint()
