"""Compare one training pass on a GPU with the same pass on the CPU: every loss, and every module's gradient.

    python tools/compare_devices.py r50_coco data.root=FOLDER [key=value ...]

With `--device cpu`, the second pass runs on the CPU too, through the torch code that a GPU falls back on.
"""

import argparse
import copy
import os
import sys
from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from upsnet.config import load_config
from upsnet.data.autoconfig.fitting import fit_to_data
from upsnet.data.dataset.samples import TrainingSamples
from upsnet.data.opening import open_training
from upsnet.model.precision import with_tf32
from upsnet.model.upsnet.network import UPSNet
from upsnet.nms.backends import gpu_branch
from upsnet.nms.choice import SETTING
from upsnet.operators import Proposals
from upsnet.structures.batch import Batch
from upsnet.weights.initial import initialise

# Relative. Rounding also switches a few ReLUs, which moves gradients more than losses.
LOSS_TOLERANCE, GRADIENT_TOLERANCE = 2e-3, 2e-2


def one_pass(model: UPSNet, batch: Batch) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The losses, and the flat gradient of each top-level module, on the CPU."""
    losses = model.losses(batch).terms
    torch.stack(list(losses.values())).sum().backward()
    gradients = {}
    for name, module in model.named_children():
        if parts := [parameter.grad.flatten() for parameter in module.parameters() if parameter.grad is not None]:
            gradients[f"the gradient of {name}"] = torch.cat(parts).cpu()
    return {name: loss.detach().cpu() for name, loss in losses.items()}, gradients


def largest_error(wanted: dict[str, Tensor], found: dict[str, Tensor]) -> tuple[float, str]:
    """The largest relative difference, and whose it is. A NaN counts as infinite."""
    errors = {name: (found[name] - value).norm() / value.norm().clamp(min=1e-8) for name, value in wanted.items()}
    return max((error.nan_to_num(nan=torch.inf).item(), name) for name, error in errors.items())


def compare(model: UPSNet, batch: Batch, device: torch.device) -> tuple[bool, str]:
    """Whether the passes agree, and by how much they differ."""
    other, propose, proposals = copy.deepcopy(model).to(device), model.rpn.propose, list[Proposals]()

    def remember(*arguments: Any) -> Proposals:
        proposals.append(propose(*arguments))
        return proposals[0]

    with patch.object(model.rpn, "propose", remember):
        wanted = one_pass(model, batch)
    # Rounding may swap two proposals of nearly equal score, and the passes would then sample different RoIs.
    same = Proposals(*(tensor.to(device) for tensor in proposals[0]))
    branch = gpu_branch() if device.type == "cpu" else nullcontext()
    with patch.object(other.rpn, "propose", return_value=same), branch, with_tf32(False, device):
        found = one_pass(other, batch.to(device))
    (loss_error, loss), (gradient_error, gradient) = map(largest_error, wanted, found)
    agree = loss_error < LOSS_TOLERANCE and gradient_error < GRADIENT_TOLERANCE
    return agree, f"worst: {loss} by {loss_error:.1e}, {gradient} by {gradient_error:.1e}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiment")
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--device", default="cuda", type=torch.device)
    args = parser.parse_intermixed_args()

    os.environ.setdefault(SETTING, "ours")  # also those of our kernels that are the slower on this card
    config = load_config(args.experiment, args.settings)
    split, _ = open_training(config.data)
    config = fit_to_data(config, split)
    torch.manual_seed(config.train.seed)
    model = UPSNet(config.model, split.categories)
    initialise(model, config)
    samples = TrainingSamples(split, config.data, config.train.seed)
    agree, summary = compare(model, Batch.collate([samples.draw(number)[0] for number in range(2)]), args.device)
    print(summary)
    return int(not agree)


if __name__ == "__main__":
    sys.exit(main())
