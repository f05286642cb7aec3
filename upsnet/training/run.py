"""A run from start to finish: open the data, start or resume, train, and write the model, scores and report."""

import logging
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from upsnet.config import Config
from upsnet.config.loading import updated
from upsnet.data.dataset.loader import Loader
from upsnet.data.dataset.reuse import ReusedSamples
from upsnet.data.made_masks import account, with_made_masks
from upsnet.data.opening import descriptions, open_training
from upsnet.data.split import Split
from upsnet.distributed.cluster import Cluster
from upsnet.distributed.devices import peak_memory
from upsnet.distributed.failure import RankLost
from upsnet.evaluation.evaluate import evaluate_run
from upsnet.model.precision import best_precision, check_precision
from upsnet.report import write_report
from upsnet.storage.integrity import tensor_checksum
from upsnet.structures.categories import Categories
from upsnet.training.callbacks import Callback, Callbacks, TrainingResult
from upsnet.training.fine_tuning import carried_settings, source_model
from upsnet.training.folder import BEST, FORMAT_VERSION, MODEL, FolderInUse, RunFolder
from upsnet.training.hooks import Context, Reporting, Resizing, Saving, Stopped, Stopping
from upsnet.training.logs import TrainLog
from upsnet.training.loop import Loop
from upsnet.training.optimizer import decay_problem
from upsnet.training.resume import check_ranks_agree, earlier_result, first_state, stored_defaults
from upsnet.training.signals import StopRequests
from upsnet.training.standard_callbacks import standard_callbacks
from upsnet.training.state import DataIdentity, TrainingState
from upsnet.training.trackers import check_trackers
from upsnet.training.tuning import split_for_tuning, tune_best_model, tuned_config
from upsnet.training.unlabelled import open_unlabelled
from upsnet.training.validation import Validation, predictor_for
from upsnet.visualization.colors import Color, class_colors
from upsnet.weights.initial import check_start

log = logging.getLogger(__name__)


def run(
    config: Config,
    given_keys: set[str],
    cluster: Cluster,
    callbacks: Sequence[Callback],
    requests: StopRequests,
    train_log: TrainLog,
) -> TrainingResult:
    """Train as one of the cluster's ranks. In an elastic job, go on whenever other ranks have joined or left.

    `given_keys` are the keys of `config` that the command set. A resumed run keeps its own values for the others.
    """
    with ExitStack() as cleanup:
        if cluster.device.type == "cpu":
            cleanup.enter_context(_deterministic())
        trainer = Trainer(config, given_keys, cluster, callbacks, requests, train_log, cleanup)
        connected = True
        while True:
            try:
                if not connected:
                    cluster.rejoin()
                return trainer.run()
            except RankLost:
                if not cluster.elastic:
                    raise
                connected = False
            trainer.save_after_rank_change()


