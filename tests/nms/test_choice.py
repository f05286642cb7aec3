"""Checking, timing and choosing each kernel, with the emulated ones standing on a pretended card."""

import pytest
import torch

from tests.nms.fixtures import CPU, needs_gpu
from tests.nms.test_backends import CARD, card  # noqa: F401
from upsnet.errors import InputError
from upsnet.model.precision import with_tf32
from upsnet.nms import backends, choice
from upsnet.nms.choice import CHOICES, DTYPES, SETTING, Choice
from upsnet.operators import panoptic_argmax  # noqa: F401  (adds the choices)
from upsnet.storage import cache_folder

ROI_ALIGN, REAL_SECONDS = CHOICES["roi_align"], Choice.seconds
# Each kernel, and a slight error in one of the tensors that it fills.
FAULTS = [
    ("deform_conv", "deform_sample", lambda arguments: arguments[4][-1].zero_()),
    ("deform_conv", "deform_scatter", lambda arguments: arguments[5].mul_(1.05)),
    ("deform_conv", "deform_scatter", lambda arguments: arguments[6][1, 2, 4].zero_()),
    ("deform_conv", "deform_scatter", lambda arguments: arguments[4].mul_(1.05)),
    *(("roi_align", "roi_align", lambda arguments, level=level: arguments[0][level].mul_(1.1)) for level in range(4)),
    ("roi_align", "roi_align", lambda arguments: arguments[0][0][0, 0, 0].fill_(torch.nan)),
    ("cross_entropy", "cross_entropy", lambda arguments: arguments[2][:, -1].mul_(0.8)),
    *(("fusion", "fuse", lambda arguments, part=part: arguments[3][part][-1].add_(1)) for part in range(4)),
]


@pytest.fixture
def timed(card, monkeypatch):  # noqa: F811
    """The times that the card reports, and a count of the measurements."""

    class Clock:
        times, measurements = choice.Times(ours=1.0, torch=2.0), 0

    def seconds(*_):
        Clock.measurements += 1
        return Clock.times

    monkeypatch.setattr(Choice, "seconds", seconds)
    return Clock


