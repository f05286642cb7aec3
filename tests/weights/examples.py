import torch

from upsnet.structures.categories import Categories, Category


def categories(stuff, things):
    return Categories(tuple(Category(id, name, id >= len(stuff)) for id, name in enumerate([*stuff, *things])))


@torch.no_grad()
def vary(model):
    """Randomise the biases and norm statistics, which start out all alike and so would hide a mix-up."""
    for name, tensor in model.state_dict().items():
        if name.endswith(("bias", "running_mean")):
            tensor.normal_(0, 0.02)
        elif tensor.ndim == 1:
            tensor.uniform_(*((0.8, 1.2) if name.endswith("running_var") else (0.4, 0.6)))
    return model.eval()
