"""Joins a lowered program to the emulator."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..emulator import build, job
from ..emulator.checks import Trace, with_positions
from ..emulator.translate import translate
from ..intrinsics.isa import Target
from . import arguments, flags
from ._tilelang.ir import Parameter
from ._tilelang.lowering import Lowered
from .host_program import HostProgram
from .program import Stamp
from .shared_parts import shared_parts
from .toolchain import host_compiler


class Call(NamedTuple):
    """A call's arguments by name. The `tensors` include the `results`, which the program allocates and returns."""

    tensors: dict[str, torch.Tensor]
    results: dict[str, torch.Tensor]
    values: dict[str, int | float]

    @classmethod
    def of(
        cls, parameters: Sequence[Parameter], returned: Sequence[Parameter], given: Sequence[object], stamp: Stamp
    ) -> "Call":
        tensors, symbols = arguments.check(parameters, given, stamp)
        arguments.require_on_cpu(tensors)
        results = {each.name: _poisoned(*arguments.kind_of(each, symbols)) for each in returned}
        return cls(tensors | results, results, symbols | arguments.scalars(parameters, given))


class Emulation:
    def __init__(self, lowered: Lowered, target: Target, *, checks: bool = False) -> None:
        self._lowered, self._target = lowered, target
        self._flags = flags.for_emulator(lowered.flags, target)
        translation = translate(lowered.source, shared_parts(lowered))
        self._translation = replace(translation, text=with_positions(translation.text)) if checks else translation
        self._program: Path | None = None

    def run(
        self, tensors: Mapping[str, torch.Tensor], values: Mapping[str, Any], least_work: int = 0
    ) -> dict[str, int]:
        """Gives the bytes read of each tensor. `values` are those of the scalar parameters and the shapes' symbols."""
        return self._job(tensors, values, least_work).run()

    def check(self, tensors: Mapping[str, torch.Tensor], values: Mapping[str, Any], new: Collection[str]) -> Trace:
        """The `new` tensors, like the workspaces, hold nothing at the start."""
        work = self._job(tensors, values, 0)
        return work.check([name for name in work.tensors if name in new or name not in tensors])

    def _job(self, tensors: Mapping[str, torch.Tensor], values: Mapping[str, Any], least_work: int) -> job.Job:
        target = self._target
        host = HostProgram(self._lowered, values, target.warp_size)
        work = max(least_work, sum(launch.work for launch in host.launches))
        job.require_within_limit(work)
        tensors = {**tensors, **{name: _poisoned((count,), dtype) for name, (count, dtype) in host.workspaces.items()}}
        return job.Job(
            self.build(), self._translation, host.launches, tensors, work, target.warp_size, target.shared_bytes
        )

    def build(self) -> Path:
        if self._program is None or not self._program.exists():
            self._program = build.executable(self._translation.text, self._target.name, host_compiler, self._flags)
        return self._program


def _poisoned(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.full((prod(shape) * dtype.itemsize,), 0xFF, dtype=torch.uint8, device="cpu").view(dtype).view(shape)