class Trainer:
    """One rank's part in a run. It outlasts the changes of an elastic job, after which any rank may be the leader."""

    train: Split
    tuning: Split
    data: DataIdentity

    def __init__(
        self,
        config: Config,
        given_keys: set[str],
        cluster: Cluster,
        user_callbacks: Sequence[Callback],
        requests: StopRequests,
        train_log: TrainLog,
        cleanup: ExitStack,
    ) -> None:
        self.given_keys, self.cluster, self.user_callbacks = given_keys, cluster, user_callbacks
        self.requests, self.train_log, self.cleanup = requests, train_log, cleanup
        self.config, self._has_data = config, False
        self._defaults: dict[str, Any] = {}
        self.state: TrainingState | None = None
        self.folder: RunFolder | None = None
        self.callbacks = Callbacks([])
        self.colors: dict[str, Color] = {}  # of the classes, where they are inherited

    def run(self) -> TrainingResult:
        """Take the leader's state, train to the end and finish. Raises `RankLost` if the ranks change meanwhile."""
        cluster = self.cluster
        self._open_data()
        self.config = with_precision(self.config, cluster)
        cluster.watchdog.note("starting or resuming", slow=True)
        check_ranks_agree(cluster, self.config, self.data)
        cluster.watchdog.note("making masks from boxes", slow=True)
        self.train, self.tuning = with_made_masks([self.train, self.tuning], self.config.data, cluster.device, cluster)
        cluster.watchdog.note("starting or resuming", slow=True)
        config: Config | TrainingResult = cluster.broadcast(self._start_as_leader() if cluster.is_leader else None)
        if isinstance(config, TrainingResult):
            return config
        self.state = self.state or TrainingState(config, self.train.categories, self.data, cluster)
        self.state.given_keys = sorted(self.given_keys)
        self.state.broadcast(cluster)
        self.colors = cluster.broadcast(self.colors)
        self.state.categories = _recolored(self.train, self.colors).categories
        val = None if self.val is None else _recolored(self.val, self.colors)
        context = Context(
            self.state,
            cluster,
            self.train,
            val,
            self.tuning,
            self.requests,
            self.callbacks,
            self.folder,
            self.unlabelled,
        )
        validation = Validation(context, val) if val is not None and val.labelled else None
        hooks = [Reporting(context), Saving(context), Stopping(context), validation, Resizing(context)]
        try:
            with closing(self._loader(self.state)) as loader, self.requests.listening(signal.SIGTERM, signal.SIGINT):
                Loop(context, loader, [hook for hook in hooks if hook]).train()
        except Stopped as stopped:
            log.info("%s", stopped)
        finally:
            self.callbacks.on_pause()
        return _finish(context, validation)

    def save_after_rank_change(self) -> None:
        """Save a checkpoint at once, because the launcher may never bring the ranks together again."""
        if self.state is None or not self.state.is_complete or not self.state.should_continue:
            return
        self.cluster.watchdog.note("saving a checkpoint", slow=True)
        written = self.config.output / "config.yaml"
        if self.folder:
            self.folder.save_checkpoint(self.state)
        elif written.is_file() and written.read_bytes() == self.state.config.to_yaml().encode():
            # The folder is in use unless the leader is dead, or another survivor was quicker.
            with suppress(FolderInUse), closing(RunFolder(self.config.output, lock_seconds=0)) as folder:
                folder.save_checkpoint(self.state)

    def _open_data(self) -> None:
        """Open the data once, under the run's own defaults or those of the model it starts from."""
        cluster = self.cluster
        cluster.watchdog.timeout = self.config.train.timeout
        cluster.watchdog.note("opening the data", slow=True)
        if cluster.is_leader and not self._has_data:
            kept = stored_defaults(self.config, self.given_keys)
            if kept:
                log.info("Keeping the run's own %s.", ", ".join(f"{key}={value}" for key, value in kept.items()))
            self._defaults = carried_settings(self.config, self.given_keys) if kept is None else kept
        self._defaults = cluster.broadcast(self._defaults)  # each time, for the ranks that have joined
        if self._has_data:
            return
        self.config = updated(self.config, self._defaults)
        check_start(self.config)
        if cluster.is_leader:
            check_trackers(self.config.train.trackers)
        train, self.val = open_training(self.config.data)
        self.train, self.tuning = split_for_tuning(train, self.val, self.config)
        self.unlabelled = open_unlabelled(self.config, train, self.val)
        identity = self.train.identity + (self.unlabelled.identity if self.unlabelled else "")
        self.data = DataIdentity(identity, None if self.val is None else self.val.identity)
        self._has_data = True

    def _loader(self, state: TrainingState) -> Loader:
        self.cluster.watchdog.note("starting its loader", slow=True)
        samples = ReusedSamples(self.train, state.config, self.unlabelled)
        config = state.config if "data.workers" in self.config.auto else self.config  # hosts may state their own
        workers = config.data.workers if state.should_continue else 0
        return Loader(samples, workers, pin_memory=self.cluster.device.type == "cuda")

    def _start_as_leader(self) -> Config | TrainingResult:
        """Lock the folder and find the state to start from. Return its config, or a finished run's result."""
        self.folder = folder = self.folder or self.cleanup.enter_context(closing(RunFolder(self.config.output)))
        resized = self.state is not None and self.state.is_complete
        if self.state is None or not self.state.is_complete:
            self.state = first_state(self.config, self.train, self.data, folder, self.cluster)
        if result := earlier_result(self.state, folder):
            return result
        folder.begin(self.state)
        folder.remember(self.train, self.state)
        for file, text in descriptions(self.config.data, folder.path / "data-description.yaml").items():
            if folder.files.is_free(file.name):  # one that the user has edited stays
                folder.files.write_text(file.name, text)
        self.cluster.watchdog.log_file = (folder.path / "train.log").resolve()
        self.train_log.open(self.cluster.watchdog.log_file)
        self.colors = _inherited_colors(self.config.train.init_from, self.train.categories, folder)
        self._announce(self.state, folder, resized)
        if not self.callbacks.members:
            self.callbacks.members = [*standard_callbacks(self.state, folder), *self.user_callbacks]
            self.cleanup.callback(self.callbacks.close)
        return self.state.config

    def _announce(self, state: TrainingState, folder: RunFolder, resized: bool) -> None:
        """Log and record the start, and warn of settings that can have no effect."""
        cluster, config, step = self.cluster, state.config.train, state.progress.step
        length = f"step {config.steps}" if config.minutes is None else f"minute {config.minutes:g}"
        device = f"{torch.get_num_threads()} CPU thread(s)" if cluster.device.type == "cpu" else "a GPU"
        engine = f", through {cluster.engine_name}" if cluster.engine_name else ""
        message = (
            f"Training from step {step} to {length} in batches of {config.batch_size} out of {len(self.train)} images, "
            f"on {cluster.size} rank(s) with {device} each, in {config.precision}{engine}."
        )
        log.info("%s", message)
        kind = "resized" if resized else "resumed" if step else "started"
        colors = {"colors": {name: list(color) for name, color in self.colors.items()}} if self.colors else {}
        folder.record(step, kind, message, format_version=FORMAT_VERSION, **colors)
        if made := account(self.train, state.config.data):
            log.info("%s", made)
            folder.record(step, "model_made", made)
        for split in filter(None, (self.train, self.val)):
            for repair, count in split.repairs.items():
                folder.record(0, "data_repair", f"{split.name}: {count} x {repair}", count=count)
        if problem := decay_problem(config):  # in a trial or a resumed run; any other was refused
            log.warning("%s", problem)
        if config.patience and (config.validate_every is None or self.val is None or not self.val.labelled):
            log.warning("`train.patience` has no effect without `train.validate_every` and labelled validation images.")


