"""A teacher labels what people have not, just before each sample is learnt.

For `data.partial`, a run first learns from its labels alone, and is then taught by a moving average of its own model.
With `train.teacher`, a stored model teaches from the start.

Shapes: C classes.
"""

import math
from copy import deepcopy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from upsnet.config import Config, TestConfig
from upsnet.distributed.cluster import Cluster
from upsnet.errors import InputError
from upsnet.model import PanopticModel
from upsnet.model.precision import in_precision
from upsnet.structures.arrays import to_numpy
from upsnet.structures.batch import Batch
from upsnet.structures.outputs import ModelOutput
from upsnet.training.optimizer import trainable
from upsnet.training.pseudo_labels import DOUBTFUL, LEVELS, SURE, typical_scores, with_objects, with_stuff
from upsnet.weights.model_file import read_model

LABELS_ALONE = 0.5  # of the run, at most
MEMORY = 1 / 20  # of the steps so far, over which the teacher averages the model
TYPICAL_SCORE = 0.5  # of an object, until labelled ones say otherwise
_WARMUPS_ALONE = 2  # in any longer, the model would learn the unlabelled objects as background
_STEPS_AVERAGED = 20  # for the typical scores
_LIKE_SCALES = 0.15  # a stored teacher takes samples as they are if its scale is within this fraction of theirs


def teacher_of(model: PanopticModel, config: Config) -> "Teacher | None":
    if config.train.teacher:
        return StoredTeacher(model, config)
    return MovingTeacher(model, config) if config.data.partial else None


class Teacher:
    """All that a teacher learns is in its `tensors`, which checkpoints hold."""

    is_fixed = False  # so that it would label a sample the same again

    def __init__(self, model: PanopticModel, student: PanopticModel, test: TestConfig, lowest_score: float) -> None:
        self._model, self._student, self._device = model, student, next(student.parameters()).device
        self._test = test.model_copy(update={"score_threshold": lowest_score, "class_thresholds": {}})
        self._matched = np.zeros((2, len(model.categories), len(LEVELS)))  # on this rank, since the last update
        self.tensors: dict[str, Tensor] = {}

    def has_begun(self, updates: int, fraction_done: float) -> bool:
        """Check whether it teaches a model that has come so far."""
        return True

    def follow(self, updates: int, cluster: Cluster) -> None:
        """Learn from the model after a step, when it has had so many `updates`. Every rank must call this."""

    @torch.no_grad()
    def complete(self, batch: Batch, frozen: list[Tensor] | None) -> Batch:
        """Fill in the partial labels of a micro-batch. `frozen` are the student's `frozen_features` of it."""
        if not any(target.is_partial for target in batch.targets):
            return batch
        output, typical, categories = self._look(batch, frozen), self._typical_scores(), self._model.categories
        targets = list(batch.targets)
        for image, target in enumerate(targets):
            if target.is_partial:
                found = output.instances[image].above().map(to_numpy)
                target, matched = with_objects(target.map(Tensor.cpu), found, typical, categories)
                targets[image] = with_stuff(
                    target, output.semantic[image], categories, self._student.config.learn_unlabelled
                )
                self._matched += matched
        return replace(batch, targets=targets).to(self._device)

    def _look(self, batch: Batch, frozen: list[Tensor] | None) -> ModelOutput:
        raise NotImplementedError

    def _typical_scores(self) -> np.ndarray:
        """Return [C]: what it scores a real object of each class."""
        raise NotImplementedError


