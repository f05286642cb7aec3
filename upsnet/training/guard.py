"""The guard decides which steps are skipped, how the loss scale moves, and when the run has diverged.

It sees only numbers that all ranks share, so they all decide alike.
"""

import math
from dataclasses import dataclass
from enum import Enum, auto

from upsnet.config import TrainConfig

MIN_SCALE, FIRST_SCALE, MAX_SCALE = 1.0, 2.0**10, 2.0**16
SCALE_GROWS_AFTER = 1000  # steps without overflow
MEAN_STEPS = 50  # the span of the loss's running mean


class StepVerdict(Enum):
    GOOD = auto()
    BLOWUP = auto()  # finite, but far above the usual loss: applied, and counted as bad
    OVERFLOW = auto()  # the loss scale was too high: skipped, and not counted as bad
    NON_FINITE = auto()  # skipped, and counted as bad

    @property
    def skips(self) -> bool:
        return self in (StepVerdict.OVERFLOW, StepVerdict.NON_FINITE)


@dataclass
class Health:
    """The guard's state, which checkpoints store."""

    bad_steps: int = 0  # minus the good ones, since `healthy_step`
    healthy_step: int = -1  # the weights after this many steps are the latest that proved sound
    last_good_step: int = -1
    good_steps: int = 0  # in the running mean
    mean_loss: float = 0.0
    lowest_mean_loss: float | None = None
    scale: float = FIRST_SCALE
    steps_at_scale: int = 0
    rollbacks: int = 0

    @property
    def lr_factor(self) -> float:
        return 0.5**self.rollbacks


class Guard:
    def __init__(self, config: TrainConfig, health: Health) -> None:
        self._config, self._health = config, health
        self._scales = config.precision == "float16" or config.compress_gradients

    @property
    def loss_scale(self) -> float:
        return self._health.scale if self._scales else 1.0

    @property
    def diverged(self) -> bool:
        return self._health.bad_steps >= self._config.max_bad_steps

    def judge(self, loss: float, gradient_norm: float, non_finite_proposals: float) -> StepVerdict:
        # The proposal operator drops non-finite boxes, which would leave a dying RPN with finite losses.
        if not math.isfinite(loss) or non_finite_proposals:
            return StepVerdict.NON_FINITE
        if not math.isfinite(gradient_norm):
            return StepVerdict.OVERFLOW if self.loss_scale > MIN_SCALE else StepVerdict.NON_FINITE
        usual = self._health.lowest_mean_loss
        return StepVerdict.BLOWUP if usual and loss > self._config.blowup_factor * usual else StepVerdict.GOOD

    def remember(self, verdict: StepVerdict, step: int, loss: float) -> None:
        """Update the health with the verdict on the weights after `step` steps."""
        health = self._health
        if verdict is StepVerdict.OVERFLOW:
            health.scale, health.steps_at_scale = health.scale / 2, 0
        elif verdict is StepVerdict.GOOD:
            health.bad_steps, health.last_good_step = max(0, health.bad_steps - 1), step
            if health.bad_steps == 0:
                health.healthy_step = step
            self._follow_loss(loss)
            health.steps_at_scale += 1
            if health.steps_at_scale == SCALE_GROWS_AFTER:
                health.scale, health.steps_at_scale = min(MAX_SCALE, 2 * health.scale), 0
        else:
            health.bad_steps += 1

    def _follow_loss(self, loss: float) -> None:
        health = self._health
        health.good_steps += 1
        health.mean_loss += (loss - health.mean_loss) / min(health.good_steps, MEAN_STEPS)
        health.lowest_mean_loss = min(health.mean_loss, health.lowest_mean_loss or math.inf)

    def likely_cause(self) -> str:
        """Explain to the user why the run may have diverged, and what to change."""
        config, causes = self._config, []
        if self._health.last_good_step < 0:
            causes.append(
                "No step has ever been good, so the starting weights or the data are at fault and not the rate: "
                "check `train.init_from` and `model.backbone.weights`, and run `upsnet check-data`."
            )
        else:
            causes.append(
                f"The likely cause is too high a rate for {config.batch_size} images a step: "
                f"lower `train.lr` from {config.lr:g} to under {config.lr * self._health.lr_factor:g}, "
                "raise `train.warmup_steps` or set `train.clip_norm`."
            )
        if config.precision == "float16":
            causes.append(
                f"Float16 may also be too narrow (the loss scale is {self.loss_scale:g}, and its floor "
                f"{MIN_SCALE:g}): try `train.precision=bfloat16`."
            )
        return " ".join(causes)
