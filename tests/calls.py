"""Data and references for the tests of linear and matmul."""

import pytest
import torch
from cases import sampled
from torch.nn import functional

import tl_ext
from tl_ext.bench.reference import SCALING_ERROR, summation_error
from tl_ext.intrinsics.device import resolve_target
from tl_ext.intrinsics.isa.dtypes import FP32, as_dtype

BF16 = torch.bfloat16
N, K = 200, 712  # Whole vectors, but not whole tiles or blocks.
GPUS = [pytest.param("cuda", marks=pytest.mark.cuda), pytest.param("rocm", marks=pytest.mark.rocm)]
on_gpus = pytest.mark.parametrize("place", GPUS, indirect=True)


def sampled_on(target, among=("sm_80", "sm_90a", "gfx942")):
    """The other emulated targets run only with --all."""
    emulated = sampled([(each,) for each in among], [(target,)])
    return pytest.mark.parametrize("place", [*emulated, *GPUS], indirect=True)


on_one_target = sampled_on("gfx942", among=("sm_90a", "gfx942"))
"""For what no target changes. Hopper's kernels take the longest to build."""


def native(name):
    """The torch dtype, where "fp8" is the current target's e4m3."""
    if name != "fp8":
        return getattr(torch, name)
    features = resolve_target(None).features
    if not features & {"fp8", "fnuz"}:
        pytest.skip("this target has no fp8")
    return torch.float8_e4m3fnuz if "fnuz" in features else torch.float8_e4m3fn


def random(*shape, dtype=BF16):
    return torch.randint(-128, 128, shape, dtype=dtype) if dtype == torch.int8 else torch.randn(shape).to(dtype)


def poisoned(*shape, dtype=BF16):
    return torch.full(shape, torch.nan if dtype.is_floating_point else -(2**31), dtype=dtype)


def activated(sums, activation):
    if activation == "swiglu_oai":
        return sums.clamp(max=7) * (1.702 * sums.clamp(max=7)).sigmoid()
    if activation == "gelu_tanh":
        return functional.gelu(sums, approximate="tanh")
    return getattr(functional, activation)(sums) if activation else sums


def factor(up, activation):
    return up.clamp(-7, 7) + 1 if activation == "swiglu_oai" else up


def gated_output(sums, activation):
    gate, up = sums.tensor_split(2, -1)
    return activated(gate, activation) * factor(up, activation)


def assert_product(got, a, b, bias=None, activation=None, operand=None, gated=False):
    """Against float64. An activation's slope is under 1.13, and it costs a few roundings of its own in fp32.

    `operand` is the dtype that was multiplied, if `a` and `b` have been scaled since.
    """
    sums, sizes = a.double() @ b.double(), a.double().abs() @ b.double().abs()
    if bias is not None:
        sums, sizes = sums + bias.double(), sizes + bias.double().abs()
    if not got.is_floating_point():
        assert torch.equal(got.double(), activated(sums, activation))
        return
    share = max(summation_error(as_dtype(operand or a.dtype), FP32, a.shape[-1]), 2**-23)
    error = (share + SCALING_ERROR * (operand is not None)) * sizes
    if gated:
        (sums, up), (error, up_error) = sums.tensor_split(2, -1), error.tensor_split(2, -1)
        up = factor(up, activation)
    expected = activated(sums, activation)
    if activation:
        error = 1.13 * error + 2**-20 * sums.abs()
    if gated:
        expected, error = expected * up, error * (up.abs() + up_error) + expected.abs() * (up_error + 2**-24 * up.abs())
    assert got.shape == expected.shape
    limits = torch.finfo(got.dtype)
    bound = error + limits.eps / 2 * (expected.abs() + error) + limits.smallest_normal * limits.eps
    assert ((got.double() - expected).abs() <= bound).all()


def checked_linear(x, weight, w, bias=None, activation=None, out_dtype=None):
    dtype = out_dtype or {torch.int8: torch.int32, torch.float16: torch.float16}.get(x.dtype, BF16)
    out = poisoned(*x.shape[:-1], len(weight), dtype=dtype)
    assert tl_ext.linear(x, w, bias, activation=activation, out_dtype=out_dtype, out=out) is out
    assert_product(out, x, weight.T, bias, activation)
    return out


def layer(n=N, k=K, dtype=BF16):
    """A plain weight, and its packed form."""
    weight = random(n, k, dtype=dtype)
    return weight, tl_ext.pack(weight)


def bits(x):
    return x.contiguous().view(torch.uint8)
