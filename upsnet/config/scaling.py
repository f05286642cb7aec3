"""Settings that follow another, so that overriding one key of a recipe leaves a sound recipe."""

from typing import Any

from upsnet.config.root import Config


def dependent_changes(old: Config, new: Config) -> dict[str, dict[str, Any]]:
    """For each key that changed from `old` to `new`, the values that others should take unless they are set too."""
    changes: dict[str, dict[str, Any]] = {}
    growth = new.train.batch_size / old.train.batch_size
    if growth != 1:
        # The same images seen, and the same noise in each update.
        changes["train.batch_size"] = {
            "train.lr": float(f"{old.train.lr * growth ** (1 if new.train.optimizer == 'sgd' else 0.5):.6g}"),
            "train.steps": max(1, round(old.train.steps / growth)),
            "train.warmup_steps": round(old.train.warmup_steps / growth),
        }
        if new.train.schedule == "step":
            changes["train.batch_size"]["train.decay_steps"] = _scaled(old.train.decay_steps, 1 / growth)
    if new.train.steps != old.train.steps and new.train.schedule == "step":
        changes["train.steps"] = {
            "train.decay_steps": _scaled(old.train.decay_steps, new.train.steps / old.train.steps)
        }
    if new.test.size != old.test.size:
        changes["test.size"] = {"test.max_size": max(1, round(old.test.max_size * new.test.size / old.test.size))}
    return changes


def _scaled(steps: tuple[int, ...], factor: float) -> list[int]:
    return [max(1, round(step * factor)) for step in steps]
