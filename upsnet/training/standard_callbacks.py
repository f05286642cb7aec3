"""The callbacks that every run has: the metrics file, the progress log, the best model and patience."""

import logging
import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import timedelta
from itertools import takewhile
from typing import Any

from upsnet.console import draws_bars, progress
from upsnet.storage.ownership import set_aside
from upsnet.training.callbacks import Callback, Metrics
from upsnet.training.folder import RunFolder
from upsnet.training.state import TrainingState
from upsnet.training.trackers import TRACKERS, Chart, TensorBoard

log = logging.getLogger(__name__)
LONGEST_SILENCE_SECONDS = 60
FEWEST_FOR_A_PLATEAU = 50  # validation images; with fewer, a PQ that does not rise says little


def pq_noise(images: int) -> float:
    """Return the difference in PQ that may be chance: two standard errors, if it varies by 12.5 from image to image."""
    return 25 / math.sqrt(images)


def score_of(validation: Metrics) -> float:
    """Return the figure that a validation is judged by: PQ, or box AP where the things have no masks."""
    return validation["pq" if "pq" in validation else "box_ap"]


def score_name(validation: Metrics) -> str:
    return "PQ" if "pq" in validation else "box AP"


def standard_callbacks(state: TrainingState, folder: RunFolder) -> list[Callback]:
    """Return a run's own callbacks, in the order in which they must be called."""
    board = TensorBoard(folder.path / "tensorboard")
    trackers = [TRACKERS[name](state.config, folder) for name in state.config.train.trackers]
    return [
        MetricsFile(folder),
        board,
        ProgressLog(state, charts=[board, *trackers]),
        BestModel(state, folder),
        Patience(state, folder),
        *trackers,
    ]


class MetricsFile(Callback):
    """Writes `metrics.jsonl`. Timings stay out of it, so it is the same for every run of a recipe."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def on_means(self, step: int, metrics: Metrics) -> None:
        self._folder.metrics.append({"step": step, **metrics})


class ProgressLog(Callback):
    """Draws the progress bar, and logs the loss, the speed and the time left. The speed also goes to `charts`."""

    def __init__(self, state: TrainingState, charts: Sequence[Chart]) -> None:
        self._state, self._charts, self._display = state, charts, ExitStack()
        config = state.config.train
        self._length = config.steps if config.minutes is None else math.ceil(60 * config.minutes)
        self._title = "Training" if config.minutes is None else "Training, in seconds"

    def on_start(self, step: int) -> None:
        self.on_pause()
        # Where no bar can be drawn, the lines of the log stand in for it.
        bar = progress(self._length, self._title, completed=self._position(), visible=draws_bars())
        self._bar = self._display.enter_context(bar)
        self._started_at, self._started_from = time.monotonic(), self._state.fraction_done
        self._begin_interval()

    def on_step(self, step: int, metrics: Metrics) -> None:
        self._steps += 1
        self._seconds += metrics["seconds"]
        self._data_seconds += metrics["data_seconds"]
        self._bar.update(self._position(), f"loss {metrics['loss']:.3f}")
        if time.monotonic() - self._said_at > LONGEST_SILENCE_SECONDS and step % self._state.config.train.log_every:
            self._say(step, metrics)

    def on_means(self, step: int, metrics: Metrics) -> None:
        if self._steps:
            self._say(step, metrics)

    def on_pause(self) -> None:
        self._display.close()

    def _position(self) -> int:
        return round(self._state.fraction_done * self._length)

    def _begin_interval(self) -> None:
        self._said_at, self._steps, self._seconds, self._data_seconds = time.monotonic(), 0, 0.0, 0.0

    def _say(self, step: int, metrics: Metrics) -> None:
        done, seconds = self._state.fraction_done, self._seconds
        speed, waiting = self._steps * self._state.config.train.batch_size / seconds, self._data_seconds / seconds
        pace = (time.monotonic() - self._started_at) / (done - self._started_from)
        left = timedelta(seconds=round(pace * (1 - done)))
        line = "step %d (%.0f%%)  loss %.4f  lr %.3g  %.2f images/s  waiting for data %.0f%%  ETA %s"
        log.info(line, step, 100 * done, metrics["loss"], metrics["lr"], speed, 100 * waiting, left)
        for chart in self._charts:
            chart.plot(step, {"images_per_second": speed, "data_wait": waiting})
        self._begin_interval()


class BestModel(Callback):
    """Records each validation among the run's events, and keeps the best as `best.safetensors`.

    More training usually helps, so the best is the newest model that no earlier one beats by more than noise.
    """

    def __init__(self, state: TrainingState, folder: RunFolder) -> None:
        self._state, self._folder = state, folder

    def on_validation(self, step: int, metrics: Metrics) -> None:
        folder, data, score = self._folder, self._state.data.val, score_of(metrics)
        newest_first = reversed(folder.validations(data))
        rivals = [*takewhile(lambda event: event["images"] == metrics["images"], newest_first)]
        if not folder.best.exists() or all(score > score_of(event) - pq_noise(event["images"]) for event in rivals):
            if not rivals and folder.best.exists():
                log.info("The best model on other images is kept as %s", set_aside(folder.best))
            try:
                folder.save_best(self._state)
            except OSError as error:
                log.warning("%s could not be written (%s), so this validation does not count.", folder.best, error)
                return
            log.info("No earlier model is clearly better, so this one is kept as %s", folder.best)
        folder.record(step, "validation", f"{score_name(metrics)} {score:.2f}", **metrics, data=data)


class Patience(Callback):
    """Ends the run after `train.patience` validations without a higher PQ. It comes after `BestModel`.

    On few images, each of them must be lower by more than noise.
    """

    def __init__(self, state: TrainingState, folder: RunFolder) -> None:
        self._state, self._folder = state, folder

    def on_start(self, step: int) -> bool:
        return self._has_run_out(step)

    def on_validation(self, step: int, metrics: Metrics) -> bool:
        return self._has_run_out(step)

    def _has_run_out(self, step: int) -> bool:
        patience = self._state.config.train.patience
        history: list[dict[str, Any]] = []
        for event in self._folder.validations(self._state.data.val):
            if event["step"] <= step:  # after a crash or a rollback, a step's new score replaces those from there on
                history = [*(earlier for earlier in history if earlier["step"] < event["step"]), event]
        if not patience or not history or not self._state.should_continue:
            return False
        best = max(history, key=score_of)
        if len(history) - 1 - history.index(best) < patience:
            return False
        images, recent = history[-1]["images"], max(map(score_of, history[-patience:]))
        name = score_name(best)
        if images < FEWEST_FOR_A_PLATEAU and recent > score_of(best) - pq_noise(images):
            log.info("%s has not risen, but on %d images that may be chance, so the run goes on.", name, images)
            return False
        line = "%s has not risen since step %d, so the run ends here (`train.patience`=%d)."
        log.info(line, name, best["step"], patience)
        return True
