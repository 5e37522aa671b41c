"""`compile`, and the kernel that it gives."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

from ..intrinsics.device import card
from ..intrinsics.isa.targets import Target
from . import _tilelang, amdgcn, arguments, nvcc
from ._tilelang import Lowered, PrimFunc
from .assembly import Assembly, Resources
from .emulation import Call, Emulation
from .frontend import KernelLike, resolve
from .program import stamp_of
from .toolchain import require_for_launch


class Kernel:
    """A program built for a target. Call it with GPU tensors; all else about it needs no GPU."""

    def __init__(self, program: PrimFunc, target: Target) -> None:
        self._program, self._target, self._stamp = program, target, stamp_of(program)
        self._parameters, self._results = _tilelang.parameters(program)
        self._launchers: dict[str | None, Callable[..., Any]] = {}

    def __call__(self, *values: object) -> Any:
        """Launches on the current stream of the tensors' GPU."""
        tensors, _ = arguments.check(self._parameters, values, self._stamp)
        detached = (
            value.detach() if isinstance(value, torch.Tensor) and value.requires_grad else value for value in values
        )
        return self._launcher(card(arguments.gpu_of(tensors)))(*detached)

    def emulate(self, *values: object) -> Any:
        """Runs the kernel's source on the CPU, with CPU tensors. If it finds a fault, it raises and changes none."""
        results, _ = self._emulate(values)
        return results if len(results) > 1 else next(iter(results), None)

    def count_reads(self, *values: object) -> dict[str, int]:
        """Emulates, and gives the bytes that the kernel read from each tensor in global memory, before any cache."""
        return self._emulate(values)[1]

    def get_kernel_source(self) -> str:
        return self._lowered.source

    def get_assembly(self) -> str:
        """PTX for NVIDIA, and machine instructions for AMD."""
        return self._assembly.text

    @property
    def resources(self) -> Resources:
        return self._assembly.resources

    def _emulate(self, values: tuple[object, ...]) -> tuple[list[torch.Tensor], dict[str, int]]:
        call = Call.of(self._parameters, self._results, values, self._stamp)
        return list(call.results.values()), self._emulation.run(call.tensors, call.values)

    @cached_property
    def _lowered(self) -> Lowered:
        return _tilelang.lower(self._program, self._target)

    @cached_property
    def _assembly(self) -> Assembly:
        return (amdgcn.assemble if self._target.is_amd else nvcc.assemble)(self._lowered, self._target)

    @cached_property
    def _emulation(self) -> Emulation:
        return Emulation(self._lowered, self._target)

    def _launcher(self, gpu: str | None) -> Callable[..., Any]:
        if gpu not in self._launchers:
            if gpu is None or not self._target.runs_on(gpu):
                raise RuntimeError(
                    f"this kernel is for {self._target}, and the GPU is {gpu or 'missing'}; "
                    "make it again with target=None, or call kernel.emulate on CPU tensors"
                )
            require_for_launch(self._target)
            self._launchers[gpu] = _tilelang.launcher(self._program, self._target, gpu)
        return self._launchers[gpu]


def compile(program: KernelLike, target: str | None = None) -> Kernel:
    """Takes any TileLang kernel, with its settings. `target=None` is the kernel's own, or else the current GPU.

    It builds the binary now if the current GPU can run it. Otherwise it makes the source now, and
    calls a compiler when asked for the assembly, the resources or an emulation.
    """
    program, chosen = resolve(program, target)
    kernel = Kernel(program, chosen)
    if (gpu := card()) and chosen.runs_on(gpu):
        kernel._launcher(gpu)
    else:
        kernel.get_kernel_source()
    return kernel
