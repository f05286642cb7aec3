"""The events of a run, and their delivery."""

from collections.abc import Sequence
from contextlib import ExitStack

from upsnet.errors import InputError
from upsnet.training.result import TrainingResult

Metrics = dict[str, float]
PUBLIC_EVENTS = ("on_step", "on_validation", "on_end")


class Callback:
    """The base of our own callbacks. A true result from an event ends the run well."""

    def on_start(self, step: int) -> bool | None:
        """Steps begin after `step`: at the start, on resuming, after a rollback or with other ranks."""

    def on_step(self, step: int, metrics: Metrics) -> bool | None:
        """One step's means over its batch, its `lr`, its `seconds` and the `data_seconds` among them."""

    def on_means(self, step: int, metrics: Metrics) -> None:
        """The means over the last `train.log_every` steps, and the last `lr`."""

    def on_validation(self, step: int, metrics: Metrics) -> bool | None:
        """`pq`, and where there are such classes `pq_things` and `pq_stuff`, in percent, over so many `images`."""

    def on_pause(self) -> None:
        """Steps have ceased, for whatever reason."""

    def on_end(self, result: TrainingResult) -> None:
        """The model and the report are written."""

    def close(self) -> None:
        """No more events will come. Called after a failure too."""


class UserCallback(Callback):
    """Any object with some of the public events. Each call gets its own copy of the metrics."""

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
