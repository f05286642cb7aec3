"""The progress bar, and the log's lines on loss, speed and the time left."""

import logging
import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import timedelta

from upsnet.console import draws_bars, progress
from upsnet.training.callbacks.charts import Chart
from upsnet.training.callbacks.events import Callback, Metrics
from upsnet.training.state import TrainingState

log = logging.getLogger(__name__)
LONGEST_SILENCE_SECONDS = 60


class ProgressLog(Callback):
    """The speed that it works out for each line also goes to `charts`."""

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
