"""Users' own kernels on a GPU and emulated. Their inputs are small whole numbers, so every result is exact."""

import pytest
import torch
from cases import one_in, sampled, skip_unless_runs, with_gpu_marks
from user_kernels import CASES, KERNELS, K, M, N

import tl_ext


@pytest.mark.parametrize(("name", "kind", "target"), with_gpu_marks(one_in(5, CASES), target_at=2))
def test_on_a_gpu(name, kind, target):
    skip_unless_runs(target)
    assert_right(name, target, tl_ext.compile(KERNELS[name](kind, target)), "cuda")


EXAMPLES = [case for case in CASES if case[0] == "example" and case[1:] != ("warp", "sm_90a")]


@pytest.mark.parametrize(("name", "kind", "target"), sampled(CASES, EXAMPLES[::2] + CASES[::23]))
def test_emulated(name, kind, target):
    assert_right(name, target, tl_ext.compile(KERNELS[name](kind, target)).emulate, "cpu")


def assert_right(name, target, run, device):
    a, b, bias = (torch.randint(-2, 3, shape, device=device).half() for shape in [(M, K), (N, K), (N,)])
    inputs, product = [a, b], a.double() @ b.double().T
    ramp = torch.arange(M, device=device)[:, None] - 2 * torch.arange(N, device=device)
    untouched = torch.full_like(product, torch.nan)
    match name:
        case "shuffled":
            inputs, expected = [a, tl_ext.shuffle_weight(b, is_transpose=True, target=target)], product.half()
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
    run(*inputs, c)
    torch.testing.assert_close(c, expected, rtol=0, atol=0, equal_nan=True)
