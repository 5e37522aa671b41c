"""Users' own kernels on a GPU. Their inputs are small whole numbers, so every result is exact."""

import pytest
import torch
from cases import skip_unless_runs
from user_kernels import CASES, KERNELS, K, M, N

import tl_ext

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(("name", "kind", "target"), CASES)
def test_kernel(name, kind, target):
    skip_unless_runs(target)
    kernel = tl_ext.compile(KERNELS[name](kind, target), target)
    torch.manual_seed(0)
    a, b, bias = (torch.randint(-2, 3, shape, device="cuda").half() for shape in [(M, K), (N, K), (N,)])
    inputs, product = [a, b], a.double() @ b.double().T
    ramp = torch.arange(M, device="cuda")[:, None] - 2 * torch.arange(N, device="cuda")
    untouched = torch.full_like(product, torch.nan)
    match name:
        case "shuffled":
            inputs, expected = [a, tl_ext.shuffle_weight(b, is_transpose=True)], product.half()
        case "as a fragment":
            expected = (product + ramp).float()
        case "by position":
            expected = (product + ramp).half()
        case "clamped":
            expected = product.clamp(-20, 20).to(torch.int8)
        case "into a batch":
            expected = torch.stack([untouched, product, untouched]).half()
        case "off by three":  # The last tile reaches past the product's columns, where it holds zeros.
            expected = torch.cat([untouched[:, :3], product, torch.zeros_like(product[:, :5])], 1).half()
        case "fused example":
            inputs, expected = [x.bfloat16() for x in (a, b, bias)], (product + bias).relu().bfloat16()
        case _:
            expected = product.half()
    c = torch.full_like(expected, torch.nan if expected.is_floating_point() else -128)
    kernel(*inputs, c)
    torch.testing.assert_close(c, expected, rtol=0, atol=0, equal_nan=True)
