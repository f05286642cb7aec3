"""The maps of a frozen backbone, kept for the samples that `train.sample_reuse` brings back."""

from torch import Tensor

from upsnet.config import TrainConfig
from upsnet.data.dataset.reuse import Reuse
from upsnet.model import PanopticModel
from upsnet.structures.batch import Batch


class FrozenMaps:
    """It only saves time: what it lacks, as after a resume, is computed again and comes out the same."""

    def __init__(self, model: PanopticModel, config: TrainConfig) -> None:
        self._model, self._reuse = model, Reuse(config)
        self._is_useful = config.sample_reuse > 1
        self._kept: dict[tuple[tuple[int, ...], tuple[str, ...]], list[Tensor] | None] = {}

    def of(self, batch: Batch, numbers: range) -> list[Tensor] | None:
        """The maps of the pass with these sample numbers, or None where the model must run its backbone itself."""
        if not self._is_useful:
            return None
        oldest = self._reuse.oldest_source(numbers[0])
        self._kept = {key: maps for key, maps in self._kept.items() if key[0][0] >= oldest}
        key = tuple(map(self._reuse.source, numbers)), tuple(batch.names)  # an unreadable image changes the names
        if key not in self._kept:
            self._kept[key] = self._model.frozen_features(batch)
        return self._kept[key]
