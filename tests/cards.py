"""Cards of one target, which choose different kernels."""

from dataclasses import replace

import torch

from tl_ext.intrinsics.isa import TARGETS
from tl_ext.ops.warmup import kernels_for
from tl_ext.runtime import DeviceContext
from tl_ext.runtime.build import Build
from tl_ext.weights.header import parse

HOPPER = TARGETS["sm_90a"]
CARDS = [
    HOPPER,
    replace(HOPPER, processors=78, bandwidth=52, mma_slowdown=4, clusters=((78, 39, 22, 16, 14, 9, 8, 7),) * 2),
    replace(HOPPER, processors=16, bandwidth=26, clusters=((16, *[0] * 7), (32, *[0] * 7))),
]
"""An H200, an H20, and a slice of an H100."""


def assert_cached(weights, dtype, cards=CARDS, arch="sm_90"):
    """After the fixture `warm`. Each weight is a header, with the activation if it is of experts."""
    assert weights
    for card in cards:
        context = DeviceContext(card, torch.device("cpu"), "a card")
        for header, activation in weights:
            for kernel in kernels_for(parse(header), context, dtype, dtype, activation):
                Build(kernel, card).library(arch)
