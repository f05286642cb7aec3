"""What the GPU's branch costs in operations, waits and memory. These are counts, so they hold on any machine."""

from types import SimpleNamespace

import pytest
import torch

from tests.emulation import emulated_kernels
from tests.model.scenes import STUFF, THINGS, rectangles, tiny_model
from tests.model.test_devices import answering_tolist
from tests.operators.test_fusion import random_detections
from tools.count_operations import operations, step_operations
from tools.host_waits import host_waits
from upsnet.config import TestConfig, load_config
from upsnet.data.opening import open_training
from upsnet.data.scenes import write_scenes
from upsnet.model.upsnet.network import UPSNet
from upsnet.nms.backends import gpu_branch
from upsnet.operators import deform_tiles
from upsnet.structures.batch import Batch
from upsnet.structures.outputs import ModelOutput
from upsnet.weights.convert.classes import COCO

META = torch.device("meta")


def test_a_training_pass_of_r50_coco_has_at_most_1300_operations():
    with META:
        model = UPSNet(load_config("r50_coco").model, COCO)
    batch = Batch.collate([rectangles(7, (800, 1333))]).to(META)
    for _ in range(2):  # the first folds the norms
        model.zero_grad()
        with gpu_branch(emulated_kernels()), answering_tolist(torch.Tensor, [7]), operations() as counted:
            torch.stack(list(model.losses(batch).terms.values())).sum().backward()
    assert counted.total() <= 1300 and "rsqrt" not in counted
    assert counted["roi_align"] == counted["roi_align_backward"] == 2 + model.config.semantic_head.roi_loss


def test_a_step_of_small_on_four_images_has_about_the_operations_of_one(tmp_path):
    write_scenes(tmp_path, train=4, val=1, size=64)
    sizes = ["train.batch_size=4", "train.images_per_pass=4", "data.sizes=64", "data.crop=[48,48]"]
    config = load_config("small", [f"data.root={tmp_path}", *sizes])
    parts = step_operations(config, open_training(config.data)[0], steps=2)
    assert 1000 < sum(parts.values()) < 2000 and parts["Optimizer"] < 170 and parts["Gradients"] < 30


@pytest.mark.parametrize("smooth", [False, True], ids=["resized", "smooth"])
@pytest.mark.parametrize("kernels", [emulated_kernels, None], ids=["emulated", "cpu"])
def test_fusing_takes_under_100_operations_and_two_waits_for_any_number_of_instances(kernels, smooth):
    model, size, costs = tiny_model(), (64, 96), set()
    test = TestConfig(score_threshold=0.1, stuff_area_limit=0, smooth_outlines=smooth)
    for count in (2, 100, 400):
        slots = random_detections(count, size, STUFF, THINGS)[None]
        raw = ModelOutput(torch.randn(1, STUFF + THINGS, 16, 24), torch.tensor([size]), slots, for_ap=slots)
        with gpu_branch(kernels()) if kernels else torch.no_grad(), host_waits() as waits, operations() as counted:
            model.fuse(raw, test, [(50, 70)])
        costs.add((counted.total(), waits.total()))
    ((total, waited),) = costs
    assert total < 100 and waited == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_temporary_of_the_deformable_head_exceeds_128_megabytes(dtype):
    """On the finest level of an 800x1344 image."""
    shapes = {"input": (1, 256, 200, 336), "offset": (1, 18, 200, 336), "weight": (256, 256, 3, 3)}
    input, offset, weight = (
        torch.empty(shape, device=META, memory_format=torch.channels_last) for shape in shapes.values()
    )
    pixels = []
    kernels = SimpleNamespace(deform_sample=lambda *call: pixels.append(len(call[4])))
    kernels.deform_scatter = kernels.deform_sample
    with Largest() as largest:
        output = deform_tiles.forward(kernels, input.to(dtype), offset, weight, None, [1, 1], [1, 1])
        deform_tiles.backward(kernels, output, input.to(dtype), offset, weight, [1, 1], [1, 1])
    assert 50e6 < largest.bytes <= 128e6 and sum(pixels) == 2 * 200 * 336


class Largest(torch.overrides.TorchFunctionMode):
    bytes = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.bytes = max(self.bytes, result.nbytes)
        return result
