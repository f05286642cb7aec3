"""Training's branches for GPUs, run against a mock of `torch.cuda`. No GPU takes part."""

from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from upsnet.config import TrainConfig, load_config
from upsnet.config.loading import updated
from upsnet.data.autoconfig.fitting import fit_to_data
from upsnet.data.dataset.samples import TrainingSamples
from upsnet.data.opening import open_training
from upsnet.errors import InputError
from upsnet.model import ParameterGroup
from upsnet.model.precision import _tf32_set_to, best_precision
from upsnet.structures.arrays import padded_size
from upsnet.training import resume
from upsnet.training.optimizer import Optimizer
from upsnet.training.run import with_precision
from upsnet.weights.model_file import read_model

CAPABILITIES = {"P100": (6, 0), "V100": (7, 0), "T4": (7, 5), "A100": (8, 0), "H100": (9, 0)}


@pytest.fixture
def ranks(monkeypatch):
    """Makes the first rank of a cluster that has one of the named cards for each rank."""

    def ranks(*cards):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: cards[device.index])
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: CAPABILITIES[cards[device.index]])
        first, *others = (torch.device("cuda", index) for index in range(len(cards)))
        return SimpleNamespace(device=first, allgather=lambda mine: [mine, *map(best_precision, others)])

    return ranks


@pytest.mark.parametrize(
    ("cards", "precision"),
    [("P100", "float32"), ("V100", "float16"), ("T4", "float16"), ("A100", "bfloat16"), ("H100 T4", "float16")],
)
def test_large_takes_the_best_precision_that_every_card_has(ranks, cards, precision):
    assert with_precision(load_config("large"), ranks(*cards.split())).train.precision == precision


@pytest.mark.parametrize("key", ["train.precision", "test.precision"])
def test_emulated_bfloat16_is_refused_before_training(ranks, key):
    config = load_config("large", [f"{key}=bfloat16"])
    assert with_precision(config, ranks("A100")).train.precision == "bfloat16"
    with pytest.raises(InputError, match=f"the T4 lacks. Set `{key}=float16`"):
        with_precision(config, ranks("T4"))


def test_a_run_stores_the_precision_that_it_took(train):
    result = train("train.steps=1", "train.precision=auto")
    assert read_model(result.weights).config.train.precision == "float32"
    assert train("train.steps=1", "train.precision=auto") == result


@pytest.mark.parametrize("tf32", [True, False])
@pytest.mark.parametrize("shape", [(4, 9), (9, 4)])
def test_muon_multiplies_in_full_float32_on_a_gpu_whatever_a_ranks_tf32_setting(shape, tf32):
    products = set()

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if "mm" in operator.__name__:
                products.add((args[0].device.type, args[0].dtype, torch.backends.cuda.matmul.fp32_precision))
            return operator(*args, **kwargs or {})

    with _tf32_set_to(tf32), FakeTensorMode(), Watching():
        weights, groups = {"w": torch.empty(shape, device="cuda")}, {"w": ParameterGroup(hidden_matrix=True)}
        Optimizer(weights, groups, TrainConfig(optimizer="muon")).update({"w": torch.empty_like(weights["w"])}, 0.1)
    assert products == {("cuda", torch.float32, "ieee")}


@pytest.mark.parametrize(
    ("settings", "micro_batch"),
    [
        (["data.crop=[48,48]"], 2),
        (["data.crop=[48,48]", "train.batch_size=8"], 8),
        (["data.crop=[700,700]", "data.scale=20", "train.batch_size=8"], 2),
        (["data.crop=[60,60]"], 2),  # the scale's jitter makes some samples smaller, but all are padded to 64
        (["data.crop=[70,70]"], 1),
        (["data.crop=null"], 1),
    ],
)
def test_small_groups_crops_of_one_size_and_loads_in_workers_on_a_gpu_only(scenes, settings, micro_batch):
    config = load_config("small", [f"data.root={scenes}", "data.sizes=64", "data.max_size=200", *settings])
    split = open_training(config.data)[0]
    cpu, gpu = (fit_to_data(config, split, on_gpu) for on_gpu in (False, True))
    assert (cpu.train.images_per_pass, cpu.data.workers) == (1, 0)
    assert gpu.train.images_per_pass == micro_batch and 2 <= gpu.data.workers <= 4
    assert updated(gpu, {"train.images_per_pass": 1, "data.workers": 0}) == cpu
    samples = TrainingSamples(split, gpu.data, 0)
    assert micro_batch == 1 or len({padded_size(samples.draw(n)[0].image.shape[:2], 32) for n in range(8)}) == 1


def test_a_resumed_run_keeps_its_micro_batch_and_fits_its_workers_again(train, monkeypatch):
    settings = ["data.workers=auto", "train.images_per_pass=auto", "data.crop=[48,48]", "train.validate_every=null"]
    with monkeypatch.context() as patch:
        patch.setattr(resume, "fit_to_data", lambda config, split, _: fit_to_data(config, split, on_gpu=True))
        first = read_model(train(*settings, "train.steps=1").weights).config
    second = read_model(train(*settings, "train.steps=2").weights).config
    assert [(each.train.images_per_pass, each.data.workers) for each in (first, second)] == [(2, 2), (2, 0)]
