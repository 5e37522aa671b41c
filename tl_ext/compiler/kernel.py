"""`compile`, and the kernel that it gives."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

from ..intrinsics.device import has_gpu, resolve_target
from ..intrinsics.isa.targets import Target, target_named
from . import _tilelang, arguments
from ._tilelang import Lowered, PrimFunc
from .nvcc import Assembly, Resources, assemble, require_toolchain
from .program import stamp_of


class Kernel:
    """A program built for a target. Call it with GPU tensors; all else about it needs no GPU."""

    def __init__(self, program: PrimFunc, target: Target) -> None:
        self._program, self._target = program, target
        self._stamp, self._parameters = stamp_of(program), _tilelang.parameters(program)
        self._launchers: dict[tuple[int, int], Callable[..., Any]] = {}

    def __call__(self, *values: object) -> Any:
        """Launches on the current stream of the tensors' GPU."""
        device = arguments.gpu_of(arguments.check(self._parameters, values, self._stamp))
        detached = (
            value.detach() if isinstance(value, torch.Tensor) and value.requires_grad else value for value in values
        )
        return self._launcher(torch.cuda.get_device_capability(device))(*detached)

    def get_kernel_source(self) -> str:
        return self._lowered.source

    def get_assembly(self) -> str:
        """The kernel's PTX."""
        return self._assembly.text

    @property
    def resources(self) -> Resources:
        return self._assembly.resources

    @cached_property
    def _lowered(self) -> Lowered:
        return _tilelang.lower(self._program, self._target)

    @cached_property
    def _assembly(self) -> Assembly:
        return assemble(self._lowered, self._target)

    def _launcher(self, card: tuple[int, int]) -> Callable[..., Any]:
        if card not in self._launchers:
            if not self._target.runs_on(card):
                raise RuntimeError(
                    f"this kernel is for {self._target}, and the GPU is sm_{card[0]}{card[1]}; "
                    "make it again with target=None"
                )
            require_toolchain()
            self._launchers[card] = _tilelang.launcher(self._program, self._target, card)
        return self._launchers[card]


def compile(program: PrimFunc, target: str | None = None) -> Kernel:
    """Takes any PrimFunc. `target=None` is the one that the program was made for, or else the current GPU.

    It builds the binary now if the current GPU can run it. Otherwise it makes the source now, and
    calls nvcc when asked for the assembly or the resources.
    """
    if not _tilelang.is_prim_func(program):
        raise TypeError(f"compile takes a PrimFunc, such as tl_matmul's or one from @T.prim_func, not {program!r}")
    made_for = stamp_of(program).target
    chosen = resolve_target(made_for if target is None else target)
    if made_for and not target_named(made_for).runs_on(chosen.capability):
        raise ValueError(
            f"the program was made for {made_for}, not for {chosen}; make it again with target={chosen.name!r}"
        )
    kernel = Kernel(program, chosen)
    if has_gpu() and chosen.runs_on(card := torch.cuda.get_device_capability()):
        kernel._launcher(card)
    else:
        kernel.get_kernel_source()
    return kernel
