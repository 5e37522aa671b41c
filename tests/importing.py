"""What the importers' tests share."""

from functools import partial
from pathlib import Path

import pytest
import torch
from checkpoints import IMPORTERS, saved_as
from safetensors.torch import load_file

import tl_ext

FILES = Path(__file__).parent / "checkpoints"
FP16, BF16, FN, FNUZ = torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e4m3fnuz
HOPPER = "sm_90a"
ORDERED = ["gptq-1", "gptq-2", "compressed"]
SPOILED = [
    pytest.param(TypeError, lambda x: x.double(), id="dtype"),
    pytest.param(TypeError, lambda x: "a name", id="string"),
    pytest.param(TypeError, lambda x: torch.eye(2).to_sparse(), id="sparse"),
    pytest.param(ValueError, lambda x: x.to("meta"), id="meta"),
    pytest.param(ValueError, lambda x: torch.atleast_1d(x)[:0], id="empty"),
]
"""Each error, with what to do to a good tensor to get it."""

every_target = pytest.mark.parametrize("target", [HOPPER, "gfx942"])


def written(name, device="cpu"):
    tensors = load_file(FILES / f"{name}.safetensors", device=device)
    return tensors, tensors.pop("expected")


def int4(n=16, k=256, count=2, dtype=FP16):
    """Codes, scales of both signs, and zeros."""
    return torch.randint(16, (n, k)), torch.randn(n, count).to(dtype), torch.randint(16, (n, count))


def eight_bit(n, k, dtype):
    return (torch.randn(n, k) * 40).clamp(-127, 127).to(dtype)


def assert_same(actual, expected):
    assert (actual.dtype, actual.device) == (expected.dtype, expected.device)
    assert torch.equal(actual.double(), expected.double())


CALLS = IMPORTERS | {"awq": partial(tl_ext.from_awq, group_size=128)}
CALLS |= {"fp8": tl_ext.from_fp8_block, "aiter": tl_ext.from_aiter}


def valid(form):
    if form in IMPORTERS:
        return saved_as(form, *int4(32), torch.randperm(256) // 128 if form in ORDERED else None)
    return {"weight": eight_bit(32, 256, FN), "scale" if form == "aiter" else "weight_scale_inv": torch.randn(1, 2)}


def refused(form, error, match, tensors=None, **changes):
    with pytest.raises(error, match=match):
        CALLS[form](**(tensors or valid(form)) | changes, target=HOPPER)
