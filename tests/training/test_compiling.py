"""`train.compile`, with the CPU's compiler."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch._dynamo.utils import counters

from tests.emulation import emulated_kernels
from tests.model.scenes import rectangles, tiny_model
from tests.nms.test_backends import CARD, card  # noqa: F401
from upsnet.config import load_config
from upsnet.errors import UpsnetError
from upsnet.model.precision import with_tf32
from upsnet.model.upsnet.network import UPSNet
from upsnet.nms.backends import gpu_branch
from upsnet.operators.deform_conv import CHOICE
from upsnet.structures.batch import Batch
from upsnet.training.step import CompiledModules
from upsnet.weights.convert.classes import COCO

# Every size to which an image with a shorter side of 800 and a longer one of at most 1333 is padded.
WIDE = [(800, width) for width in range(800, 1345, 32)] + [(height, 1344) for height in range(192, 800, 32)]
COCO_SIZES = WIDE + [size[::-1] for size in WIDE]


@pytest.fixture(autouse=True)
def fresh_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()
    counters.clear()
    yield
    torch.compiler.reset()


def compile_with(monkeypatch, backend):
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, options: real(function, backend=backend))


@pytest.mark.parametrize("experiment", [pytest.param("r50_coco", marks=pytest.mark.slow), "r101_dcn_coco"])
def test_all_of_cocos_sizes_take_one_graph_each_for_the_backbone_and_the_fpn(monkeypatch, experiment):
    compiler = CompileCounter()
    compile_with(monkeypatch, compiler)
    with torch.device("meta"):
        model = UPSNet(load_config(experiment, ["model.backbone.depth=50"]).model, COCO)
    with CompiledModules(model, enabled=True).in_use():
        for size in COCO_SIZES[::3]:
            pixels = torch.empty(1, *size, 3, dtype=torch.uint8, device="meta")
            assert model.features(pixels, torch.empty(1, 2, device="meta")).levels[0].shape[3] == size[1] // 4
    assert compiler.frame_count == 2 and not counters["graph_break"]


@pytest.mark.slow
def test_compiled_passes_give_the_plain_gradients_at_every_size_with_no_recompilation():
    # Any narrower, and some maps would straddle the size at which torch's CPU convolution changes its method.
    backbone = ["model.backbone.width=16", "model.backbone.norm=frozen", "model.backbone.frozen_stages=4"]
    plain = tiny_model(*backbone, "model.head_norm=none")
    model = copy.deepcopy(plain)
    compiled = CompiledModules(model, enabled=True)
    for size in [(800, 800), (800, 1333), (1067, 800), (450, 1333)]:
        batch, results = Batch.collate([rectangles(3, size)]), []
        for each in (plain, model):
            each.zero_grad()
            with compiled.in_use():
                levels = each.features(*batch.images).levels  # the heads would sample other regions after rounding
                loss = sum(level.square().mean() for level in levels)
                loss.backward()
            results.append([loss, *(parameter.grad for parameter in each.parameters() if parameter.grad is not None)])
        for wanted, found in zip(*results, strict=True):
            assert (found - wanted).norm() <= 2e-3 * wanted.norm()
    assert counters["stats"]["unique_graphs"] == 2 and not counters["graph_break"]
    assert "forward" not in vars(model.backbone) and model.state_dict().keys() == plain.state_dict().keys()


@pytest.mark.parametrize("branch", ["cpu", pytest.param("emulated", marks=pytest.mark.slow)])
def test_our_operators_go_into_the_graph_under_autocast_and_tf32(monkeypatch, branch):
    compile_with(monkeypatch, "aot_eager")
    model = tiny_model(
        "model.backbone.deformable_from=5", "model.backbone.frozen_stages=4", "model.backbone.norm=frozen"
    )
    kernels = gpu_branch(emulated_kernels()) if branch == "emulated" else nullcontext()
    with kernels, with_tf32(True, torch.device("cuda")), CompiledModules(model, True).in_use():
        for size in [(96, 96), (96, 130)]:
            with torch.autocast("cpu", torch.bfloat16):
                levels = model.features(*Batch.collate([rectangles(1, size)]).images).levels
            sum(level.sum() for level in levels).backward()
    assert model.backbone.stages[3][0].convs[1].offset.weight.grad.any()
    assert counters["stats"]["unique_graphs"] == 2 and not counters["graph_break"]


def test_a_cards_choice_is_made_while_tracing_and_breaks_no_graph(card):  # noqa: F811
    def twice_if_ours(values):
        return values * (1 + CHOICE.takes_kernel(CARD, torch.bfloat16))

    assert torch.compile(twice_if_ours, backend="eager", fullgraph=True)(torch.ones(())) == 2


def test_a_compiler_that_fails_gives_one_message_with_the_way_on(train, monkeypatch):
    def broken(graph, inputs):
        raise OSError("no compiler")

    compile_with(monkeypatch, broken)
    with pytest.raises(UpsnetError, match=r"no compiler.*`train.compile=false`"):
        train("train.compile=true")
