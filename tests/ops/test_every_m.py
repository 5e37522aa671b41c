"""linear at every M that a server's batch may have."""

from itertools import product

import pytest
import torch
from calls import bits, on_gpus, poisoned
from cases import sampled, skip_unless_runs
from schemes import KINDS, PLAIN, USUAL, activations, assert_linear, quantizes_x, weight
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

import tl_ext

MOST_ROWS, GUARD = 1100, 8
NARROW, WIDE, ODD = (256, 8192), (3000, 1040), (3001, 1040)
"""The first has its K split, and the others end within a tile."""
EVERY_KIND = [*PLAIN, *KINDS]
ALWAYS = list(product(["bf16", *USUAL], [NARROW, WIDE]))
"""Each takes up to a dozen kernels."""


@on_gpus
@pytest.mark.parametrize(("kind", "shape"), sampled(product(EVERY_KIND, [NARROW, WIDE, ODD]), ALWAYS), ids=str)
def test_every_m_is_right_and_repeats(place, kind, shape):
    """Each element's bound is an interval, so it is enough to check its least and greatest values over all M."""
    tl_ext.warmup(w := weight(kind, *shape))
    x = activations(w, MOST_ROWS)
    least, greatest = tl_ext.linear(x, w), tl_ext.linear(x, w)
    poison = poisoned(MOST_ROWS + 2 * GUARD, shape[0], dtype=least.dtype)
    differs, strays = torch.zeros(2, MOST_ROWS + 1, dtype=torch.bool)
    for m in range(1, MOST_ROWS + 1):
        first, second, rows = poison.clone(), poison.clone(), slice(GUARD, GUARD + m)
        for buffer in (first, second):
            tl_ext.linear(x[:m], w, out=buffer[rows])
        least[:m], greatest[:m] = least[:m].minimum(first[rows]), greatest[:m].maximum(first[rows])  # NaNs stay.
        differs[m] = (bits(first) != bits(second)).any()
        first[rows] = poison[rows]
        strays[m] = (bits(first) != bits(poison)).any()
    assert not differs.any(), f"no repeat at M = {differs.nonzero().flatten().tolist()}"
    assert not strays.any(), f"stores outside out at M = {strays.nonzero().flatten().tolist()}"
    assert_linear(least, x, w)
    assert_linear(greatest, x, w)


@pytest.mark.parametrize("place", [pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)
@pytest.mark.parametrize(("kind", "shape"), sampled(product(EVERY_KIND, [NARROW, WIDE]), ALWAYS[::3]), ids=str)
def test_a_warm_call_is_one_launch_on_hopper(place, kind, shape):
    """And one more where x is quantised or gathered."""
    skip_unless_runs("sm_90a")
    tl_ext.warmup(w := weight(kind, *shape))
    inputs = [activations(w, m) for m in (1, 8, 16, 17, 48, 64, 129, 200, 513, MOST_ROWS)]
    for x in inputs:
        tl_ext.linear(x, w)
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        for x in inputs:
            tl_ext.linear(x, w)
        torch.cuda.synchronize()
    names = [e.name for e in profiler.events() if e.device_type == DeviceType.CUDA and e.name != "Context Sync"]
    has_prologue = quantizes_x(w) or "act-order" in kind
    assert len(names) == len(inputs) * (1 + has_prologue), names
    assert all(name.startswith("tl_ext_") for name in names), names
