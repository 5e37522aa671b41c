"""`make demo`: the main job, as far as this machine can do it."""

from ..bench.case import Case
from ..bench.sweep import time_layer
from ..gemm import Config
from ..intrinsics.device import gpu_arch
from ..runtime.compile import compile
from . import report
from .run import DEFAULT_WITHOUT_GPU, verified


def demo() -> None:
    # The emulator gets a smaller product, on the tiles that a large one would take.
    small = Case(512, 512, 512, "bf16", target=DEFAULT_WITHOUT_GPU, config=Config(tile=(128, 256, 64), blocks=3))
    case = Case(4096, 4096, 4096, "bf16") if gpu_arch() else small
    kernel = compile(case.program())
    print(kernel.get_kernel_source())
    print(f"{report.title(case)}: {report.resources(kernel.resources)}.")
    print(verified(case, kernel))
    if gpu_arch():
        print(f"{report.speed(case, time_layer({case: kernel})[case])}.")


if __name__ == "__main__":
    report.quiet_tilelang()
    demo()
