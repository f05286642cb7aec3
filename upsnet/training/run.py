"""A training run from start to finish: open the data, start or resume, train, conclude."""

import logging
import signal
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import torch

from upsnet.allocator import keep_freed_memory
from upsnet.config import Config, load_config
from upsnet.data.fitting import fit_to_data
from upsnet.data.loader import Loader
from upsnet.data.samples import TrainingSamples
from upsnet.data.splits import open_training
from upsnet.errors import InputError
from upsnet.training import host
from upsnet.training.checkpoint import Checkpoint
from upsnet.training.cluster import Cluster, join
from upsnet.training.folder import FORMAT_VERSION, RunFolder
from upsnet.training.logs import TrainLog
from upsnet.training.loop import Loop
from upsnet.training.results import conclude, is_concluded
from upsnet.training.resume import check_ranks_agree, resume, with_derived_values
from upsnet.training.signals import Stopped, StopRequests
from upsnet.training.state import TrainingState
from upsnet.weights.initial import adopt_conventions, check_start

log = logging.getLogger(__name__)


def train(experiment: str | Path, overrides: Sequence[str] = ()) -> None:
    """Train an experiment, or resume its run, on as many ranks as the launcher started."""
    stop = StopRequests()
    with stop.listening(signal.SIGUSR1), TrainLog().attached() as train_log, join() as cluster, ExitStack() as cleanup:
        run = _Run(load_config(experiment, overrides), cluster, stop, train_log, cleanup)
        try:
            cluster.through_resizes(run.work)
        except Stopped as stopped:
            log.info("%s", stopped)


class _Run:
    """What a rank keeps when other ranks come and go. Any rank may find itself rank 0 after that."""

    def __init__(
        self, config: Config, cluster: Cluster, stop: StopRequests, train_log: TrainLog, cleanup: ExitStack
    ) -> None:
        self.config, self.cluster, self.stop, self.train_log, self.cleanup = config, cluster, stop, train_log, cleanup
        check_start(config)
        cluster.watchdog.timeout = config.train.timeout
        cluster.watchdog.note("opening the data", slow=True)
        self.train, self.val = open_training(config.data)
        self.state: TrainingState | None = None
        self.folder: RunFolder | None = None
        if cluster.device.type == "cpu":
            host.make_cpu_repeatable()
            keep_freed_memory()

    def work(self) -> None:
        cluster = self.cluster
        cluster.watchdog.note("starting or resuming", slow=True)
        check_ranks_agree(cluster, self.config, self.train, self.val)
        config = cluster.from_first(self._lead() if cluster.rank == 0 else None)
        if config is None:
            return
        state = self.state = self.state or TrainingState(config, self.train.categories, cluster)
        state.share(cluster)
        samples = TrainingSamples(self.train, config.data, config.train.seed)
        with (
            closing(Loader(samples, self.config.data.workers, pin_memory=cluster.device.type == "cuda")) as loader,
            self.stop.listening(signal.SIGTERM, signal.SIGINT),
        ):
            Loop(state, self.train, self.val, loader, cluster, self.stop, self.folder).run()
        conclude(state, self.val, cluster, self.folder)

    def _lead(self) -> Config | None:
        """Rank 0 takes the folder and finds the state to go on from. Returns the resolved config, if there is work."""
        if self.folder is None:
            self.folder = self.cleanup.enter_context(closing(RunFolder(self.config.output, self.train.fingerprint)))
        resized = self.state is not None and self.state.is_whole
        if self.state is None or not self.state.is_whole:
            self.state = self._first_state(self.folder, self.folder.checkpoints.newest())
        if is_concluded(self.state, self.val, self.folder):
            log.info(
                "The run in %s has already finished, after %d steps; nothing was changed. To train on, raise "
                "`train.steps` or `train.minutes`; to start anew, choose another `output`.",
                *(self.folder.path, self.state.progress.step),
            )
            return None
        self.folder.begin(self.state.config, self.state.progress.step)
        self.cluster.watchdog.log_file = (self.folder.path / "train.log").resolve()
        self.train_log.open(self.cluster.watchdog.log_file)
        self._announce(self.state, self.folder, resized)
        return self.state.config

    def _first_state(self, folder: RunFolder, checkpoint: Checkpoint | None) -> TrainingState:
        if checkpoint:
            state = TrainingState(with_derived_values(self.config, checkpoint), self.train.categories, self.cluster)
            resume(state, checkpoint, self.train.fingerprint)
            return state
        if folder.model.exists():
            raise InputError(
                f"{folder.path} holds the model of a finished run, but no checkpoint to go on from. Choose another "
                f"`output`; `train.init_from={folder.model}` starts from its weights."
            )
        config = fit_to_data(adopt_conventions(self.config), self.train)
        state = TrainingState(config, self.train.categories, self.cluster)
        state.start_afresh()
        return state

    def _announce(self, state: TrainingState, folder: RunFolder, resized: bool) -> None:
        cluster, config, step = self.cluster, state.config.train, state.progress.step
        length = f"step {config.steps}" if config.minutes is None else f"minute {config.minutes:g}"
        device = f"{torch.get_num_threads()} CPU thread(s)" if cluster.device.type == "cpu" else "a GPU"
        message = (
            f"Training from step {step} to {length} in batches of {config.batch_size} out of {len(self.train)} images, "
            f"on {cluster.size} rank(s) with {device} each, in {config.precision}."
        )
        log.info("%s", message)
        kind = "resized" if resized else "resumed" if step else "started"
        folder.record(step, kind, message, format_version=FORMAT_VERSION)
        for split in filter(None, (self.train, self.val)):
            for repair, count in split.repairs.items():
                folder.record(0, "data_repair", f"{split.name}: {count} x {repair}", count=count)
