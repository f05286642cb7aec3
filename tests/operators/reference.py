"""What the tests of the differentiable operators share."""

import torch


def values_and_gradients(operator, tensors, device="cpu", dtype=torch.float32):
    """The output and its gradients, for an output gradient that depends only on the output's shape."""
    leaves = [tensor.to(device, dtype).detach().requires_grad_() for tensor in tensors]
    output = operator(*leaves)
    grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    gradients = torch.autograd.grad(output, leaves, grad.to(output), materialize_grads=True)
    return [result.detach().cpu() for result in (output, *gradients)]


def assert_matches(operator, reference, tensors, device, tolerance=2e-5):
    """Compares with a reference that runs in float64. The tolerance is a share of each result's largest value."""
    expected = values_and_gradients(reference, tensors, dtype=torch.float64)
    for found, wanted in zip(values_and_gradients(operator, tensors, device), expected, strict=True):
        scale = max(wanted.abs().max(), 1e-3) if wanted.numel() else 0
        torch.testing.assert_close(found.double(), wanted, rtol=0, atol=tolerance * float(scale))


def assert_repeats_bit_for_bit(operator, tensors, set_threads):
    """On several threads, where a race would show. Their results also match one thread's, up to rounding."""
    set_threads(1)
    alone = values_and_gradients(operator, tensors)
    set_threads(5)
    first, *others = (values_and_gradients(operator, tensors) for _ in range(4))
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    for found, wanted in zip(first, alone, strict=True):
        torch.testing.assert_close(found, wanted, rtol=0, atol=1e-5 * float(wanted.abs().max()))


def assert_works_under_autocast(operator, tensors, device, dtype):
    """Half-precision input gives the float32 result of that input, rounded once. Returns the output's dtype."""
    rounded = [tensor.to(dtype) for tensor in tensors]
    expected = values_and_gradients(operator, rounded, device)

    def autocast(*leaves):
        with torch.autocast(device.type, dtype):
            return operator(*leaves)

    results = values_and_gradients(autocast, rounded, device, dtype)
    for found, wanted in zip(results, expected, strict=True):
        atol = 2 * torch.finfo(dtype).eps * float(wanted.abs().max())
        torch.testing.assert_close(found.float(), wanted, rtol=0, atol=atol)
    return results[0].dtype
