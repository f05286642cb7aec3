from collections import Counter
from dataclasses import replace

import pytest
import torch
import torchvision
from torch.utils._python_dispatch import TorchDispatchMode

from tests.model.examples import lively_model, noise
from tests.model.scenes import batch_of, rectangles, tiny_model
from upsnet.config import TestConfig
from upsnet.config.model import BackboneConfig
from upsnet.inference.views import merge_views
from upsnet.model.backbones import ResNet
from upsnet.model.upsnet.sampling import pick, random_keys
from upsnet.model.upsnet.targets import Targets
from upsnet.structures.batch import Batch, Images


@pytest.mark.parametrize("depth", [18, 34, 50, 101])
def test_the_backbone_has_the_kernels_of_torchvision(depth):
    with torch.device("meta"):
        ours, theirs = ResNet(BackboneConfig(depth=depth)), torchvision.models.get_model(f"resnet{depth}")
    assert [p.shape for p in ours.parameters()] == [p.shape for p in theirs.parameters() if p.dim() == 4]
    frozen = {name.split(".convs")[0][:8] for name, p in ours.named_parameters() if not p.requires_grad}
    assert frozen == {"stem.wei", "stages.0"}


def test_a_pass_of_several_images_sums_their_own_losses():
    model, samples = tiny_model(), [rectangles(count, seed=count) for count in (3, 0, 9)]
    together = model.losses(Batch.collate(samples)).terms
    apart = [model.losses(Batch.collate([sample])).terms for sample in samples]
    assert len(together) == 8
    torch.testing.assert_close(together, {name: sum(terms[name] for terms in apart) for name in together})


@pytest.mark.parametrize("norm", ["none", "group"])
@pytest.mark.parametrize("objects", [0, 6])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_losses_stay_in_float32_under_autocast(dtype, objects, norm):
    model, batch = tiny_model(f"model.head_norm={norm}"), batch_of(objects)
    exact = model.losses(batch).terms
    with torch.autocast("cpu", dtype):
        rough = model.losses(batch).terms
    sum(rough.values()).backward()
    assert {loss.dtype for loss in rough.values()} == {torch.float32}
    torch.testing.assert_close(rough["fcn_loss"], exact["fcn_loss"], rtol=0.02, atol=0)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_a_dead_model_shows_in_its_losses_though_its_proposals_are_filtered():
    model = tiny_model()
    model.fpn.laterals[-1].weight.data.fill_(torch.nan)
    losses = model.losses(batch_of(4))
    assert losses.stats["non_finite_proposals"] > 0
    assert all(loss.isnan() for loss in losses.terms.values())


