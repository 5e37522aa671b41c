"""`tl-ext bench`."""

from concurrent.futures import ThreadPoolExecutor
from statistics import geometric_mean
from typing import Annotated

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table
from typer import Option

from ..compiler.kernel import compile
from ..intrinsics.device import can_run, card, resolve_target
from ..kernels.config import Config
from ..trial.case import Case
from ..trial.race import Timing, time_beside_peer
from . import options, report
from .run import verified

LARGE = [(2048, 2048, 2048), (4096, 4096, 4096), (8192, 8192, 8192), (4096, 28672, 4096), (8192, 8192, 1024)]


def bench(
    target: options.Target = None,
    m: Annotated[int | None, Option("-m", help="With -n and -k: one shape instead of the five large ones.")] = None,
    n: Annotated[int | None, Option("-n")] = None,
    k: Annotated[int | None, Option("-k")] = None,
    dtype: options.DType = "bf16",
    preshuffle: options.Preshuffle = False,
    fast_accum: options.FastAccum = False,
) -> None:
    """Check default kernels, then time them beside torch's way to the same product."""
    if (m, n, k).count(None) not in (0, 3):
        raise ValueError("give all of -m, -n and -k, or none of them")
    if not card():
        raise RuntimeError("no GPU found to time the kernel on; `tl-ext run` checks it without one")
    shapes = LARGE if m is None or n is None or k is None else [(m, n, k)]
    config = Config(fast_accum=fast_accum)
    cases = [Case(*shape, dtype, b_preshuffle=preshuffle, target=target, config=config) for shape in shapes]
    if not can_run(resolve_target(target)):
        raise RuntimeError(f"the GPU is {card()}, which does not run {target}; leave out --target")
    with ThreadPoolExecutor() as pool:
        kernels = list(pool.map(compile, [case.program() for case in cases]))
    timings = {}
    for case, kernel in track(
        list(zip(cases, kernels, strict=True)), "Timing", console=Console(stderr=True), transient=True
    ):
        verified(case, kernel)
        timings[case] = time_beside_peer(case, kernel)
    show(timings, torch.cuda.get_device_name())


def show(timings: dict[Case, Timing], card: str) -> None:
    first, peer = next((case, timing.peer) for case, timing in timings.items())
    figures = (Column(name, justify="right") for name in ("ours, us", "Tops/s", f"{peer}, us", "speed-up"))
    table, ratios, refusals = Table("MxNxK", *figures, title=f"{first.dtypes[0]} on {card}", box=None), [], []
    for case, timing in timings.items():
        ours = report.shape(case), f"{timing.ours:.1f}", f"{report.tera_ops(case, timing.ours):.0f}"
        if timing.theirs is None:
            table.add_row(*ours, "-", "-")
            refusals.append(f"{peer} cannot compute {report.shape(case)}: {timing.refusal}")
        else:
            ratios.append(timing.theirs / timing.ours)
            table.add_row(*ours, f"{timing.theirs:.1f}", f"{ratios[-1]:.3f}")
    Console().print(table)
    for refusal in refusals:
        print(refusal)
    if ratios:
        print(f"Speed-up over {peer}: geometric mean {geometric_mean(ratios):.3f}, minimum {min(ratios):.3f}")
