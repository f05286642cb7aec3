"""The learning rate, over a run that is measured in steps or in minutes."""

import math

from upsnet.config import TrainConfig

LONGEST_WARMUP = 0.1  # as a fraction of `train.minutes`
POLY_POWER = 0.9


def fraction_done(config: TrainConfig, step: int, seconds: float) -> float:
    return min(1.0, step / config.steps if config.minutes is None else seconds / (60 * config.minutes))


def never_decays(config: TrainConfig) -> bool:
    return config.schedule == "step" and all(step >= config.steps for step in config.decay_steps)


def learning_rate(config: TrainConfig, step: int, seconds: float) -> float:
    """The rate of the step that follows `step` steps and `seconds` of training."""
    done = fraction_done(config, step, seconds)
    warm = step / config.warmup_steps if config.warmup_steps else 1
    if config.minutes is not None:
        warm = max(warm, done / LONGEST_WARMUP)
    decay = {
        "step": 0.1 ** sum(done >= decay_step / config.steps for decay_step in config.decay_steps),
        "poly": (1 - done) ** POLY_POWER,
        "cosine": (1 + math.cos(math.pi * done)) / 2,
    }[config.schedule]
    return config.lr * min(1, 0.1 + 0.9 * warm) * decay


def backbone_warmth(config: TrainConfig, done: float) -> float:
    """The fraction of their rate that the pretrained weights have, once the fraction `done` of the run is over."""
    return min(1, max(0, done / config.backbone_delay - 1)) if config.backbone_delay else 1
