"""The branch that a GPU takes, run without one: on tensors that have a device and a shape but no values."""

from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from tests.model.scenes import batch_of, tiny_model
from tools.host_waits import host_waits


def answering_tolist(kind, objects):
    """Makes up the sizes that the pass asks the device for. Any other read of a missing value raises."""
    return mock.patch.object(kind, "tolist", lambda tensor: [list(objects)] * len(tensor))


@pytest.mark.parametrize("objects", [(0,), (1,), (30,), (5, 0, 12)])
def test_a_training_pass_waits_for_the_device_once(objects):
    model = tiny_model("model.backbone.deformable_from=5").to("meta")
    batch = batch_of(*objects).to(torch.device("meta"))
    with answering_tolist(torch.Tensor, objects), host_waits() as waits:
        sum(model.losses(batch).terms.values()).backward()
    assert waits == {"tolist": 1}
    assert all(parameter.grad.is_meta for parameter in model.parameters())


def test_no_host_tensor_meets_a_cuda_tensor():
    model, batch = tiny_model(), batch_of(4, 0)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad(), answering_tolist(FakeTensor, (4, 0)):

        def to_cuda(tensor):
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda")

        for module in model.modules():
            for table in (module._parameters, module._buffers):
                table.update({name: to_cuda(tensor) for name, tensor in table.items() if tensor is not None})
        losses = model.losses(batch.map(to_cuda))
    assert {value.device.type for value in (losses.terms | losses.stats).values()} == {"cuda"}


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x.sum()),
        lambda x: x.nonzero(),
        lambda x: x[x > 1],
        lambda x: x.unique(),
        lambda x: x.repeat_interleave(x),
        lambda x: x.tolist(),
        lambda x: x.numpy(),
        lambda x: x.cpu(),
    ],
)
def test_the_counter_sees_each_kind_of_wait(wait):
    with host_waits() as waits:
        wait(torch.arange(4))
    assert waits.total() == 1
