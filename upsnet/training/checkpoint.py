"""Checkpoints: one safetensors file each, written atomically, with a format version and a checksum."""

import json
import logging
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from upsnet.config import Config
from upsnet.config.loading import config_from_tree
from upsnet.errors import InputError
from upsnet.storage.atomic import replacing
from upsnet.training.guard import Health
from upsnet.training.state import Progress, TrainingState, all_finite, checksum

log = logging.getLogger(__name__)
FORMAT_VERSION = 1


class _Damaged(Exception):
    pass


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    tensors: dict[str, Tensor]
    progress: Progress
    config: Config
    classes: list[str]
    fingerprint: str  # of the training data


def class_names(state: TrainingState) -> list[str]:
    return [f"{category.name} ({'thing' if category.isthing else 'stuff'})" for category in state.categories]


class Checkpoints:
    def __init__(self, folder: Path, fingerprint: str) -> None:
        self.folder, self._fingerprint = folder, fingerprint

    def save(self, state: TrainingState) -> bool:
        """Return whether it worked. If not, the earlier checkpoints stand and the run may go on."""
        path = self.folder / f"step-{state.progress.step:08d}.safetensors"
        tensors = {name: tensor.cpu().contiguous() for name, tensor in state.tensors().items()}
        if not all_finite(tensors):
            log.warning("%s is not written: the weights are not finite. Earlier checkpoints stand.", path)
            return False
        description = json.dumps(
            {
                "progress": asdict(state.progress),
                "config": state.config.model_dump(mode="json"),
                "classes": class_names(state),
                "fingerprint": self._fingerprint,
            }
        )
        metadata = {"format_version": str(FORMAT_VERSION), "run": description, "crc32": checksum(tensors, description)}
        try:
            with replacing(path) as partial:
                save_file(tensors, partial, metadata)
        except (OSError, SafetensorError) as error:
            log.warning("%s could not be written (%s). Earlier checkpoints stand; free some disk space.", path, error)
            return False
        self._prune(state.config.train.keep_checkpoints, state.progress.health.healthy_step)
        return True

    def newest(self, up_to_step: int | None = None) -> Checkpoint | None:
        """The newest sound checkpoint. Damaged ones are set aside, so that they never count as kept."""
        for step, path in self._by_step().items():
            if up_to_step is None or step <= up_to_step:
                try:
                    return _read(path)
                except (_Damaged, SafetensorError) as error:
                    aside = path.replace(path.with_suffix(".damaged"))
                    log.warning("%s is damaged (%s), so it is now %s and not used.", path, error, aside.name)
        return None

    def discard_after(self, step: int) -> None:
        for later, path in self._by_step().items():
            if later > step:
                path.unlink()

    def _prune(self, keep: int, healthy_step: int) -> None:
        saved = self._by_step()
        to_roll_back_to = next((step for step in saved if step <= healthy_step), None)
        for step in list(saved)[keep:]:
            if step != to_roll_back_to:
                saved[step].unlink()

    def _by_step(self) -> dict[int, Path]:
        """Newest first."""
        names = (re.fullmatch(r"step-(\d+)\.safetensors", path.name) for path in self.folder.glob("step-*"))
        return dict(sorted(((int(name[1]), self.folder / name[0]) for name in names if name), reverse=True))


def _read(path: Path) -> Checkpoint:
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        version = metadata.get("format_version", "")
        if version.isdigit() and int(version) > FORMAT_VERSION:
            raise InputError(
                f"{path}: `format_version` is {version}, and this upsnet reads {FORMAT_VERSION}. Upgrade it."
            )
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if checksum(tensors, metadata.get("run", "")) != metadata.get("crc32"):
        raise _Damaged("its checksum does not match")
    run = json.loads(metadata["run"])
    progress = Progress(**run["progress"] | {"health": Health(**run["progress"]["health"])})
    config = config_from_tree(run["config"], str(path))
    return Checkpoint(path, tensors, progress, config, run["classes"], run["fingerprint"])
