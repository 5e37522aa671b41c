"""Races a gated linear with SiLU against a plain one on the same weight. It needs a GPU.

Its arguments are schemes, with "bf16" for none.
"""

import sys
from functools import partial
from statistics import geometric_mean

import torch

import tl_ext
from tl_ext.bench.bands import BANDS, draw_ms
from tl_ext.bench.race import copies, race

LAYERS = (37888, 3584), (19456, 2560), (10240, 7168), (4864, 2560)
"""Gate and up of Qwen2.5 7B, Qwen3 4B, Yi 34B on 4 ranks, and Qwen3 4B on 4."""


def packed(weight, scheme, gated):
    return tl_ext.pack(weight, gated=gated) if scheme == "bf16" else tl_ext.quantize(weight, scheme, gated=gated)


def speed_ups(plain, gated):
    (n, k), weights = plain.shape, {None: copies(plain), "silu": copies(gated)}
    for m in draw_ms(n, k, per_band=2):
        x = torch.randn(m, k, device="cuda", dtype=torch.bfloat16)
        sums = tl_ext.linear(x, plain, out_dtype=x.dtype)
        out = {None: sums, "silu": tl_ext.linear(x, gated, activation="silu")}
        expected = torch.nn.functional.silu(sums[:, : n // 2].float()) * sums[:, n // 2 :]
        assert (out["silu"] - expected).norm() < 0.01 * expected.norm()
        times = race(
            {op: [partial(tl_ext.linear, x, w, activation=op, out=out[op]) for w in weights[op]] for op in out}
        )
        yield (m, n, k), times[None] / times["silu"]


def main(schemes):
    plain = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) / shape[1] ** 0.5 for shape in LAYERS]
    pairs = {scheme: [[packed(w, scheme, gated) for gated in (False, True)] for w in plain] for scheme in schemes}
    tl_ext.warmup(pairs)
    for scheme, layers in pairs.items():
        found = dict(each for pair in layers for each in speed_ups(*pair))
        bands = [[ratio for shape, ratio in found.items() if band.holds(shape[0])] for band in BANDS]
        figures = (f"{geometric_mean(each):.3f} ({min(each):.3f})" for each in bands)
        print(f"{scheme}: {', '.join(figures)}; the least is at {min(found, key=found.get)}")


if __name__ == "__main__":
    main(sys.argv[1:] or ["bf16"])
