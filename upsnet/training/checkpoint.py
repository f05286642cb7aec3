"""Checkpoints: one safetensors file each, written atomically, with a format version and a checksum."""

import json
import logging
import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from time import monotonic

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from upsnet.config import Config
from upsnet.config.loading import config_from_tree
from upsnet.errors import UpsnetError
from upsnet.storage.atomic import remove_partial_files, replacing
from upsnet.storage.integrity import ChecksumError, tensor_checksum
from upsnet.storage.migrations import check_version, current_version, migrate
from upsnet.storage.ownership import set_aside
from upsnet.structures.categories import Categories
from upsnet.training.guard import Health
from upsnet.training.state import DataIdentity, Progress, TrainingState, all_finite

log = logging.getLogger(__name__)
_GRACE_SECONDS = 300  # for which checkpoints may keep failing
_NAME = re.compile(r"step-(\d{8}|[1-9]\d{8,})\.safetensors")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    tensors: dict[str, Tensor]
    progress: Progress
    config: Config
    classes: list[str]
    data: DataIdentity | None  # None if it was not recorded
    given_keys: list[str]


def class_names(categories: Categories) -> list[str]:
    return [f"{category.name} ({'thing' if category.isthing else 'stuff'})" for category in categories]


class Checkpoints:
    """A run's `checkpoints` folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._failing_since: float | None = None

    def save(self, state: TrainingState) -> bool:
        """Write a checkpoint, and only then delete the oldest. Return whether it was written.

        A disk may be full for a moment, but one that stays so ends the run, before more work is done for nothing.
        """
        path = self._path(state.progress.step)
        tensors = {name: tensor.cpu().contiguous() for name, tensor in state.tensors().items()}
        if not all_finite(tensors):
            log.warning("%s is not written: the weights are not finite. Earlier checkpoints stand.", path)
            return False
        version = current_version("checkpoint")
        description = json.dumps(
            {
                "format_version": version,
                "progress": asdict(state.progress),
                "config": state.config.model_dump(mode="json"),
                "classes": class_names(state.categories),
                "data": state.data._asdict(),
                "given": state.given_keys,
            }
        )
        metadata = {"format_version": str(version), "run": description, "crc32": tensor_checksum(tensors, description)}
        try:
            with replacing(path) as partial:
                partial.write_bytes(save(tensors, metadata))
        except OSError as error:
            problem = f"{path} could not be written ({error}). Earlier checkpoints stand; free some disk space."
            self._failing_since = self._failing_since or monotonic()
            if state.should_continue and monotonic() - self._failing_since > _GRACE_SECONDS:
                raise UpsnetError(f"{problem} Then run the same command to resume.") from error
            log.warning("%s", problem)
            return False
        self._failing_since = None
        self._prune(state)
        return True

    def newest(self, up_to_step: int | None = None) -> Checkpoint | None:
        """Read the newest sound checkpoint. Damaged ones are renamed, so that they never count as kept."""
        for step in self.steps():
            if up_to_step is None or step <= up_to_step:
                try:
                    return _read(path := self._path(step))
                except (ChecksumError, SafetensorError) as error:
                    aside = _renamed(path, ".damaged")
                    log.warning("%s is damaged (%s), so it is now %s and not used.", path, error, aside.name)
        return None

    def peek(self) -> Checkpoint | None:
        """Read the newest sound checkpoint without changing the folder, which another run may be using."""
        for step in self.steps():
            with suppress(ChecksumError, SafetensorError, FileNotFoundError):  # `newest` reports damage
                return _read(self._path(step))
        return None

    def steps(self) -> list[int]:
        """List the steps that have a checkpoint, newest first."""
        names = (_NAME.fullmatch(path.name) for path in self.folder.glob("step-*"))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def foreign_files(self) -> list[Path]:
        """List the sound files that are named like a checkpoint but were written by another program."""
        return [path for path in map(self._path, self.steps()) if _is_foreign(path)]

    def discard_after(self, step: int) -> None:
        """Delete the checkpoints after `step`. For step 0 the oldest is renamed instead, as it may be good."""
        later = [self._path(each) for each in self.steps() if each > step]
        if later and step == 0:
            log.warning("The oldest checkpoint is kept as %s", _renamed(later.pop(), ".abandoned"))
        for path in later:
            path.unlink()

    def remove_partial_files(self) -> None:
        remove_partial_files(self.folder, _NAME.fullmatch)

    def _prune(self, state: TrainingState) -> None:
        """Delete all but the newest `train.keep_checkpoints`, and the one that a rollback would need."""
        steps = [step for step in self.steps() if step <= state.progress.step]
        to_roll_back_to = next((step for step in steps if step <= state.progress.health.healthy_step), None)
        for step in steps[state.config.train.keep_checkpoints :]:
            if step != to_roll_back_to:
                self._path(step).unlink()

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}.safetensors"


def _renamed(path: Path, suffix: str) -> Path:
    """Give a checkpoint another suffix, so that it is no longer one, and return its new path."""
    if (target := path.with_suffix(suffix)).exists():
        set_aside(target)
    return path.rename(target)


def _is_foreign(path: Path) -> bool:
    try:
        with safe_open(path, "pt") as file:
            return not {"run", "crc32"} & (file.metadata() or {}).keys()
    except SafetensorError:
        return False  # damaged, and then only ever renamed


def _read(path: Path) -> Checkpoint:
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        if (version := metadata.get("format_version", "")).isdigit() and int(version):
            check_version("checkpoint", int(version), path)
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if tensor_checksum(tensors, metadata.get("run", "")) != metadata.get("crc32"):
        raise ChecksumError
    run = migrate("checkpoint", json.loads(metadata["run"]), path)
    progress = Progress(**run["progress"] | {"health": Health(**run["progress"]["health"])})
    config = config_from_tree(run["config"], str(path))
    data = run["data"] and DataIdentity(**run["data"])
    return Checkpoint(path, tensors, progress, config, run["classes"], data, run["given"])
