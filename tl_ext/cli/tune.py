"""`tl-ext tune`."""

from typing import Annotated

from typer import Option

from ..intrinsics.device import card
from ..kernels import tuning
from ..progress import progress
from ..trial.calls import linear_case
from ..trial.tuner import tune_case
from . import options, report, shapes


def tune(
    m: options.OneM = None,
    n: options.OneN = None,
    k: options.OneK = None,
    file: options.Shapes = None,
    dtype: options.DType = "bf16",
    scheme: options.Scheme = None,
    out_dtype: Annotated[str | None, Option(help="Of the output.", show_default="as linear gives")] = None,
    candidates: Annotated[int, Option(min=1, help="How many of the model's favourites to measure.")] = 8,
) -> None:
    """Check and time kernels for linear's shapes, and store the winners for later calls."""
    chosen, path = shapes.chosen(m, n, k, file, []), tuning.location()
    if not chosen:
        raise ValueError("name the shapes to tune, with --shapes or with -m, -n and -k")
    tuning.read(path)  # A file that cannot be read is not overwritten.
    if not card():
        raise RuntimeError("no GPU found to tune on")
    for shape in progress(chosen, "Tuning"):
        case = linear_case(shape, dtype, out_dtype, scheme)
        winner, time, default = tune_case(case, candidates)
        shares = f" in {winner.splits}" if winner.splits > 1 else ""
        print(f"{report.shape(case)}: {time:.1f} us, from {default:.1f}, by {winner.recipe}{shares}")
    print(f"The winners are in {path}.")
