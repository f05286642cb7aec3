"""`upsnet.evaluate`: score a weights file, and report on it."""

import os
from pathlib import Path
from typing import Any

from upsnet.config import Overrides
from upsnet.console import reporting
from upsnet.errors import remedies
from upsnet.evaluation import MEMORY_ADVICE
from upsnet.evaluation.evaluate import Evaluation
from upsnet.evaluation.ranks import Alone
from upsnet.inference.backends import Device
from upsnet.report.page import update_reports


def evaluate(weights: str | os.PathLike[str], overrides: Overrides = (), *, device: Device = None) -> dict[str, Any]:
    """Score a model on the validation split that it was trained with, and return what `metrics.json` holds.

    `overrides` is a list of `key=value` or a mapping of dotted keys, such as `{"data.root": "other_export"}`. The
    results and a report go beside the weights, or to `OUTPUT/eval` if `output` is among the overrides. It runs on
    `device`, or else on a GPU where there is one. Bad weights, data or settings raise a `ValueError`.
    """
    with remedies(MEMORY_ADVICE), reporting():
        metrics, folder = Evaluation(Path(weights), overrides, device=device).run(Alone())
        update_reports(folder)
    return metrics
