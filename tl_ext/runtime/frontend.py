"""From a kernel in any of TileLang's forms to a PrimFunc that carries its settings, and to its target."""

import operator
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, TypeAlias

from ..intrinsics.device import EMULATED, can_run, resolve_target
from ..intrinsics.isa import Target
from ._tilelang.ir import PrimFunc, is_prim_func, with_distinct_names
from ._tilelang.jit import AutoTuneImpl, JITImpl, JITKernel, jit_in, program_in, tracer
from ._tilelang.lowering import lower
from ._tilelang.stand_ins import Uncompiled
from ._tilelang.targets import default_target, own_target, tvm_target
from .hazards import refuse_hazards
from .pretend_device import pretend_device
from .program import targets_of

KernelLike: TypeAlias = Any
"""A PrimFunc, a `tilelang.jit` or autotuned function or a `partial` of one, or a kernel that TileLang compiled."""
Factory = Callable[..., KernelLike]


def resolve(
    kernel: KernelLike,
    target: str | None,
    call: Callable[[Factory], KernelLike] = operator.call,
    note: Callable[[str], object] = warnings.warn,
) -> tuple[PrimFunc, Target]:
    """Refuses a program that would be wrong on its target.

    `call` gives a jit function the arguments that it lacks. `note` is told which config an autotuned one got.
    """
    asked = None if target is None else resolve_target(target)
    if isinstance(_bare(kernel), JITImpl | AutoTuneImpl):
        program, chosen = _from_jit(partial(kernel), asked, call, note)
    elif isinstance(kernel, JITKernel | Uncompiled):
        program, chosen = _from_compiled(kernel, asked)
    elif is_prim_func(kernel):
        program, chosen = kernel, _target_of(kernel, asked)
    else:
        raise TypeError(
            "the program must be a PrimFunc, a tilelang.jit function or a kernel that TileLang compiled, "
            f"not {type(kernel).__name__}"
        )
    return with_distinct_names(program), chosen


def is_kernel(value: object) -> bool:
    return is_prim_func(bare := _bare(value)) or isinstance(bare, JITImpl | AutoTuneImpl | JITKernel | Uncompiled)


@contextmanager
def targeting(target: Target | None) -> Iterator[None]:
    """In here, our `target=None` and TileLang's "auto" mean this one, or else the emulated one, if there is any."""
    token = EMULATED.set(name := target.name if target else EMULATED.get())
    try:
        with tvm_target(resolve_target(name)) if name else nullcontext():
            yield
    finally:
        EMULATED.reset(token)


def _bare(kernel: KernelLike) -> KernelLike:
    return kernel.func if isinstance(kernel, partial) else kernel


def _from_jit(
    kernel: partial[Any], asked: Target | None, call: Callable[[Factory], Any], note: Callable[[str], object]
) -> tuple[PrimFunc, Target]:
    jit = jit_in(kernel.func)
    asked = own_target(jit, asked) or (None if EMULATED.get() else default_target())
    with targeting(asked), pretend_device(asked) if asked and not can_run(asked) else nullcontext():
        program = call(tracer(kernel, note))
    chosen = _target_of(program, asked)
    own_target(jit, chosen)  # It may name just a vendor.
    return program, chosen


def _from_compiled(kernel: KernelLike, asked: Target | None) -> tuple[PrimFunc, Target]:
    """Its source is the proof: one from the autotuner's cache may have forgotten settings."""
    program = program_in(kernel)
    chosen = _target_of(program, own_target(kernel, asked))
    if isinstance(kernel, JITKernel) and lower(program, chosen).source != kernel.get_kernel_source():
        raise ValueError(
            "the compiled kernel's source is not what its program and its settings give now, as happens when "
            "a callback or the autotuner has changed it; pass the jit function, with the settings that it had"
        )
    return program, chosen


def _target_of(program: PrimFunc, asked: Target | None) -> Target:
    made_for = targets_of(program)
    chosen = resolve_target(asked or (made_for[-1] if made_for else None))
    for each in made_for:
        if not each.runs_on(chosen.arch):
            raise ValueError(f"the program was made for {each}, not for {chosen}; make it again with target='{chosen}'")
    refuse_hazards(program, chosen)
    return chosen