def with_precision(config: Config, cluster: Cluster) -> Config:
    """Resolve `train.precision=auto` to the best that all ranks have, and check it. Every rank must call this."""
    wanted = config.train.precision
    check_precision("train.precision", wanted, cluster.device)
    check_precision("test.precision", config.test.precision, cluster.device)  # now, and not after the training
    offers = cluster.allgather(best_precision(cluster.device) if wanted == "auto" else wanted)
    common = min(offers, key=["float32", "float16", "bfloat16"].index)
    return updated(config, {"train.precision": common}) if wanted == "auto" else config


def _finish(run: Context, validation: Validation | None) -> TrainingResult:
    """Write the model and the report. A finished model is tuned and evaluated; any other is marked unfinished."""
    state, cluster, step, folder = run.state, run.cluster, run.state.progress.step, run.state.config.output
    config = tuned_config(run)
    cluster.watchdog.note("saving the model", slow=True)
    _compare_weights(run)
    if cluster.is_leader:
        run.folder.save_model(state, config)
        if state.is_finished:
            memory = f", with peak memory {peak / 1e9:.1f} GB" if (peak := peak_memory(cluster.device)) else ""
            line = "Trained for %d steps in %.1f minutes%s. The model is %s"
            log.info(line, step, state.progress.seconds / 60, memory, folder / MODEL)
        else:
            log.info("The unfinished model is %s", folder / MODEL)
    metrics = {}
    if state.is_finished:
        metrics = _evaluate(run, config)
        if validation:  # the curve and the best model are judged under the same settings throughout
            validation.score_the_end(metrics if config.test == state.config.test else {})
        tune_best_model(run, config)
    result = TrainingResult(folder, folder / MODEL, metrics, state.is_finished)
    if cluster.is_leader:
        log.info("The report is %s", write_report(folder))
        if state.is_finished:
            log.info("The model to use is %s", folder / (name := _model_to_use(run.folder, step)))
            run.folder.record(step, "finished", f"The run has finished. The model to use is {name}.")
            run.folder.stop.unlink(missing_ok=True)  # it came too late, and must not stop a longer run
        run.callbacks.on_end(result)
    cluster.barrier()  # so that the files are there when any rank returns
    return result


