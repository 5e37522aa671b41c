"""Many calls on a pool of warm weights, with random rows, strides and streams."""

import random as choices
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from calls import poisoned, random
from schemes import KINDS, activations, assert_linear, by_the_rule, quantizes_x, weight

import tl_ext
from tl_ext.runtime import launcher

ROUND = 20
"""Calls are in flight together, and are checked afterwards."""


def strided(x, draw):
    """The same values: as they are, in wider rows, off the vectors' alignment, or in columns."""
    (m, k), way = x.shape, draw.randrange(4)
    if way == 3:
        return x.new_empty(k, m).T.copy_(x)
    before, after = [(0, 0), (16, 16 + -k % 16), (1, 2)][way]
    return x.new_empty(m, before + k + after)[:, before : before + k].copy_(x)


def call(w, most_rows, draw):
    """Makes it, and gives a function that checks it."""
    n, m = w.shape[0], int(most_rows ** draw.random())
    is_whole = w.dtype == torch.int8
    x = activations(w, m)
    bias, activation = (None, None) if is_whole else draw.choice([(None, None), (random(n), "silu")])
    given, options = x, {"activation": activation, "out_dtype": torch.int32 if is_whole else w.dtype}
    if quantizes_x(w) and draw.random() < 0.5:
        given, scales = by_the_rule(x, w)
        options["x_scale"] = strided(scales, draw)
    if draw.random() < 0.5:
        options["out"] = strided(poisoned(m, n, dtype=options["out_dtype"]), draw)
    y = tl_ext.linear(strided(given, draw), w, bias, **options)
    return lambda: assert_linear(y, x, w, bias, activation)


def soak(pool, calls, most_rows, streams, draw):
    for _ in range(calls // ROUND):
        checks = []
        for _ in range(ROUND):
            with torch.cuda.stream(draw.choice(streams)) if streams else nullcontext():
                checks.append(call(draw.choice(pool), most_rows, draw))
        if streams:
            torch.cuda.synchronize()
        while checks:
            checks.pop()()


def memory():
    """torch's bytes on the GPU, the driver's beside them, and the process's on the host."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return torch.cuda.memory_allocated(), total - free - torch.cuda.memory_reserved(), 4096 * pages


@pytest.mark.exhaustive
@pytest.mark.parametrize("place", [pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)
def test_ten_thousand_calls(place, worker_id):
    draw, kinds = choices.Random(0), [*KINDS, "bf16", "fp16", "plain int8"]
    sizes = [
        [draw.randrange(40, 5000) // unit * unit + (unit == 1) for unit in draw.choices([1, 8, 16], k=2)]
        for _ in range(24)
    ]
    pool = [weight(kinds[number % len(kinds)], *size) for number, size in enumerate(sizes)]
    tl_ext.warmup(pool)
    builds, streams = launcher.cache_info().misses, [torch.cuda.Stream() for _ in range(4)]
    soak(pool, 2000, 2048, streams, draw)  # torch and the driver load their kernels as they are first used.
    before = memory()
    soak(pool, 8000, 2048, streams, draw)
    tensors, driver, host = (now - then for now, then in zip(memory(), before, strict=True))
    print(f"growth in bytes: {tensors} of tensors, {driver} of the driver's, {host} on the host")
    assert launcher.cache_info().misses == builds and tensors == 0
    assert driver <= 2**24 or worker_id != "master"  # Other workers share the GPU.
    assert host <= 2**25  # Up to 2**14 shapes and strides of calls are remembered.


@pytest.mark.exhaustive
def test_a_short_one_emulated():
    with tl_ext.emulation("sm_90a"):
        soak([weight(kind, 41, 200) for kind in ("bf16", "plain int8", "int4", "block")], 40, 8, [], choices.Random(0))
