"""The branch that a GPU takes, run without one: on tensors that have a device and a shape but no values."""

from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from tests.model.examples import BALANCED, DYNAMIC
from tests.model.scenes import batch_of, tiny_model
from tools.host_waits import host_waits
from upsnet.config import TestConfig, load_config
from upsnet.model.upsnet.network import UPSNet
from upsnet.structures.batch import Images
from upsnet.weights.convert.classes import COCO


def answering_tolist(kind, objects):
    """Makes up the sizes that the pass asks the device for. Any other read of a missing value raises."""
    return mock.patch.object(kind, "tolist", lambda tensor: [max(objects)] * len(tensor))


@pytest.mark.parametrize("settings", [(), BALANCED, DYNAMIC], ids=["paper", "balanced", "dynamic"])
@pytest.mark.parametrize("objects", [(0,), (1,), (30,), (5, 0, 12)])
def test_a_training_pass_waits_for_the_device_once(objects, settings):
    model = tiny_model("model.backbone.deformable_from=5", *settings).to("meta")
    batch = batch_of(*objects).to(torch.device("meta"))
    with answering_tolist(torch.Tensor, objects), host_waits() as waits:
        sum(model.losses(batch).terms.values()).backward()
    assert waits == {"tolist": 1}
    assert all(parameter.grad.is_meta for parameter in model.parameters())


@pytest.mark.parametrize(("settings", "grid"), [((), 28), (DYNAMIC, 32)], ids=["paper", "dynamic"])
def test_inference_never_waits_for_the_device(settings, grid):
    model, batch = tiny_model(*settings).to("meta"), batch_of(5, 0).to(torch.device("meta"))
    with host_waits() as waits:
        raw = model(*batch.images, TestConfig(max_instances=7), for_ap=True)
    assert not waits
    assert raw.instances.mask_logits.shape == raw.for_ap.mask_logits.shape == (2, 7, grid, grid)


def to_cuda(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda")


def move_to_cuda(model):
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            table.update({name: to_cuda(tensor) for name, tensor in table.items() if tensor is not None})


@pytest.mark.parametrize("settings", [(), BALANCED, DYNAMIC], ids=["paper", "balanced", "dynamic"])
def test_no_host_tensor_meets_a_cuda_tensor(settings):
    model, batch = tiny_model(*settings), batch_of(4, 0)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad(), answering_tolist(FakeTensor, (4, 0)):
        move_to_cuda(model)
        losses = model.losses(batch.map(to_cuda))
    assert {value.device.type for value in (losses.terms | losses.stats).values()} == {"cuda"}


def test_r50_runs_on_cuda_under_autocast(monkeypatch):
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)  # or autocast stays off
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
    config, batch, precisions = load_config("r50_coco"), batch_of(4), set()
    with torch.device("meta"):
        model = UPSNet(config.model, COCO)
    for layer in (model.backbone.stages[3], model.fpn.outputs[0], model.box_head.fc1, model.mask_head.upsample):
        layer.register_forward_hook(lambda *call: precisions.add(call[2].dtype))
    images = Images(torch.empty(1, 800, 1333, 3, dtype=torch.uint8), torch.tensor([[800, 1333]]))
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
        move_to_cuda(model)
        raw = model(*map(to_cuda, images), config.test, for_ap=True)
        with answering_tolist(FakeTensor, (4,)):
            losses = model.losses(batch.map(to_cuda))
    assert precisions == {torch.bfloat16}
    assert (raw.semantic.shape, raw.for_ap.mask_logits.shape) == ((1, 133, 200, 336), (1, 100, 28, 28))
    results = [
        raw.semantic,
        raw.instances.boxes,
        raw.instances.scores,
        raw.instances.mask_logits,
        *losses.terms.values(),
    ]
    assert {(result.device.type, result.dtype) for result in results} == {("cuda", torch.float32)}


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