def _model_to_use(folder: RunFolder, step: int) -> str:
    """Return the name of the final model, of this step, unless validation has found it clearly worse than the best."""
    best = folder.read(folder.best) if folder.events_of("validation", step=step) else None
    return BEST if best and best.step != step else MODEL


def _evaluate(run: Context, config: Config) -> dict[str, Any]:
    metrics: dict[str, Any] = {}
    if config.train.final_eval and run.val is not None:
        with predictor_for(run, f"evaluating on {run.val.name}", config.test) as predictor:
            metrics = evaluate_run(
                predictor, tensor_checksum(run.state.model.state_dict()), run.val, config, run.cluster
            )
        if run.cluster.is_leader:
            run.folder.record(run.state.progress.step, "evaluation", f"Evaluated on {run.val.name}.")
    return metrics


def _compare_weights(run: Context) -> None:
    """Log whether all ranks have ended with the same weights."""
    first, *others = run.cluster.allgather(tensor_checksum(run.state.model.state_dict()))
    if drifted := [rank for rank, theirs in enumerate(others, start=1) if theirs != first]:
        log.warning(
            "The weights of ranks %s differ from those of rank 0, which are saved. Are the hosts alike?", drifted
        )
    elif others:
        log.info("The weights are identical on all %d ranks (CRC-32 %s).", run.cluster.size, first)


def _inherited_colors(init_from: Path | None, categories: Categories, folder: RunFolder) -> dict[str, Color]:
    """Return the colours that these classes had in `train.init_from`, by name, so that fine-tuning keeps them.

    The result is empty if the classes would get those colours anyway. A resumed run reads them from its event
    `started`.
    """
    if started := folder.events_of("started"):
        return {name: tuple(color) for name, color in started[-1].get("colors", {}).items()}
    if (model := source_model(init_from)) is None:
        return {}
    source = model.categories
    earlier = {category.name: color for category, color in zip(source, class_colors(source), strict=True)}
    anyway = {category.name: color for category, color in zip(categories, class_colors(categories), strict=True)}
    shared = {name: color for name, color in earlier.items() if name in anyway}
    return {} if shared.items() <= anyway.items() else shared


def _recolored(split: Split, colors: dict[str, Color]) -> Split:
    """Return the split with these colours for the classes whose labels state none."""
    members = (replace(category, color=category.color or colors.get(category.name)) for category in split.categories)
    return replace(split, categories=Categories(tuple(members)))


@contextmanager
def _deterministic() -> Iterator[None]:
    """Use torch's deterministic CPU kernels, so that resuming is exact. The others sum gradients in any order."""
    memory: Any = torch.utils.deterministic
    mode, fills = torch.get_deterministic_debug_mode(), memory.fill_uninitialized_memory
    torch.set_deterministic_debug_mode("warn")
    memory.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        memory.fill_uninitialized_memory = fills
