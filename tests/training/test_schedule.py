"""The learning rate against torch's schedulers, and how it and clipping reach the weights."""

import pytest
import torch
from torch.optim import lr_scheduler

from tests.training.jobs import TINY
from upsnet.config import TrainConfig, load_config
from upsnet.distributed.cluster import Cluster
from upsnet.structures.categories import Categories, Category
from upsnet.training import gradients
from upsnet.training.optimizer import decay_problem, learning_rate
from upsnet.training.state import DataIdentity, TrainingState

STEPS = 70
DECAYS = {
    "step": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [21, 49], 0.1),
    "poly": lambda optimizer: lr_scheduler.PolynomialLR(optimizer, STEPS, 0.9),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, STEPS),
}


def rates_of(make_scheduler):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler, rates = make_scheduler(optimizer), []
    for _ in range(STEPS):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return torch.tensor(rates, dtype=torch.float64)


@pytest.mark.parametrize("schedule", DECAYS)
@pytest.mark.parametrize("minutes", [None, 35])
def test_decays_and_warm_up_equal_those_of_torch(schedule, minutes):
    config = TrainConfig(steps=STEPS, minutes=minutes, lr=0.3, schedule=schedule, decay_steps=(21, 49), warmup_steps=5)
    warm_up = rates_of(lambda optimizer: lr_scheduler.LinearLR(optimizer, 0.1, total_iters=5))
    ours = [learning_rate(config, step, seconds=30.0 * step) for step in range(STEPS)]
    assert ours == pytest.approx((0.3 * warm_up * rates_of(DECAYS[schedule])).tolist(), rel=1e-9)


@pytest.mark.parametrize(
    ("schedule", "decay_steps", "expected"),
    [("step", (100, 200), True), ("step", (), False), ("step", (99, 200), False), ("poly", (200,), False)],
)
def test_which_schedules_never_decay(schedule, decay_steps, expected):
    assert bool(decay_problem(TrainConfig(steps=100, schedule=schedule, decay_steps=decay_steps))) == expected


def new_state(*settings, cluster=None):
    plain = ["train.optimizer=sgd", "train.lr=0.1", "train.warmup_steps=0", "train.weight_decay=0"]
    categories = Categories((Category(1, "sky", False), Category(2, "boat", True)))
    cluster = cluster or Cluster(None, torch.device("cpu"))
    return TrainingState(load_config(TINY, [*plain, *settings]), categories, DataIdentity("", None), cluster)


def moves(state, gradient, norm):
    """How far one update lowers each parameter, when every value of the gradient is the same."""
    before = {name: parameter.detach().clone() for name, parameter in state.model.named_parameters()}
    for view in state.gradients.views.values():
        view.fill_(gradient)
    state.update(norm)
    return {name: before[name] - parameter.detach() for name, parameter in state.model.named_parameters()}


def test_the_two_rate_factors_multiply():
    found = moves(new_state("train.backbone_lr_factor=0.25", "train.bias_lr_factor=3"), gradient=1, norm=1)
    factors = {name: 0.25 ** name.startswith("backbone.") * 3 ** name.endswith("bias") for name in found}
    assert set(factors.values()) == {1, 0.25, 3, 0.75}
    for name, move in found.items():
        torch.testing.assert_close(move, torch.full_like(move, 0.1 * factors[name]))


def test_only_kernels_and_matrices_decay():
    for name, move in moves(new_state("train.weight_decay=0.5"), gradient=0, norm=0).items():
        assert not move.any() or move.ndim > 1, name
        assert move.any() or move.ndim == 1 or ".offset." in name, name  # offsets start at zero


@pytest.mark.parametrize(("limit", "factor"), [("null", 1), (8, 1), (2, 0.5)])
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_clipping_caps_the_norm_without_the_loss_scale(limit, factor, precision):
    state = new_state(f"train.clip_norm={limit}", f"train.precision={precision}")
    move = moves(state, gradient=state.guard.loss_scale, norm=4)["rpn.conv.weight"]
    torch.testing.assert_close(move, torch.full_like(move, 0.1 * factor))


def test_buckets_are_aligned_to_16_bytes_and_carry_every_gradient_once(monkeypatch):
    class Doubling(Cluster):
        def start_sum(self, tensor, name):
            sent.append(tensor.mul_(2))

    monkeypatch.setattr(gradients, "BUCKET_VALUES", 1001)
    sent, state = [], new_state(cluster=Doubling(None, torch.device("cpu")))
    assert any(parameter.numel() % 4 for parameter in state.model.parameters())
    state.gradients.add(sum(parameter.sum() for parameter in state.model.parameters()), is_last=True)
    state.gradients.send_the_rest()
    assert state.gradients.finish() == 4 * sum(parameter.numel() for parameter in state.model.parameters())
    assert len(sent) > 10 and all(bucket.data_ptr() % 16 == bucket.nbytes % 16 == 0 for bucket in sent)
    assert all((view == 2).all() for view in state.gradients.views.values())
