"""Training on each sample several times, so that a frozen backbone need run only on the first.

With `train.sample_reuse=k`, every k-th step takes new samples. Each step between repeats the samples of an earlier one
in the same places, and so on the same ranks. Which step that is follows from the step's number alone.

Where a teacher has unlabelled images, every other sample is one of them.
"""

import random
from dataclasses import dataclass, replace

from upsnet.config import Config, TrainConfig
from upsnet.data.dataset.samples import TrainingSamples
from upsnet.data.split import Split
from upsnet.structures.batch import Sample

_WINDOW_SAMPLES = 96  # how many new samples come between a sample's first use and its last


@dataclass(frozen=True)
class Reuse:
    config: TrainConfig

    @property
    def _window(self) -> int:
        """`_WINDOW_SAMPLES`, counted in steps that take new samples."""
        return max(1, _WINDOW_SAMPLES // self.config.batch_size)

    def source(self, number: int) -> int:
        """Return the sample of the plain stream that is trained on as `number`."""
        step, place = divmod(number, self.config.batch_size)
        newest, turn = divmod(step, self.config.sample_reuse)
        source = newest - turn * self._window // max(1, self.config.sample_reuse - 1)
        if source < 0:  # the run is younger than the window
            source = random.Random(step).randrange(newest + 1)
        return source * self.config.batch_size + place

    def oldest_source(self, number: int) -> int:
        """Return the lowest sample of the plain stream that is still needed from `number` on."""
        return (number // self.config.batch_size // self.config.sample_reuse - self._window) * self.config.batch_size


class ReusedSamples(TrainingSamples):
    """Each use of a sample has the same pixels, but draws other anchors, RoIs and instances."""

    def __init__(self, split: Split, config: Config, unlabelled: Split | None = None) -> None:
        super().__init__(split, config.data, config.train.seed, config.model)
        self._reuse = Reuse(config.train)
        self._unlabelled = TrainingSamples(unlabelled, config.data, self.seed, self.model) if unlabelled else None

    def name(self, number: int) -> str:
        return TrainingSamples.name(*self._stream_of(self._reuse.source(number)))

    def draw(self, number: int) -> tuple[Sample, list[str]]:
        source = self._reuse.source(number)
        sample, problems = TrainingSamples.draw(*self._stream_of(source))
        return replace(sample, target=replace(sample.target, seed=sample.target.seed ^ source ^ number)), problems

    def _stream_of(self, source: int) -> tuple[TrainingSamples, int]:
        """Return the plain stream that a sample comes from, and its number there."""
        return (self._unlabelled, source // 2) if self._unlabelled and source % 2 else (self, source)
