"""`pretend_gpu`: runs code that was written for a GPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from ..intrinsics.isa import Target, target_named
from ._tilelang.ir import PrimFunc
from ._tilelang.stand_ins import compiling_with
from .compile import CompiledKernel
from .frontend import resolve, targeting
from .pretend_device import pretend_device

Launch = Callable[[PrimFunc, Target, Sequence[Any]], Any]


@contextmanager
def pretend_gpu(target: str) -> Iterator[None]:
    """In here, torch reports this target's GPU, CUDA tensors are on the CPU, and TileLang's kernels are emulated."""
    with pretending(target_named(target), emulated):
        yield


@contextmanager
def pretending(target: Target, launch: Launch) -> Iterator[None]:
    """Likewise, with `launch` in place of each call of a kernel."""
    with targeting(target), pretend_device(target), compiling_with(target, launch):
        yield


def emulated(program: PrimFunc, target: Target, arguments: Sequence[Any]) -> Any:
    return _kernel(program, target).emulate(*arguments)


@lru_cache(64)
def _kernel(program: PrimFunc, target: Target) -> CompiledKernel:
    return CompiledKernel(*resolve(program, target.name))
