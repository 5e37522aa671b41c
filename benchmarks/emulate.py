"""Times the emulation of 256×256×256, once it is built. Exits with 1 if any target takes 2 seconds."""

import sys
import time

import torch

import tl_ext

SIZE, TARGETS = 256, ["sm_80", "sm_90a", "sm_100a", "gfx942", "gfx1100"]

slowest = 0.0
for target in TARGETS:
    kernel = tl_ext.compile(tl_ext.tl_matmul(SIZE, SIZE, SIZE, "fp16", "fp32", "fp32", target=target))
    a, b = torch.randint(-2, 3, (2, SIZE, SIZE)).half()
    times = []
    for _ in range(6):
        c, start = torch.full((SIZE, SIZE), torch.nan), time.perf_counter()
        kernel.emulate(a, b, c)
        times.append(time.perf_counter() - start)
        assert torch.equal(c, a.float() @ b.float().T)
    median = sorted(times[1:])[2]
    slowest = max(slowest, median)
    print(f"{target:8} first call {times[0]:.2f} s, then {median:.2f} s")
sys.exit(slowest >= 2)
