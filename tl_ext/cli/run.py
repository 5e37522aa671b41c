"""`tl-ext run`."""

from typing import Any

import torch

from ..bench.case import Case
from ..emulator.job import require_within_limit
from ..gemm import Config
from ..intrinsics.device import can_run, gpu_arch, resolve_target
from ..runtime.compile import compile
from . import options, report

DEFAULT_WITHOUT_GPU = "sm_90a"


def run(
    target: options.Target = None,
    m: options.M = 256,
    n: options.N = 256,
    k: options.K = 256,
    dtype: options.DType = "bf16",
    preshuffle: options.Preshuffle = False,
    fast_accum: options.FastAccum = False,
) -> None:
    """Compile a matmul, run it on random data, and compare the result with torch's. Without its GPU, emulate it."""
    target = target or (None if gpu_arch() else DEFAULT_WITHOUT_GPU)
    case = Case(m, n, k, dtype, b_preshuffle=preshuffle, target=target, config=Config(fast_accum=fast_accum))
    program = case.program()
    if not can_run(resolve_target(target)):
        require_within_limit(m * n * k)
    print(f"{report.title(case)}.\n{verified(case, compile(program))}")


def verified(case: Case, kernel: Any) -> str:
    """Says where the kernel ran and how well its result matches torch's, or raises if it does not."""
    if can_run(resolve_target(case.target)):
        where, verdict = f"Ran on {torch.cuda.get_device_name()}", case.check(kernel)
    else:
        where, verdict = "Emulated on the CPU, not run on a GPU", case.check(kernel.emulate, "cpu")
    if verdict.wrong:
        raise RuntimeError(f"wrong result at {report.shape(case)}: {verdict}")
    return f"{where}: the result {verdict}."
