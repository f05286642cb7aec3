"""A training run from start to finish: open the data, start or resume, train, conclude."""

import logging
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

import torch

from upsnet.config import Config
from upsnet.data.dataset.loader import Loader
from upsnet.data.dataset.reuse import ReusedSamples
from upsnet.data.opening import open_training
from upsnet.distributed.failure import RankLost
from upsnet.distributed.ranks import Cluster
from upsnet.training.callbacks.events import Callback, Callbacks
from upsnet.training.callbacks.standard import standard_callbacks
from upsnet.training.callbacks.trackers import check_trackers
from upsnet.training.colors import inherited_colors, recolored
from upsnet.training.conclusion import conclude
from upsnet.training.context import Context
from upsnet.training.folder import FORMAT_VERSION, FolderInUse, RunFolder
from upsnet.training.logs import TrainLog
from upsnet.training.loop import Loop
from upsnet.training.reporting import Reporting
from upsnet.training.requests import StopRequests
from upsnet.training.result import TrainingResult
from upsnet.training.resume import check_ranks_agree
from upsnet.training.saving import Saving
from upsnet.training.schedule import never_decays
from upsnet.training.start import earlier_result, first_state
from upsnet.training.state import DataIdentity, TrainingState
from upsnet.training.stopping import Resizing, Stopped, Stopping
from upsnet.training.tuning import split_for_tuning
from upsnet.training.validation import Validation
from upsnet.visualization.colors import Color
from upsnet.weights.initial import check_start

log = logging.getLogger(__name__)


def run(
    config: Config, cluster: Cluster, callbacks: Sequence[Callback], requests: StopRequests, train_log: TrainLog
) -> TrainingResult:
    """Train as one of the cluster's ranks. In an elastic job, go on whenever others have come or gone."""
    with ExitStack() as cleanup:
        if cluster.device.type == "cpu":
            cleanup.enter_context(_deterministic())
        rank = _Rank(config, cluster, callbacks, requests, train_log, cleanup)
        connected = True
        while True:
            try:
                if not connected:
                    cluster.rejoin()
                return rank.work()
            except RankLost:
                if not cluster.elastic:
                    raise
                connected = False
            rank.save_what_it_has()


class _Rank:
    """What a rank keeps when other ranks come and go. Any rank may find itself the leader after that."""

    def __init__(
        self,
        config: Config,
        cluster: Cluster,
        user_callbacks: Sequence[Callback],
        requests: StopRequests,
        train_log: TrainLog,
        cleanup: ExitStack,
    ) -> None:
        self.config, self.cluster, self.user_callbacks = config, cluster, user_callbacks
        self.requests, self.train_log, self.cleanup = requests, train_log, cleanup
        check_start(config)
        if cluster.is_leader:
            check_trackers(config.train.trackers)
        cluster.watchdog.timeout = config.train.timeout
        cluster.watchdog.note("opening the data", slow=True)
        train, self.val = open_training(config.data)
        self.train, self.tuning = split_for_tuning(train, self.val, config)
        self.data = DataIdentity(self.train.identity, None if self.val is None else self.val.identity)
        self.state: TrainingState | None = None
        self.folder: RunFolder | None = None
        self.callbacks = Callbacks([])
        self.colors: dict[str, Color] = {}  # of the classes, where they are inherited

    def work(self) -> TrainingResult:
        cluster = self.cluster
        cluster.watchdog.note("starting or resuming", slow=True)
        check_ranks_agree(cluster, self.config, self.data)
        config: Config | TrainingResult = cluster.broadcast(self._lead() if cluster.is_leader else None)
        if isinstance(config, TrainingResult):
            return config
        self.state = self.state or TrainingState(config, self.train.categories, self.data, cluster)
        self.state.broadcast(cluster)
        self.colors = cluster.broadcast(self.colors)
        self.state.categories = recolored(self.train, self.colors).categories
        val = None if self.val is None else recolored(self.val, self.colors)
        context = Context(self.state, cluster, self.train, val, self.tuning, self.requests, self.callbacks, self.folder)
        validation = Validation(context, val) if val is not None and val.labelled else None
        hooks = [Reporting(context), Saving(context), Stopping(context), validation, Resizing(context)]
        try:
            with closing(self._loader(self.state)) as loader, self.requests.listening(signal.SIGTERM, signal.SIGINT):
                Loop(context, loader, [hook for hook in hooks if hook]).train()
        except Stopped as stopped:
            log.info("%s", stopped)
        finally:
            self.callbacks.on_pause()
        return conclude(context, validation)

    def save_what_it_has(self) -> None:
        """Save a checkpoint after the ranks have changed, as the launcher may never bring them together again."""
        if self.state is None or not self.state.is_whole or not self.state.goes_on:
            return
        self.cluster.watchdog.note("saving a checkpoint", slow=True)
        written = self.config.output / "config.yaml"
        if self.folder:
            self.folder.save_checkpoint(self.state)
        elif written.is_file() and written.read_bytes() == self.state.config.to_yaml().encode():
            # The folder is in use unless the leader is dead, or another survivor was quicker.
            with suppress(FolderInUse), closing(RunFolder(self.config.output, lock_seconds=0)) as folder:
                folder.save_checkpoint(self.state)

    def _loader(self, state: TrainingState) -> Loader:
        self.cluster.watchdog.note("starting its loader", slow=True)
        samples = ReusedSamples(self.train, state.config)
        workers = self.config.data.workers if state.goes_on else 0
        return Loader(samples, workers, pin_memory=self.cluster.device.type == "cuda")

    def _lead(self) -> Config | TrainingResult:
        """Take the folder and find the state to go on from. Returns its config, or the result if nothing is left."""
        self.folder = folder = self.folder or self.cleanup.enter_context(closing(RunFolder(self.config.output)))
        resized = self.state is not None and self.state.is_whole
        if self.state is None or not self.state.is_whole:
            self.state = first_state(self.config, self.train, self.data, folder, self.cluster)
        if result := earlier_result(self.state, folder):
            return result
        folder.begin(self.state.config, self.state.progress.step)
        self.cluster.watchdog.log_file = (folder.path / "train.log").resolve()
        self.train_log.open(self.cluster.watchdog.log_file)
        self.colors = inherited_colors(self.config.train.init_from, self.train.categories, folder)
        self._announce(self.state, folder, resized)
        if not self.callbacks.members:
            self.callbacks.members = [*standard_callbacks(self.state, folder), *self.user_callbacks]
            self.cleanup.callback(self.callbacks.close)
        return self.state.config

    def _announce(self, state: TrainingState, folder: RunFolder, resized: bool) -> None:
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
        for split in filter(None, (self.train, self.val)):
            for repair, count in split.repairs.items():
                folder.record(0, "data_repair", f"{split.name}: {count} x {repair}", count=count)
        if never_decays(config):
            log.warning(
                "The rate will never decay: `train.schedule` is step, and none of `train.decay_steps`=%s comes before "
                "`train.steps`=%d. Set earlier ones, or `train.schedule=poly`.",
                *(list(config.decay_steps), config.steps),
            )
        if config.patience and (config.validate_every is None or self.val is None or not self.val.labelled):
            log.warning("`train.patience` has no effect without `train.validate_every` and labelled validation images.")


@contextmanager
def _deterministic() -> Iterator[None]:
    """Use torch's repeatable CPU kernels, so that a resume is exact. Others add up gradients in any order."""
    memory: Any = torch.utils.deterministic
    mode, fills = torch.get_deterministic_debug_mode(), memory.fill_uninitialized_memory
    torch.set_deterministic_debug_mode("warn")
    memory.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        memory.fill_uninitialized_memory = fills
