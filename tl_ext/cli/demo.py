"""`make demo`: the main job, as far as this machine can do it."""

import torch

from ..compiler.kernel import compile
from ..intrinsics.device import has_gpu
from ..trial.case import Case
from ..trial.race import time_beside_peer
from . import report
from .run import verified


def demo() -> None:
    case = Case(4096, 4096, 4096, "bf16", target=None if has_gpu() else "sm_90a")
    kernel = compile(case.program())
    print(kernel.get_kernel_source())
    print(f"{report.title(case)}: {report.resources(kernel.resources)}.")
    if has_gpu():
        print(f"Ran on {torch.cuda.get_device_name()}: the result {verified(case, kernel)}.")
        print(f"{report.speed(case, time_beside_peer(case, kernel))}.")
    else:
        print("The kernel was built but not run: there is no GPU.")


if __name__ == "__main__":
    report.quiet_tilelang()
    demo()
