"""`tl-ext tune`."""

from typing import Annotated

from typer import Option

from ..bench.calls import PackedCase
from ..bench.tuner import tune_case
from ..gemm.heuristics import tuning
from ..intrinsics.device import gpu_arch
from ..progress import progress
from . import options, report
from .selection import Selection


def tune(
    m: options.OneM = None,
    n: options.OneN = None,
    k: options.OneK = None,
    file: options.Shapes = None,
    models: options.Models = None,
    tensor_parallel: options.TensorParallel = None,
    seed: options.Seed = None,
    per_band: options.PerBand = None,
    dtype: options.DType = "bf16",
    scheme: options.Scheme = None,
    out_dtype: Annotated[str | None, Option(help="Of the output.", show_default="as linear gives")] = None,
    candidates: Annotated[int, Option(min=1, help="How many of the model's favourites to measure.")] = 8,
) -> None:
    """Check and time kernels for linear's shapes, and store the winners for later calls."""
    chosen, path = Selection(m, n, k, file, models, tensor_parallel, seed, per_band).named(), tuning.location()
    if not chosen:
        raise ValueError("name the shapes to tune, with --model, with --shapes or with -m, -n and -k")
    tuning.read(path)  # A file that cannot be read is not overwritten.
    if not gpu_arch():
        raise RuntimeError("no GPU found to tune on")
    for shape in progress(chosen, "Tuning"):
        case = PackedCase(*shape[:3], dtype, out_dtype, scheme=scheme)
        winner, time, default = tune_case(case, candidates)
        print(f"{report.shape(case)}: {time:.1f} us, from {default:.1f}, by {winner.config}")
    print(f"The winners are in {path}.")
