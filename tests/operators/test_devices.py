"""What a GPU needs of the operators: no wait for the host, and sound behaviour under tracing and graph capture."""

import subprocess
import sys

import torch
from torch._subclasses import FakeTensorMode

from tests.nms.fixtures import needs_gpu
from tests.operators.test_proposals import random_case
from upsnet.nms import padded_nms
from upsnet.operators import deform_conv2d, pyramid_proposal, pyramid_roi_align, upsampled_cross_entropy


def use_every_operator(device):
    """Gives a loss and the tensors that it depends on."""
    new = {"device": device}
    levels = [torch.randn(2, 12, 64 // stride, 64 // stride, **new) for stride in (4, 8, 16, 32)]
    weight, offset = torch.randn(5, 12, 3, 3, **new), torch.randn(2, 18, 16, 16, **new)
    leaves = [tensor.requires_grad_(torch.is_grad_enabled()) for tensor in (*levels, weight, offset)]
    logits = [level.narrow(1, 0, 3) for level in levels]
    shapes, sizes = torch.full((4, 3, 2), 20.0, **new), torch.full((2, 2), 64, **new)
    found = pyramid_proposal(logits, levels, shapes, [4, 8, 16, 32], sizes, pre_nms=50, post_nms=10, iou_threshold=0.7)
    boxes = found.boxes.flatten(0, 1)
    keep, _ = padded_nms(boxes, found.scores.flatten(), 0.5, 6)
    crops = pyramid_roi_align(levels, boxes.index_select(0, keep), keep // 10, 7)
    semantic = deform_conv2d(levels[0], offset, weight, padding=1)
    labels = torch.randint(-1, 5, (60, 64), **new)
    return crops.sum() + upsampled_cross_entropy(semantic.select(0, 0), labels), leaves


def test_forward_and_backward_need_no_values():
    """A meta tensor has no values, so any operation that would make a GPU's host wait fails on it."""
    loss, leaves = use_every_operator("meta")
    assert [grad.shape for grad in torch.autograd.grad(loss, leaves)] == [leaf.shape for leaf in leaves]


def test_forward_on_fake_cuda_tensors():
    with FakeTensorMode(), torch.no_grad():
        assert use_every_operator("cuda")[0].device.type == "cuda"


def test_fake_implementations_describe_the_real_outputs(seeded):
    case, ops = random_case(), torch.ops.upsnet
    image, weight, offset = torch.randn(2, 3, 5, 6), torch.randn(4, 3, 3, 3), torch.randn(2, 18, 5, 6)
    boxes, index = 20 * torch.rand(3, 4), torch.tensor([0, 1, 0])
    for operator, arguments in {
        ops.nms: (boxes, torch.rand(3), 0.5, 5),
        ops.pyramid_proposal: (case.logits, case.deltas, case.shapes, case.strides, case.sizes, 20, 10, 0.7, 0.0),
        ops.deform_conv2d: (image, offset, weight, None, [1, 1], [1, 1]),
        ops.deform_conv2d_backward: (torch.randn(2, 4, 5, 6), image, offset, weight, [1, 1], [1, 1]),
        ops.conv3x3: (image, weight, None),
        ops.conv3x3_weight_gradient: (torch.randn(2, 4, 5, 6), image),
        ops.roi_align: ([image], [4], boxes, index, 2, False),
        ops.roi_align_backward: (torch.randn(3, 3, 2, 2), list(image.shape), [4], boxes, index, False),
        ops.upsampled_cross_entropy: (image[0], torch.zeros(20, 24, dtype=torch.int64)),
    }.items():
        torch.library.opcheck(operator.default, arguments, test_utils=["test_schema", "test_faketensor"])


def test_the_operators_need_only_torch_torchvision_and_numpy():
    others = ["cv2", "yaml", "pydantic", "rich", "pycocotools", "safetensors", "huggingface_hub", "horovod"]
    program = f"import sys; sys.modules.update(dict.fromkeys({others})); import upsnet.operators, upsnet.doctor"
    subprocess.run([sys.executable, "-c", program], check=True)


@needs_gpu
def test_nothing_makes_the_host_wait():
    use_every_operator("cuda")  # the self-check waits, once
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss, _ = use_every_operator("cuda")
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@needs_gpu
def test_a_cuda_graph_replays_proposals_on_new_input(seeded):
    static = random_case()
    static.logits, static.deltas = ([level.cuda() for level in levels] for levels in (static.logits, static.deltas))
    static.shapes, static.sizes = static.shapes.cuda(), static.sizes.cuda()
    static.run("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = static.run("cuda")
    for _ in range(3):
        for level in static.logits + static.deltas:
            level.normal_(0, 0.3)
        graph.replay()
        torch.testing.assert_close([tensor.cpu() for tensor in captured], list(static.run("cpu")), rtol=0, atol=1e-3)


@needs_gpu
def test_work_goes_to_the_inputs_card_and_its_current_stream(seeded):
    current, last = torch.cuda.current_device(), torch.device("cuda", torch.cuda.device_count() - 1)

    def late(level):
        torch.cuda._sleep(10**7)  # a kernel on another stream would run ahead of its input
        return level + 0

    with torch.cuda.stream(torch.cuda.Stream(last)):
        random_case().check(last, late)
    random_case().check(last)
    assert torch.cuda.current_device() == current
