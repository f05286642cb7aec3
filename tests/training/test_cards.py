"""Training's branches for GPUs, run against a mock of `torch.cuda`. No GPU takes part."""

from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from upsnet.config import load_config
from upsnet.errors import InputError
from upsnet.model.precision import _tf32_set_to, best_precision
from upsnet.training.optimizer import orthogonalised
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
            if operator in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
                products.add((args[0].device.type, args[0].dtype, torch.backends.cuda.matmul.fp32_precision))
            return operator(*args, **kwargs or {})

    with _tf32_set_to(tf32), FakeTensorMode(), Watching():
        assert orthogonalised(torch.empty(shape, device="cuda")).shape == shape
    assert products == {("cuda", torch.float32, "ieee")}
