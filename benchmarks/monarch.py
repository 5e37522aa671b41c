"""Times both stages of monarch in bf16 beside torch's ways to them. It needs a GPU."""

from functools import partial

import torch

import tl_ext
from tl_ext.bench.race import copies, race

SIZES = [(16, 128), (1, 128), (16, 64), (256, 128), (4096, 128)]


def by_einsum(x, w1, w2):
    y = torch.einsum("bij,ijk->bik", x.view(-1, *w1.shape[1:]), w1)
    return torch.einsum("bik,kil->blk", y, w2).reshape(x.shape)


def by_bmm(x, w1, w2):
    y = torch.bmm(x.view(-1, *w1.shape[1:]).transpose(0, 1), w1)
    return torch.bmm(y.permute(2, 1, 0), w2).permute(1, 2, 0).reshape(x.shape)


def by_transposed_bmm(x, w1, w2):
    """With the batch as y's contiguous axis, the second stage needs no copy of it."""
    y = torch.bmm(w1.mT, x.view(-1, *w1.shape[1:]).permute(1, 2, 0))
    return torch.bmm(y.permute(1, 2, 0), w2).permute(1, 2, 0).reshape(x.shape)


WAYS = {"monarch": tl_ext.monarch, "einsum": by_einsum, "bmm": by_bmm, "transposed bmm": by_transposed_bmm}


def entrants(batch, r, ways):
    x = torch.randn(batch, r * r, device="cuda", dtype=torch.bfloat16)
    weights = tuple(torch.randn(r, r, r, device="cuda", dtype=torch.bfloat16) / r**0.5 for _ in range(2))
    expected = by_einsum(x.double(), *(w.double() for w in weights))
    for name, way in ways.items():
        assert (way(x, *weights) - expected).norm() <= torch.finfo(x.dtype).eps * expected.norm(), name
    rotated = copies(weights)[: 2 if x.nbytes > 100e6 else None]  # So large an x clears L2 by itself.
    return {name: [partial(way, x, *each) for each in rotated] for name, way in ways.items()}


if __name__ == "__main__":
    for batch, r in SIZES:
        times = race(entrants(batch, r, WAYS))
        print(f"batch {batch}, r = {r}:", ", ".join(f"{name} {time:.1f} us" for name, time in times.items()))
