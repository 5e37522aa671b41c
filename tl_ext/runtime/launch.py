"""Makes one of our kernels callable in a device context."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from math import prod

import torch

from ..emulator.job import span
from ..intrinsics.device import gpu_arch
from ..progress import progress
from .build import Build
from .context import DeviceContext
from .kernel import Kernel

Launcher = Callable[..., object]
"""Takes the arguments of a kernel's signature, with each tensor as `DeviceContext.address` gives it, or None."""


@cache
def launcher(kernel: Kernel, context: DeviceContext) -> Launcher:
    build, device = Build(kernel, context.target), context.device
    if device.type != "cuda":
        build.emulation.build()
        return partial(_emulate, kernel, build)
    launch = partial(build.function(str(gpu_arch(device))), torch.empty(0, dtype=torch.uint8, device=device))

    def on_its_gpu(*arguments: object) -> object:
        if device.index == torch.cuda.current_device():
            return launch(*arguments)
        with torch.cuda.device(device):  # The launch makes its GPU the current one, and leaves it so.
            return launch(*arguments)

    return launch if context.is_only_gpu else on_its_gpu


def build_all(jobs: Iterable[tuple[Kernel, DeviceContext]]) -> None:
    """In parallel, with a progress bar on a terminal."""
    distinct = list(dict.fromkeys(jobs))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for _ in progress(pool.map(lambda job: launcher(*job), distinct), "Building kernels", len(distinct)):
            pass


def _emulate(kernel: Kernel, build: Build, *arguments: torch.Tensor | int | None) -> None:
    tensors, values = {}, {}
    for name, given in zip(kernel.signature, arguments, strict=True):
        if isinstance(given, int):
            values[name] = given
        elif given is None:
            tensors[name] = torch.empty(0, dtype=torch.uint8)
        else:  # Inputs may overlap.
            tensors[name] = given if name in kernel.outputs else span(given).clone().view(given.dtype)
    build.emulation.run(tensors, values, least_work=prod(values.get(name, 1) for name in ("m", "n", "k", "batches")))