def in_a_new_process(dtype=torch.float32):
    choice._decision.cache_clear()
    return ROI_ALIGN.takes_kernel(CARD, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", CHOICES)
def test_sound_kernels_pass_in_silence_under_any_mode_of_the_caller(timed, caplog, name, dtype):
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        assert CHOICES[name].takes_kernel(CARD, dtype)
    assert not caplog.records and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(("name", "kernel", "damage"), FAULTS)
def test_a_wrong_kernel_is_named_once_and_not_used(card, monkeypatch, caplog, name, kernel, damage):  # noqa: F811
    sound = getattr(card, kernel)

    def wrong(*arguments, **named):
        result = sound(*arguments, **named)
        if named.get("backward", True):
            damage(arguments)
        return result

    monkeypatch.setattr(card, kernel, wrong)
    monkeypatch.setenv(SETTING, "ours")
    assert not any(CHOICES[name].takes_kernel(CARD, torch.float32) for _ in range(2))
    (record,) = caplog.records
    assert f"`{name}` kernel gives wrong results in float32 on the Pretended H100" in record.message


def test_a_kernel_that_does_not_launch_is_not_used(card, caplog):  # noqa: F811
    assert backends.box_kernels(CARD)
    card.controls.fail_call(1, 719)
    assert not in_a_new_process() and "does not run in float32" in caplog.text


def test_the_faster_is_used_and_each_kind_of_card_and_precision_is_timed_once(timed, monkeypatch):
    assert in_a_new_process()
    timed.times = choice.Times(ours=3.0, torch=2.0)
    assert in_a_new_process() and ROI_ALIGN.takes_kernel(torch.device("cuda", 1), torch.float32)
    assert timed.measurements == 1
    assert not in_a_new_process(torch.bfloat16)
    with with_tf32(True, CARD):
        assert in_a_new_process() and CHOICES["deform_conv"].precision(torch.float32) == "tf32"
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Another card")
    assert not in_a_new_process() and timed.measurements == 3


@pytest.mark.parametrize("damage", [lambda text: text.replace("1.0", "9.0"), lambda text: text[:20], lambda _: "{}"])
def test_damaged_times_are_measured_again(timed, damage):
    in_a_new_process()
    (file,) = (cache_folder() / "kernels").iterdir()
    file.write_text(damage(file.read_text()))
    assert in_a_new_process() and in_a_new_process() and timed.measurements == 2


def test_a_cache_that_cannot_be_written_costs_only_time(timed):
    cache_folder().write_text("a file")
    assert in_a_new_process() and in_a_new_process() and timed.measurements == 2


@pytest.mark.parametrize(
    ("side", "error", "faulty"),
    [
        (0, torch.OutOfMemoryError, False),
        (1, torch.OutOfMemoryError, False),
        (1, RuntimeError, False),
        (0, RuntimeError, True),
    ],
)
def test_only_its_own_failure_in_the_timing_counts_against_a_kernel(card, monkeypatch, side, error, faulty):  # noqa: F811
    def fail(*_):
        raise error("it failed")

    def trial(inputs, large):
        paths = [lambda *_: [torch.ones(1)]] * 2
        paths[side] = fail if large else paths[side]
        return choice.Trial(*paths)

    monkeypatch.setattr(Choice, "seconds", REAL_SECONDS)
    monkeypatch.setitem(CHOICES, "roi_align", None)  # so that the real one is put back
    decision = Choice("roi_align", trial).decision(CARD, torch.float32)
    assert (decision.ours, decision.faulty) == (not faulty, faulty) and not cache_folder().exists()


@pytest.mark.parametrize(
    ("setting", "ours"),
    [("ours", True), ("torch", False), ("torch, roi_align=ours", True), ("ours,roi_align=torch,fusion=auto", False)],
)
def test_the_setting_fixes_the_choice_without_timing(timed, monkeypatch, setting, ours):
    timed.times = choice.Times(ours=2.0 if ours else 0.5, torch=1.0)
    monkeypatch.setenv(SETTING, setting)
    assert in_a_new_process() == ours and not timed.measurements


@pytest.mark.parametrize("setting", ["fast", "nms=torch", "roi_align", "roi_align="])
def test_a_mistyped_setting_is_refused(timed, monkeypatch, setting):
    monkeypatch.setenv(SETTING, setting)
    with pytest.raises(InputError, match=f"UPSNET_KERNELS holds '{setting}'. Write auto, ours or torch"):
        in_a_new_process()


def test_deterministic_mode_keeps_off_the_kernels_that_add_atomically(timed, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    taken = {name for name, each in CHOICES.items() if each.takes_kernel(CARD, torch.float32)}
    assert taken == {"cross_entropy", "fusion"}


@pytest.mark.parametrize("name", ["deform_conv", "roi_align", "cross_entropy"])
def test_the_large_trials_are_well_formed(name):
    """On tensors without values, as the emulation would take minutes."""

    class Hollow(choice.Inputs):
        def integers(self, stop, *shape):
            return torch.empty(shape, dtype=torch.long, device="meta")

    inputs = Hollow(torch.device("meta"), torch.bfloat16)
    assert all(result.is_meta for result in CHOICES[name].trial(inputs, True).by_torch())


def test_the_clock_skips_the_warm_up_and_takes_the_shortest(monkeypatch):
    ticks = iter([0, 0.1, 1, 5, 5, 7, 7, 10, 10, 19, 19, 24])
    monkeypatch.setattr(choice.time, "perf_counter", lambda: next(ticks))
    assert choice.best_seconds(lambda: None, CPU) == 2


@needs_gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", CHOICES)
def test_on_a_card_each_kernel_passes_and_is_timed(name, dtype):
    decision = CHOICES[name].decision(CARD, dtype)
    assert not decision.faulty and "against" in decision.reason
