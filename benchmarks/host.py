"""Times the host's part of a warm call of linear beside torch's. It needs a GPU."""

import time
from functools import partial
from statistics import median

import torch

import tl_ext

CALLS, ROUNDS = 100, 15  # Too few calls to fill the GPU's queue, so the host never waits.


def microseconds(call):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS * 1e6


for n, k in [(4096, 4096), (2112, 7168)]:
    weight = torch.randn(n, k, device="cuda", dtype=torch.bfloat16)
    w, bias = tl_ext.pack(weight), weight[0, :n].clone()
    for m in (1, 64, 256):
        x = torch.randn(m, k, device="cuda", dtype=torch.bfloat16)
        calls = {
            "linear": partial(tl_ext.linear, x, w),
            "torch.mm": partial(torch.mm, x, weight.T),
            "linear with bias": partial(tl_ext.linear, x, w, bias),
            "torch.addmm": partial(torch.addmm, bias, x, weight.T),
        }
        rounds = [[microseconds(call) for call in calls.values()] for _ in range(ROUNDS)]
        times = zip(calls, zip(*rounds, strict=True), strict=True)
        print(f"{m}x{n}x{k}:", ", ".join(f"{name} {median(each):.1f} us" for name, each in times))
