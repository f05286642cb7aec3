"""The hook that scores the model during training, for the PQ curve, the best model and `train.patience`."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from upsnet.config import TestConfig
from upsnet.data.split import Split
from upsnet.evaluation.evaluate import validation_box_ap, validation_pq
from upsnet.inference.backends.pytorch import TorchBackend
from upsnet.inference.predictor import Predictor
from upsnet.training.guard import StepVerdict
from upsnet.training.hooks import Context, Hook
from upsnet.training.optimizer import fraction_done
from upsnet.training.standard_callbacks import FEWEST_FOR_A_PLATEAU, score_name, score_of
from upsnet.training.step import StepResult

log = logging.getLogger(__name__)

# What `train.validate_every=auto` means.
VALIDATIONS = 5  # evenly spread, the last at the end
BUDGET = 0.07  # for all of them, as a fraction of the training time
FEWEST_STEPS = 4  # between two
MOST_STEPS = 10_000  # between two
TRIAL_IMAGES = 2  # on each rank, to time


@contextmanager
def predictor_for(run: Context, activity: str, test: TestConfig | None = None) -> Iterator[Predictor]:
    """Lend the model that is being trained as a predictor, for a block.

    The final settings `test` are for the evaluation, which gives warnings, and is the last to see its images. Without
    them it uses the run's settings and gives none.
    """
    run.cluster.watchdog.note(activity, slow=True)
    model = run.state.model.eval()
    try:
        with run.scored_maps.serving(model.backbone, keeps_more=test is None):
            yield Predictor(TorchBackend(model), test or run.state.config.test, warns=test is not None)
    finally:
        model.train()


class Validation(Hook):
    """Scores the same images at intervals. Earlier scores come from the run's events, so they outlast a restart."""

    def __init__(self, run: Context, split: Split) -> None:
        super().__init__(run)
        self._split, self._every = split, run.state.config.train.validate_every
        self._names = ("box_ap",) if split.has_only_boxes else ("pq", "pq_things", "pq_stuff")

    def before_steps(self) -> None:
        """Make up for a validation that a stop or a crash prevented."""
        progress = self.run.state.progress
        due = self.run.state.should_continue and self._is_due(progress.seconds)
        if due and all(event["step"] != progress.step for event in self._history()):
            self._validate()

    def after_step(self, result: StepResult, verdict: StepVerdict) -> None:
        run = self.run
        if run.state.should_continue and self._is_due(
            seconds_before=run.state.progress.seconds - result.status.seconds
        ):
            # A crash in a long validation should cost no steps, and a best model needs some checkpoint to resume with.
            if run.saved_step != run.state.progress.step and (self._every != "auto" or run.saved_step is None):
                run.save_checkpoint()
            with run.stopwatch.paused():
                self._validate()

    def score_the_end(self, metrics: Mapping[str, Any]) -> None:
        """Add the finished model to the PQ curve, if there is one. `metrics` are its final scores, or empty."""
        if (history := self._history()) and history[-1]["step"] != self.run.state.progress.step:
            if metrics and history[-1]["images"] == len(self._split):
                self._report({name: metrics[name] for name in self._names}, len(self._split))
            else:
                self._validate()

    def _is_due(self, seconds_before: float) -> bool:
        config, progress = self.run.state.config.train, self.run.state.progress
        step = progress.step
        if step == 0 or self._every is None:
            return False
        if self._every != "auto":
            return step % self._every == 0
        if config.minutes is None and config.steps > VALIDATIONS * MOST_STEPS:
            return step % MOST_STEPS == 0
        if config.minutes is None:
            crossed = VALIDATIONS * step // config.steps > VALIDATIONS * (step - 1) // config.steps
            return crossed and config.steps >= VALIDATIONS * FEWEST_STEPS
        before, now = (fraction_done(config, step, seconds) for seconds in (seconds_before, progress.seconds))
        return int(VALIDATIONS * now) > int(VALIDATIONS * before) and step >= FEWEST_STEPS

    def _validate(self) -> None:
        with predictor_for(self.run, f"evaluating on {self._split.name}") as predictor:
            images = self._choose_images(predictor)
            self._report(self._scores(predictor, images), images)

    def _scores(self, predictor: Predictor, images: int) -> dict[str, float | None]:
        if self._split.has_only_boxes:
            return {"box_ap": validation_box_ap(predictor, self._split, self.run.cluster, images)}
        return dict(zip(self._names, validation_pq(predictor, self._split, self.run.cluster, images), strict=True))

    def _choose_images(self, predictor: Predictor) -> int:
        """Return how many images to score: all, or under `auto` as many as last time or as the budget allows."""
        state, cluster, total = self.run.state, self.run.cluster, len(self._split)
        trial = TRIAL_IMAGES * cluster.size
        if self._every != "auto" or total <= trial:
            return total
        if history := self._history():
            return min(total, history[-1]["images"])
        started = time.monotonic()
        self._scores(predictor, trial)
        seconds_an_image = cluster.broadcast(time.monotonic() - started) / trial
        config = state.config.train
        count = max(VALIDATIONS, 0 if config.minutes else config.steps / MOST_STEPS)
        seconds = BUDGET * state.progress.seconds / state.fraction_done
        fewest = max(trial, FEWEST_FOR_A_PLATEAU if config.patience else 0)
        return min(total, max(fewest, int((seconds / seconds_an_image - trial) / count)))

    def _report(self, named: Mapping[str, float | None], images: int) -> None:
        if named[self._names[0]] is None or not self.run.cluster.is_leader:
            return
        step, split = self.run.state.progress.step, self._split
        metrics = {name: value for name, value in named.items() if value is not None}
        where = split.name if images == len(split) else f"{images} of the {len(split)} images of {split.name}"
        log.info("Step %d has %s %.1f on %s.", step, score_name(metrics), score_of(metrics), where)
        self.run.callbacks.on_validation(step, metrics | {"images": images})

    def _history(self) -> list[dict[str, Any]]:
        return self.run.cluster.broadcast(
            self.run.folder.validations(self._split.identity) if self.run.cluster.is_leader else None
        )