class MovingTeacher(Teacher):
    """If a third of a class's objects are labelled, a model scores each of them at about a third.

    So the teacher judges what it finds by how it scores the labelled objects of the same class.
    """

    def __init__(self, student: PanopticModel, config: Config) -> None:
        frozen = [tensor for tensor in student.state_dict(keep_vars=True).values() if not tensor.requires_grad]
        model = deepcopy(student, {id(tensor): tensor for tensor in frozen}).eval()
        super().__init__(model, student, config.test, float(LEVELS[0]))
        self._config = config
        self._scores = torch.zeros(self._matched.shape, device=self._device)  # recent counts of `with_objects`
        self.tensors = {f"teacher.{name}": weight.detach() for name, weight in trainable(model).items()}
        self.tensors["teacher_scores"] = self._scores

    def has_begun(self, updates: int, fraction_done: float) -> bool:
        is_warm = updates >= _WARMUPS_ALONE * self._config.train.warmup_steps > 0
        return updates > 0 and (is_warm or fraction_done >= LABELS_ALONE)

    @torch.no_grad()
    def follow(self, updates: int, cluster: Cluster) -> None:
        own, students = (tuple(trainable(model).values()) for model in (self._model, self._student))
        torch._foreach_lerp_(own, students, 1 / max(1, MEMORY * updates))
        matched = torch.from_numpy(sum(cluster.allgather(self._matched))).to(self._scores)
        self._scores.mul_(1 - 1 / _STEPS_AVERAGED).add_(matched)
        self._matched[:] = 0

    def _look(self, batch: Batch, frozen: list[Tensor] | None) -> ModelOutput:
        return self._model(*batch.images, self._test, frozen=frozen)

    def _typical_scores(self) -> np.ndarray:
        return typical_scores(to_numpy(self._scores), TYPICAL_SCORE)


class StoredTeacher(Teacher):
    """It is sure of the objects that it would predict, and sees each sample at the scale that it was trained at."""

    is_fixed = True

    def __init__(self, student: PanopticModel, config: Config) -> None:
        assert config.train.teacher
        stored = read_model(config.train.teacher)
        theirs, ours = ([(c.name, c.isthing) for c in each.categories] for each in (stored, student))
        problem = f"`train.teacher`: {stored.source} was trained on"
        if theirs != ours:
            different = ", ".join(sorted({name for name, _ in {*theirs} ^ {*ours}})[:8]) or "their order"
            raise InputError(
                f"{problem} other classes than the data has: {different}. Give the `data.stuff`, `data.rename` and "
                "`data.drop` that it had, or train a teacher on this data."
            )
        if len({(each.image_channels, each.pixel_ranges is None) for each in (stored.config.model, config.model)}) > 1:
            raise InputError(f"{problem} images of other channels or another depth. Train a teacher on this data.")
        test = stored.config.test
        self._thresholds = np.array([test.class_thresholds.get(name, test.score_threshold) for name, _ in ours])
        self._factor = (test.trained_scale or config.test.trained_scale or 1) / (config.test.trained_scale or 1)
        super().__init__(stored.build(), student, test, DOUBTFUL / SURE * test.lowest_threshold)
        self._model.to(self._device)

    def _look(self, batch: Batch, frozen: list[Tensor] | None) -> ModelOutput:
        is_mixed = self._test.precision == "mixed"  # any other gives way to the training's
        with in_precision("mixed" if is_mixed else "float32", self._device):
            return self._look_at_own_scale(*batch.images)

    def _look_at_own_scale(self, pixels: Tensor, sizes: Tensor) -> ModelOutput:
        if math.isclose(self._factor, 1, rel_tol=_LIKE_SCALES):
            return self._model(pixels, sizes, self._test)
        planes = pixels.permute(0, 3, 1, 2).float()
        planes = F.interpolate(planes, scale_factor=self._factor, mode="bilinear", antialias=True)
        output = self._model(planes.permute(0, 2, 3, 1), (sizes * self._factor).long(), self._test)
        padded = F.pad(output.semantic, (0, 4, 0, 4), mode="replicate")  # so that rounding cannot leave it a cell short
        semantic = F.interpolate(padded, scale_factor=1 / self._factor, mode="bilinear")
        instances = replace(output.instances, boxes=output.instances.boxes / self._factor)
        return ModelOutput(semantic, sizes, instances)

    def _typical_scores(self) -> np.ndarray:
        return self._thresholds / SURE
