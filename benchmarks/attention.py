"""Times examples/attention.py against each back end of torch's attention, and against TileLang's own example."""

import argparse
import runpy
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from statistics import geometric_mean

import tilelang.language as T
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import tl_ext
from tl_ext.bench.race import race

TOKENS, HIDDEN = 16384, 2048
BACK_ENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
BACK_ENDS["efficient"] = SDPBackend.EFFICIENT_ATTENTION


def ours(dim, causal):
    """One kernel for all lengths."""
    attention = runpy.run_path(str(Path(__file__).parents[1] / "examples/attention.py"))["attention"]
    return tl_ext.compile(attention(T.dynamic("batch"), HIDDEN // dim, HIDDEN // dim, T.dynamic("length"), dim, causal))


def theirs(source, dim, causal, length):
    """With the configuration that it gives its autotuner."""
    example = runpy.run_path(str(source / "examples/flash_attention/example_mha_fwd_bhsd.py"))
    sizes = TOKENS // length, HIDDEN // dim, length, length, dim, causal
    return example["flashattn"].jit_impl(*sizes, **example["get_configs"]()[0])


def build(make):
    make()


def by_torch(back_end, q, k, v, causal):
    with sdpa_kernel(back_end):
        return scaled_dot_product_attention(q, k, v, is_causal=causal)


def measure(source, dim, causal, length):
    """TFLOPS. One head of our result is first compared with float64."""
    q, k, v = torch.randn(3, TOKENS // length, HIDDEN // dim, length, dim, dtype=torch.float16, device="cuda")
    (kernel := ours(dim, causal))(q, k, v, out := torch.full_like(q, torch.nan))
    exact = scaled_dot_product_attention(*(each[-1, -1].double() for each in (q, k, v)), is_causal=causal)
    assert not out.isnan().any()
    torch.testing.assert_close(out[-1, -1].double(), exact, rtol=2**-10, atol=2**-10 * float(v.abs().max()))
    calls = {"ours": partial(kernel, q, k, v, out), "TileLang": partial(theirs(source, dim, causal, length), q, k, v)}
    calls |= {name: partial(by_torch, back_end, q, k, v, causal) for name, back_end in BACK_ENDS.items()}
    operations = 4 * q.numel() * length / (1 + causal)
    return {name: operations / time / 1e6 for name, time in race({n: [call] * 2 for n, call in calls.items()}).items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="TileLang's source, with its examples")
    parser.add_argument("--lengths", type=int, nargs="+", default=[1024, 2048, 4096, 8192, 16384])
    given = parser.parse_args()
    cases = list(product([64, 128], [False, True], given.lengths))
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        makers = [partial(ours, *case) for case in dict.fromkeys(case[:2] for case in cases)]
        list(pool.map(build, makers + [partial(theirs, given.source, *case) for case in cases]))
    print(f"TFLOPS on {torch.cuda.get_device_name()}, with cuDNN {torch.backends.cudnn.version()}")
    rows = {case: measure(given.source, *case) for case in cases}
    for (dim, causal, length), row in rows.items():
        print(f"{dim:3} {'causal' * causal:6} {length:5}", *(f"{name} {speed:.0f}" for name, speed in row.items()))
    for peer, names in {"TileLang": ["TileLang"], "torch's best": BACK_ENDS}.items():
        ratios = [row["ours"] / max(map(row.get, names)) for row in rows.values()]
        print(f"against {peer}: {geometric_mean(ratios):.3f}, at least {min(ratios):.3f}")
