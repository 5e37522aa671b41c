"""`tl-ext run`."""

from ..compiler.kernel import Kernel, compile
from ..intrinsics.device import has_gpu
from ..kernels.config import Config
from ..trial.case import Case
from . import options, report


def run(
    target: options.Target = None,
    m: options.M = 256,
    n: options.N = 256,
    k: options.K = 256,
    dtype: options.DType = "bf16",
    preshuffle: options.Preshuffle = False,
    fast_accum: options.FastAccum = False,
) -> None:
    """Compile a matmul, run it on random data, and compare the result with torch's."""
    case = Case(m, n, k, dtype, b_preshuffle=preshuffle, target=target, config=Config(fast_accum=fast_accum))
    program = case.program()
    if not has_gpu():
        raise RuntimeError("no GPU found to run the kernel on; `tl-ext dump` builds it without one")
    print(report.title(case))
    print(f"Ran on the GPU: the result {verified(case, compile(program))}.")


def verified(case: Case, kernel: Kernel) -> str:
    """Says how well the kernel's result matches torch's, or raises if it does not."""
    verdict = case.check(kernel)
    if verdict.wrong:
        raise RuntimeError(f"wrong result at {report.shape(case)}: {verdict}")
    return str(verdict)
