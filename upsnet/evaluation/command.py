"""`upsnet eval`."""

from collections.abc import Sequence
from pathlib import Path

from upsnet.config import load_config
from upsnet.data.splits import open_validation
from upsnet.errors import InputError
from upsnet.evaluation.evaluate import Ranks, evaluate
from upsnet.evaluation.metrics import Metrics
from upsnet.inference.predictor import Device, build_predictor, configure
from upsnet.report import write_report
from upsnet.weights.model_file import read_model


def evaluate_weights(
    weights: Path, experiment: str | None, overrides: Sequence[str], cluster: Ranks, device: Device
) -> Metrics:
    """The weights give the network and its classes. The experiment, or else their stored config, gives the rest."""
    stored = read_model(weights)
    config = configure(stored, stored.config if experiment is None else load_config(experiment), overrides)
    split = open_validation(config.data, stored.categories)
    metrics = evaluate(build_predictor(stored, config, device), split, config.output / "eval", cluster)
    if not metrics["images"]:
        raise InputError(f"No image of the split `{split.name}` could be read. Check it with `upsnet check-data`.")
    if cluster.rank == 0 and (config.output / "metrics.jsonl").is_file():
        write_report(config.output)  # a run's report shows what is in its eval/
    return metrics
