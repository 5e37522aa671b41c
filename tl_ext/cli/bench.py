"""`tl-ext bench`."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import torch
from typer import Option

from ..bench import calls
from ..bench.case import Case
from ..bench.race import time_beside_peer
from ..formats import format_named
from ..gemm import Config
from ..intrinsics.device import can_run, gpu_arch, resolve_target
from ..progress import progress
from ..runtime.compile import compile
from . import options, results, shapes
from .run import verified


class Call(StrEnum):
    tl_matmul = "tl_matmul"
    matmul = "matmul"
    linear = "linear"


def bench(
    call: Annotated[
        Call | None,
        Option(
            help="linear takes six layers at five Ms, and the others five large shapes.",
            show_default="tl_matmul, or linear with a scheme",
        ),
    ] = None,
    m: options.OneM = None,
    n: options.OneN = None,
    k: options.OneK = None,
    file: options.Shapes = None,
    dtype: options.DType = "bf16",
    scheme: options.Scheme = None,
    target: options.Target = None,
    preshuffle: options.Preshuffle = False,
    fast_accum: options.FastAccum = False,
    json: Annotated[Path | None, Option(help="Also write the times to this file.")] = None,
    plot: Annotated[Path | None, Option(help="Also draw the speed-up against M: a .png, .svg or .pdf.")] = None,
) -> None:
    """Check default kernels, then time them beside torch's way to the same product, or Humming's or DeepGEMM's."""
    call = call or (Call.linear if scheme else Call.tl_matmul)
    if scheme is not None:
        format_named(scheme)
        if call is not Call.linear:
            raise ValueError(f"--scheme is for linear, not for {call}")
    chosen = shapes.chosen(m, n, k, file, shapes.LAYERS if call is Call.linear else shapes.LARGE)
    if call is not Call.tl_matmul and (target or preshuffle or fast_accum):
        raise ValueError(f"--target, --preshuffle and --fast-accum are for tl_matmul, not for {call}")
    results.require_writable(json, plot)
    if not gpu_arch():
        raise RuntimeError("no GPU found to time the kernel on; `tl-ext run` checks it without one")
    if not can_run(resolve_target(target)):
        raise RuntimeError(f"the GPU is {gpu_arch()}, which does not run {target}; leave out --target")
    config = Config(fast_accum=fast_accum)
    cases = [Case(*shape[:3], dtype, b_preshuffle=preshuffle, target=target, config=config) for shape in chosen]
    runs: list[Callable[..., object]]
    if call is Call.tl_matmul:
        with ThreadPoolExecutor() as pool:
            runs = list(pool.map(compile, [case.program() for case in cases]))
    elif call is Call.linear:
        cases = [calls.PackedCase(*shape[:3], dtype, scheme=scheme) for shape in chosen]
        calls.build_for(cases)
        runs = [calls.run_linear] * len(cases)
    else:
        runs = [calls.run_matmul] * len(cases)
    timings = {}
    for case, run in progress(list(zip(cases, runs, strict=True)), "Timing"):
        verified(case, run)
        timings[case] = time_beside_peer(case, run)
    name = torch.cuda.get_device_name()
    results.show(timings, name)
    if json:
        results.write_json(timings, name, call, json)
    if plot:
        results.write_plot(timings, name, call, plot)
