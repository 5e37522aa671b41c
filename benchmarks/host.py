"""Times the host's part of a warm call of linear beside torch's. It needs a GPU."""

import time
from functools import partial
from itertools import product
from statistics import median

import torch

import tl_ext
from tl_ext.runtime import context_of

CALLS, ROUNDS = 100, 25  # Too few calls to fill the GPU's queue, so the host never waits.
N = K = 1024


def microseconds(call, is_only_gpu):
    """With several GPUs, a call must also ask which is the current one."""
    vars(context_of(weight.device, None))["is_only_gpu"] = is_only_gpu
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS * 1e6


weight = torch.randn(N, K, device="cuda", dtype=torch.bfloat16)
packed = {"bf16": tl_ext.pack(weight), "w4a16": tl_ext.quantize(weight, "w4a16")}
tl_ext.warmup(packed)
for bias, m in product((None, weight[0].clone()), (1, 64, 200, 1000)):
    x = torch.randn(m, K, device="cuda", dtype=torch.bfloat16)
    theirs = partial(torch.mm, x, weight.T) if bias is None else partial(torch.addmm, bias, x, weight.T)
    calls = {f"torch.{theirs.func.__name__}": (theirs, True)}
    for name, w in packed.items():
        ours = partial(tl_ext.linear, x, w, bias)
        calls |= {name: (ours, True), f"{name} among several GPUs": (ours, False)}
    rounds = [[microseconds(*call) for call in calls.values()] for _ in range(ROUNDS)]
    times = zip(calls, zip(*rounds, strict=True), strict=True)
    print(f"{m}x{N}x{K}:", ", ".join(f"{name} {median(each):.1f} us" for name, each in times))
