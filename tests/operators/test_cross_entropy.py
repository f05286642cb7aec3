import pytest
import torch
from torch.nn import functional as F

from tests.emulation import emulated_kernels
from tests.operators.reference import (
    assert_matches,
    assert_repeats_bit_for_bit,
    assert_works_under_autocast,
    values_and_gradients,
)
from upsnet.errors import InputError
from upsnet.nms.backends import gpu_branch
from upsnet.operators import cross_entropy, upsampled_cross_entropy


def loss_on(labels):
    return lambda logits: upsampled_cross_entropy(logits, labels.to(logits.device))


def plain_loss_on(labels):
    def loss(logits):
        upsampled = F.interpolate(logits[None], scale_factor=4, mode="bilinear", align_corners=False)
        cropped = upsampled[:, :, : labels.shape[0], : labels.shape[1]]
        return F.cross_entropy(cropped, labels[None], ignore_index=-1, reduction="sum")

    return loss


@pytest.mark.parametrize(
    ("shape", "label_shape"),
    [
        ((6, 8, 16), (32, 64)),
        ((133, 5, 7), (17, 26)),
        ((2, 1, 1), (4, 4)),
        ((3, 9, 35), (1, 139)),
        ((19, 7, 15), (23, 2)),
        ((1, 2, 3), (8, 12)),
    ],
)
@pytest.mark.parametrize("spread", [1, 40])
def test_agrees_with_upsampling_first(device, shape, label_shape, spread):
    labels = torch.randint(-1, shape[0], label_shape)
    assert_matches(loss_on(labels), plain_loss_on(labels), [spread * torch.randn(shape)], device)


@pytest.mark.parametrize("rows", [1, 2, 3])
def test_bands_of_the_torch_path_join_exactly(device, monkeypatch, rows):
    monkeypatch.setattr(cross_entropy, "BAND_ELEMENTS", rows * 5 * 6 * 16)
    labels = torch.randint(-1, 5, (26, 21))
    assert_matches(loss_on(labels), plain_loss_on(labels), [torch.randn(5, 8, 6)], device)


def test_a_slice_of_a_channels_last_batch(device):
    labels = torch.randint(-1, 4, (40, 30))[::2]
    batch = torch.randn(2, 4, 6, 9).contiguous(memory_format=torch.channels_last)
    assert_matches(lambda x: loss_on(labels.int())(x[1]), lambda x: plain_loss_on(labels)(x[1]), [batch], device)


def test_gradcheck_in_float64(seeded):
    logits = torch.randn(3, 2, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(loss_on(torch.randint(-1, 3, (7, 12))), [logits])


@pytest.mark.parametrize("labels", [torch.full((8, 8), -1), torch.zeros(0, 0, dtype=torch.int64)], ids=["void", "none"])
def test_nothing_labelled_costs_nothing(device, labels):
    loss, gradient = values_and_gradients(loss_on(labels), [torch.randn(3, 2, 2)], device)
    assert loss == 0 and not gradient.any()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("channel", [0, 1, 2])
def test_a_non_finite_logit_is_not_hidden(device, poison, channel):
    logits = torch.randn(3, 4, 4)
    logits[channel, 2, 1] = poison
    loss, gradient = values_and_gradients(loss_on(torch.ones(16, 16, dtype=torch.int64)), [logits], device)
    assert not loss.isfinite() and not gradient.isfinite().all()


@pytest.mark.parametrize("label", [-2, 3, 2**32])
def test_the_cpu_refuses_a_label_out_of_range(cpu_kernels, set_threads, label):
    set_threads(2)  # the error must cross from a worker thread
    with pytest.raises(ValueError, match=f"`labels` holds {label}, and the logits have 3 classes"):
        upsampled_cross_entropy(torch.zeros(3, 4, 4), torch.full((16, 16), label))


@pytest.mark.parametrize("label", [-2, 3, 2**32])
def test_the_emulated_gpu_answers_a_label_out_of_range_with_nan(label):
    with gpu_branch(emulated_kernels()):
        assert upsampled_cross_entropy(torch.zeros(3, 4, 4), torch.full((16, 16), label)).isnan()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_keeps_the_loss_in_float32(device, dtype):
    loss = loss_on(torch.randint(-1, 5, (24, 24)))
    assert assert_works_under_autocast(loss, [torch.randn(5, 6, 6)], device, dtype) == torch.float32


def test_deterministic(cpu_kernels, set_threads):
    assert_repeats_bit_for_bit(loss_on(torch.randint(-1, 9, (160, 160))), [torch.randn(9, 40, 40)], set_threads)


def test_bad_arguments_are_named():
    with pytest.raises(InputError, match="exceed 4 times"):
        upsampled_cross_entropy(torch.zeros(3, 2, 2), torch.zeros(9, 8, dtype=torch.int64))
    with pytest.raises(InputError, match="`labels` must hold integers"):
        upsampled_cross_entropy(torch.zeros(3, 2, 2), torch.zeros(8, 8))
