"""`upsnet.train`, the start of every run. Torch is imported only once the settings have been checked."""

import os
import signal
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from upsnet.allocator import keep_freed_memory
from upsnet.config import Overrides, load_config
from upsnet.config.loading import given_keys, users_keys
from upsnet.console import reporting
from upsnet.distributed.launcher import Launcher
from upsnet.training.callbacks import TrainingResult, UserCallback
from upsnet.training.logs import TrainLog
from upsnet.training.signals import SIGUSR1, Interrupted, StopRequests

MEMORY_ADVICE = (
    "Lower `train.images_per_pass` (the batch stays the same), `data.sizes` or `test.size`, "
    "or set `train.precision=bfloat16`; then run again to resume."
)


def train(cfg: str | os.PathLike[str], overrides: Overrides = (), callbacks: Iterable[object] = ()) -> TrainingResult:
    """Train an experiment, or resume its run, on as many ranks as the launcher started.

    `cfg` is an experiment's file or name. `overrides` is a list of `key=value`, or a mapping of dotted keys. Each
    callback has any of `on_step(step, metrics)`, `on_validation(step, metrics)` and `on_end(result)`; returning true
    from the first two ends the run well. Failures are raised, and the process is left as it was.
    """
    try:
        with reporting():
            return run_experiment(cfg, overrides, callbacks, owns_process=False)
    except Interrupted as interrupted:
        if interrupted.signal is signal.SIGINT:  # which a sweep's `except Exception` must not catch
            raise KeyboardInterrupt(str(interrupted)) from None
        raise


def run_experiment(
    cfg: str | os.PathLike[str], overrides: Overrides, callbacks: Iterable[object], *, owns_process: bool
) -> TrainingResult:
    """Do the work of `train`, for a script or for the command.

    The command sets `owns_process`, which allows tuning the allocator, and ending the process if a rank hangs or the
    job fails.
    """
    user_callbacks, requests = [UserCallback(callback) for callback in callbacks], StopRequests()
    config = cache(lambda: load_config(Path(cfg), overrides))
    with requests.listening(SIGUSR1), TrainLog(MEMORY_ADVICE).attached() as train_log:
        if Launcher.detect().alone:  # several ranks meet first, so that one speaks for all
            config()
        from upsnet.distributed.job import join
        from upsnet.training.fine_tuning import CARRIED_KEYS
        from upsnet.training.run import run

        with join(memory_advice=MEMORY_ADVICE, owns_process=owns_process) as cluster:
            if owns_process and cluster.device.type == "cpu":
                keep_freed_memory()
            settings, given = config(), given_keys(Path(cfg), overrides)
            if settings.train.init_from:  # the model knows its data better than a shipped recipe does
                given -= set(CARRIED_KEYS) - users_keys(Path(cfg), overrides)
            return run(settings, given, cluster, user_callbacks, requests, train_log)
