"""`make demo`: the main job, as far as this machine can do it."""

from ..compiler.kernel import compile
from ..intrinsics.device import card
from ..trial.case import Case
from ..trial.race import time_beside_peer
from . import report
from .run import DEFAULT_WITHOUT_GPU, verified


def demo() -> None:
    size, target = (4096, None) if card() else (256, DEFAULT_WITHOUT_GPU)
    case = Case(size, size, size, "bf16", target=target)
    kernel = compile(case.program())
    print(kernel.get_kernel_source())
    print(f"{report.title(case)}: {report.resources(kernel.resources)}.")
    print(verified(case, kernel))
    if card():
        print(f"{report.speed(case, time_beside_peer(case, kernel))}.")


if __name__ == "__main__":
    report.quiet_tilelang()
    demo()
