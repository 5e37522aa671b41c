"""Times the packing of a 4096x14336 weight, and gives its size. It needs a GPU."""

import time
from functools import partial
from statistics import median

import torch

import tl_ext
from tl_ext.formats import FORMATS

N, K = 4096, 14336


def milliseconds(make):
    torch.cuda.synchronize()
    start = time.perf_counter()
    make()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3


def random_bytes(low, high, columns):
    return torch.randint(low, high, (N, columns), dtype=torch.uint8, device="cuda")


weight, codes = torch.randn(N, K, device="cuda", dtype=torch.bfloat16), random_bytes(0, 256, K // 2)
makers = {
    "pack": partial(tl_ext.pack, weight),
    **{scheme: partial(tl_ext.quantize, weight, scheme) for scheme in FORMATS},
    "from_mxfp4": partial(tl_ext.from_mxfp4, codes, random_bytes(115, 130, K // 32)),
    "from_nvfp4": partial(tl_ext.from_nvfp4, codes, random_bytes(1, 127, K // 16).view(torch.float8_e4m3fn), 0.01),
}
for name, make in makers.items():
    first, *others = (milliseconds(make) for _ in range(6))
    print(
        f"{name}: {median(others):.1f} ms ({first:.0f} the first time), {8 * make().nbytes / N / K:.3f} bits a weight"
    )
