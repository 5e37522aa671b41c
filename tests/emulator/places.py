"""Runs one test in the emulator and on a Hopper GPU, and makes and reads its tensors."""

import pytest
import torch
from cases import skip_unless_runs

import tl_ext
from tl_ext.intrinsics.emit._tilelang import IS_OLDEST

ON_HOPPER = pytest.param("cuda", marks=pytest.mark.cuda)
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
newest = pytest.mark.skipif(IS_OLDEST, reason="TileLang 0.1.12 cannot lower it")


def run(program, target, *tensors):
    """Gives the tensors afterwards, on the CPU. The target "cuda" is the GPU."""
    if target != "cuda":
        tl_ext.compile(program, target).emulate(*tensors)
        return tensors
    skip_unless_runs("sm_90a")
    tl_ext.compile(program, "sm_90a")(*(copies := [each.cuda() for each in tensors]))
    return [each.cpu() for each in copies]


def unset(shape, dtype):
    """NaN, or -1."""
    return torch.full((*shape[:-1], shape[-1] * dtype.itemsize), 255, dtype=torch.uint8).view(dtype)


def nibbles(packed):
    return torch.stack([packed & 15, packed >> 4 & 15], -1).flatten(-2).long()
