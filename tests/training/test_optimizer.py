"""The optimisers against torch's own."""

import pytest
import torch

from upsnet.config import TrainConfig
from upsnet.model import ParameterGroup
from upsnet.training.optimizer import Optimizer, orthogonalising_factors


def kernel(outputs):
    return torch.randn(outputs, 6, 3, 3).contiguous(memory_format=torch.channels_last)


def after_three_steps(rule, hidden_matrix, reference, outputs=8):
    """How far we and `reference` move one kernel, which it sees as a matrix."""
    torch.manual_seed(0)
    start = kernel(outputs)
    ours, theirs = start.clone(), start.flatten(1).clone().requires_grad_()
    group = ParameterGroup(pretrained=False, lr_scale=1, bias=False, decays=True, hidden_matrix=hidden_matrix)
    optimizer = Optimizer({"kernel": ours}, {"kernel": group}, TrainConfig(optimizer=rule, weight_decay=0.1))
    reference = reference([theirs], lr=0.01, weight_decay=0.1)
    for gradient in (kernel(outputs) for _ in range(3)):
        optimizer.update({"kernel": gradient}, 0.01)
        theirs.grad = gradient.flatten(1)
        reference.step()
    return (ours - start).flatten(1), theirs.detach() - start.flatten(1)


@pytest.mark.parametrize(
    ("optimizer", "hidden_matrix", "reference"),
    [
        ("sgd", True, lambda weights, **rates: torch.optim.SGD(weights, momentum=0.9, **rates)),
        ("adamw", True, torch.optim.AdamW),
        ("muon", False, torch.optim.AdamW),
    ],
)
def test_updates_equal_those_of_torch(optimizer, hidden_matrix, reference):
    torch.testing.assert_close(*after_three_steps(optimizer, hidden_matrix, reference))


@pytest.mark.parametrize("outputs", [8, 100], ids=["wide", "tall"])
def test_muon_equals_that_of_torch_up_to_its_bfloat16(outputs):
    def muon(weights, **rates):
        return torch.optim.Muon(weights, momentum=0.9, adjust_lr_fn="match_rms_adamw", **rates)

    ours, theirs = after_three_steps("muon", True, muon, outputs)
    assert (ours - theirs).norm() < 0.03 * theirs.norm()


@pytest.mark.parametrize("rank", [0, 1, 3, 64])
@pytest.mark.parametrize("scale", [1e-8, 1, 1e8])
def test_orthogonalising_batches_of_gram_matrices_equals_the_plain_steps_on_each(rank, scale):
    torch.manual_seed(0)
    shapes = [(16, 200), (70, 90), (64, 64), (1, 5), (128, 130)]
    matrices = [scale * rows * torch.randn(rows, rank) @ torch.randn(rank, columns) for rows, columns in shapes]
    for matrix, factor in zip(matrices, orthogonalising_factors(matrices), strict=True):
        plain = matrix.double() / matrix.double().norm().clamp(min=1e-30)
        for _ in range(5):
            gram = plain @ plain.T
            plain = 3.4445 * plain + (2.0315 * gram @ gram - 4.775 * gram) @ plain
        assert (factor @ matrix - plain).norm() <= 0.02 * plain.norm()


def test_a_pretrained_layers_rate_is_the_product_of_its_factors():
    groups = {"head": ParameterGroup(), "top": ParameterGroup(True), "deep": ParameterGroup(True, layers_above=2)}
    weights = {name: torch.zeros(1) for name in groups}
    optimizer = Optimizer(weights, groups, TrainConfig(backbone_lr_factor=0.1, backbone_layer_decay=0.5))
    optimizer.update({name: -torch.ones(1) for name in groups}, 1, backbone_lr_fraction=0.4)
    assert [weight.item() for weight in weights.values()] == pytest.approx([1, 0.04, 0.01])
