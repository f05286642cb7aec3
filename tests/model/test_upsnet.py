import pytest
import torch
import torchvision

from tests.model.scenes import batch_of, rectangles, tiny_model
from upsnet.config import TestConfig
from upsnet.config.model import BackboneConfig
from upsnet.model import ResNet, merge
from upsnet.model.sampling import pick, random_keys
from upsnet.structures import Batch, Images

CPU = torch.device("cpu")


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
    model, image = tiny_model().eval(), rectangles(0, (64, 96)).image
    raw = model(*Images.stack([image]), TestConfig())
    torch.testing.assert_close(merge([raw, raw], [False, False]).semantic, raw.semantic)
    torch.testing.assert_close(merge([raw, raw], [False, True]).semantic, (raw.semantic + raw.semantic.flip(3)) / 2)
    merged = merge([raw, model.semantic_only(*Images.stack([image[::2, ::2]]))], [False, False])
    (result,) = model.fuse(merged, TestConfig(), [(31, 50)])
    assert result.ids.shape == result.semantic.shape == (31, 50)


def test_random_keys_are_distinct_and_favour_no_index():
    assert len(random_keys(300_000, 2**62, "anchors", CPU).unique()) == 300_000
    winners = torch.stack([random_keys(10, seed, "rois", CPU).argmax() for seed in range(2000)])
    assert (winners.bincount(minlength=10) - 200).abs().max() < 55  # four standard deviations


@pytest.mark.parametrize(
    ("positives", "negatives", "expected"),
    [(0, 0, (0, 0)), (0, 50, (0, 16)), (2, 50, (2, 14)), (30, 50, (4, 12)), (30, 3, (4, 3)), (1, 1, (1, 1))],
)
def test_pick_fills_its_slots_without_repeats(positives, negatives, expected):
    kind = torch.tensor([1] * positives + [-1] * negatives + [0] * 3)
    picks = pick(kind == 1, kind == -1, random_keys(len(kind), 0, "test", CPU), 16, 0.25)
    chosen = picks.chosen[picks.used]
    assert kind[chosen].tolist() == [1] * expected[0] + [-1] * expected[1]
    assert len(chosen.unique()) == len(chosen)
    assert picks.positive.sum() == expected[0]
