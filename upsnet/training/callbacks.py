"""The events that a run reports to its callbacks on the leader, and the result that it ends with."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from upsnet.errors import InputError

Metrics = dict[str, float]
PUBLIC_EVENTS = ("on_step", "on_validation", "on_end")


@dataclass(frozen=True)
class TrainingResult:
    """What `upsnet.train` returns."""

    folder: Path
    """The run's folder."""
    weights: Path
    """Its `model.safetensors`."""
    metrics: dict[str, Any] = field(repr=False)
    """What `eval/metrics.json` holds. It is empty if the model was not evaluated."""
    finished: bool = True
    """False if the run was stopped on request. Training again resumes it."""


class Callback:
    """The base of our own callbacks. If an event returns true, the run finishes at that step."""

    def on_start(self, step: int) -> bool | None:
        """Called when steps begin after `step`: at the start, on resuming, after a rollback or with other ranks."""

    def on_step(self, step: int, metrics: Metrics) -> bool | None:
        """Called with a step's means over its batch, its `lr`, its `seconds` and the `data_seconds` among them."""

    def on_means(self, step: int, metrics: Metrics) -> None:
        """Called with the means over the last `train.log_every` steps, and the last `lr`."""

    def on_validation(self, step: int, metrics: Metrics) -> bool | None:
        """Called with `pq`, `pq_things` and `pq_stuff` in percent, where defined, and the number of `images`."""

    def on_pause(self) -> None:
        """Called when the loop is left, for whatever reason."""

    def on_end(self, result: TrainingResult) -> None:
        """Called once the model and the report are written."""

    def close(self) -> None:
        """Called after the last event, also when the run has failed."""


class UserCallback(Callback):
    """Wraps a user's object that has some of the public events. Each call gets its own copy of the metrics."""

    def __init__(self, target: object) -> None:
        if isinstance(target, type) or not any(hasattr(target, event) for event in PUBLIC_EVENTS):
            raise InputError(f"`callbacks`: {target!r} is no object with a method among {', '.join(PUBLIC_EVENTS)}.")
        self._target = target

    def on_step(self, step: int, metrics: Metrics) -> bool:
        return self._call("on_step", step, dict(metrics))

    def on_validation(self, step: int, metrics: Metrics) -> bool:
        return self._call("on_validation", step, dict(metrics))

    def on_end(self, result: TrainingResult) -> None:
        self._call("on_end", result)

    def _call(self, event: str, *arguments: object) -> bool:
        return hasattr(self._target, event) and bool(getattr(self._target, event)(*arguments))


class Callbacks(Callback):
    """Gives each event to all members in order, and remembers whether one has asked to end the run."""

    def __init__(self, members: Sequence[Callback]) -> None:
        self.members, self.end_requested = list(members), False

    def on_start(self, step: int) -> None:
        self.end_requested = False
        self._note([member.on_start(step) for member in self.members])

    def on_step(self, step: int, metrics: Metrics) -> None:
        self._note([member.on_step(step, metrics) for member in self.members])

    def on_means(self, step: int, metrics: Metrics) -> None:
        for member in self.members:
            member.on_means(step, metrics)

    def on_validation(self, step: int, metrics: Metrics) -> None:
        self._note([member.on_validation(step, metrics) for member in self.members])

    def on_pause(self) -> None:
        for member in self.members:
            member.on_pause()

    def on_end(self, result: TrainingResult) -> None:
        for member in self.members:
            member.on_end(result)

    def close(self) -> None:
        with ExitStack() as all_of_them:
            while self.members:
                all_of_them.callback(self.members.pop().close)

    def _note(self, answers: list[bool | None]) -> None:
        self.end_requested |= any(answers)