@pytest.mark.parametrize("box", [[9, 9, 3, 3], [5, 5, 5, 5], [-50, -50, -9, -9], [0, 0, 1e9, 1e9]])
def test_a_bad_box_in_the_labels_gives_finite_gradients(box):
    model, batch = tiny_model("model.panoptic_head.keep_fraction=1"), batch_of(3)
    batch.targets[0].boxes[1] = torch.tensor(box)
    sum(model.losses(batch).terms.values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_views_are_brought_back_onto_the_image():
    model, image, size = tiny_model().eval(), rectangles(0, (64, 96)).image, [(64, 96)]
    with torch.no_grad():
        output = model(*Images.stack([image]), TestConfig())
        half = model(*Images.stack([image[::2, ::2]]), TestConfig(), with_instances=False).semantic
    logits = output.semantic
    torch.testing.assert_close(merge_views(logits, size, [(logits, size, False)]), logits)
    torch.testing.assert_close(merge_views(logits, size, [(logits, size, True)]), (logits + logits.flip(3)) / 2)
    merged = output._replace(semantic=merge_views(logits, size, [(half, [(32, 48)], False)]))
    enlarged = torch.nn.functional.interpolate(half, scale_factor=2, mode="bilinear")[..., :24]
    torch.testing.assert_close(merged.semantic, (logits + enlarged) / 2)
    (result,) = model.fuse(merged, TestConfig(), [(31, 50)])
    assert result.ids.shape == result.semantic.shape == (31, 50)


@pytest.mark.parametrize("roi_loss", [False, True])
def test_the_metrics_are_named_without_a_pass(roi_loss):
    model = tiny_model(f"model.semantic_head.roi_loss={roi_loss}")
    losses = model.losses(batch_of(2))
    assert model.metric_names == (*losses.terms, *losses.stats)


def test_parameter_groups():
    model = tiny_model("model.backbone.frozen_stages=2", "model.backbone.deformable_from=5", "model.head_norm=group")
    groups = model.parameter_groups()
    assert list(groups) == [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    for name, group in groups.items():
        is_matrix, in_backbone = model.get_parameter(name).ndim > 1, name.startswith("backbone.")
        is_output = name.split(".")[-2] in ("objectness", "deltas", "scores", "logits", "offset")
        is_hidden = is_matrix and not (is_output or in_backbone)
        stages_above = 3 - int(name.split(".")[2]) if in_backbone else 0
        assert group == (in_backbone, 1, name.endswith("bias"), is_matrix, is_hidden, stages_above)


@pytest.mark.parametrize("training", [False, True])
def test_every_layer_is_called_as_a_module(training):
    model, calls = tiny_model(), Counter()
    layers = {name: module for name, module in model.named_modules() if list(module.parameters(recurse=False))}
    for name, layer in layers.items():
        layer.register_forward_hook(lambda *_, name=name: calls.update([name]))
    model.losses(batch_of(3)) if training else model(*batch_of(3).images, TestConfig())
    assert calls.keys() == layers.keys()


@pytest.mark.parametrize("depth", ["model.backbone.depth=18", "model.backbone.depth=50"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_cpu_is_never_given_a_strided_1x1_convolution(dtype, depth):
    """oneDNN's weight gradient for those corrupts the heap when they have few channels."""
    issued = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.convolution.default:
                issued.add((args[1].shape[-1], args[3][0]))
            return func(*args, **kwargs or {})

    model = tiny_model(depth, "model.backbone.width=4", "model.backbone.stride_in_1x1=true")
    with Recorder(), torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        loss = sum(model.losses(batch_of(3, 2)).terms.values())
    assert {(1, 1), (7, 2)} <= issued
    assert (1, 2) not in issued
    loss.backward()


def busy_model():
    model = lively_model().eval().requires_grad_(False)
    model.box_head.scores.weight *= 8
    model.box_head.scores.weight[0], model.box_head.scores.bias[0] = 0, -3
    model.mask_head.logits.bias += 0.2
    model.semantic_head.logits.bias[2:] += 2
    return model


def test_empty_slots_cost_a_cpu_nothing_and_change_nothing(monkeypatch):
    model, images, regions = busy_model(), Images.stack([noise(60, 90), noise(50, 70, 1)]), []
    model.mask_head.convs[0].register_forward_pre_hook(lambda _, inputs: regions.append(len(inputs[0])))
    test = TestConfig(score_threshold=0.4, max_instances=50)
    sparse = model(*images, test).instances
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)  # which works on every slot, as a GPU does
    full = model(*images, test).instances
    assert regions == [(sparse.scores > 0).sum(), 100]
    assert 0 < regions[0] < 100
    for image in range(2):
        torch.testing.assert_close(vars(sparse[image].above()), vars(full[image].above()), atol=1e-4, rtol=0)


def test_one_pass_serves_every_higher_threshold():
    model, images, counts = busy_model(), Images.stack([noise(60, 90)]), set()
    raw = model(*images, TestConfig(score_threshold=0.05))
    for score in raw.instances[0].above().scores[[0, 3, -1]].tolist():
        test = TestConfig(score_threshold=score + 1e-4, stuff_area_limit=0)
        (again,), (anew,) = (model.fuse(each, test, [(60, 90)]) for each in (raw, model(*images, test)))
        assert torch.equal(again.ids, anew.ids)
        counts.add(len(again.classes))
    assert len(counts) > 1


def test_a_pass_of_mixed_sizes_differs_from_single_images_by_its_padding():
    model = tiny_model()

    def difference(size):
        samples = [rectangles(3, (70, 90)), rectangles(3, size, seed=1)]
        apart = sum(model.losses(Batch.collate([sample])).terms["fcn_loss"] for sample in samples)
        return (model.losses(Batch.collate(samples)).terms["fcn_loss"] - apart).abs()

    assert difference((96, 65)) < 1e-5 < difference((200, 40))


def seeded(*seeds):
    (target,) = batch_of(1).targets
    return Targets(replace(target, seed=seed) for seed in seeds)


def test_random_keys_are_distinct_favour_no_index_and_depend_on_the_seed_alone():
    many = random_keys(300_000, seeded(5, 2**62), "anchors")[1]
    assert len(many.unique()) == 300_000 and many[:9].equal(random_keys(9, seeded(2**62), "anchors")[0])
    winners = random_keys(10, seeded(*range(2000)), "rois").argmax(1)
    assert (winners.bincount(minlength=10) - 200).abs().max() < 55  # four standard deviations


@pytest.mark.parametrize(
    ("positives", "negatives", "expected"),
    [(0, 0, (0, 0)), (0, 50, (0, 16)), (2, 50, (2, 14)), (30, 50, (4, 12)), (30, 3, (4, 3)), (1, 1, (1, 1))],
)
def test_pick_fills_its_slots_without_repeats(positives, negatives, expected):
    kind = torch.tensor([1] * positives + [-1] * negatives + [0] * 3)
    picks = pick(kind[None] == 1, kind[None] == -1, random_keys(len(kind), seeded(0), "test"), 16, 0.25)
    chosen = picks.chosen[picks.used]
    assert kind[chosen].tolist() == [1] * expected[0] + [-1] * expected[1]
    assert len(chosen.unique()) == len(chosen)
    assert picks.positive.sum() == expected[0]
