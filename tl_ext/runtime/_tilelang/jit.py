"""Takes the program out of a jit function or a compiled kernel."""

from collections.abc import Callable
from dataclasses import replace
from functools import update_wrapper
from typing import Any

from tilelang.autotuner.tuner import AutoTuneImpl as AutoTuneImpl
from tilelang.jit import JITImpl as JITImpl
from tilelang.jit import JITKernel as JITKernel
from tilelang.transform.pass_config import normalize_pass_configs

from .ir import OWN_CONFIGS, OWN_FLAGS, RESULTS, PrimFunc, listed


def tracer(jit: Any) -> Callable[..., PrimFunc]:
    """A function of the jit's arguments, which gives its program with its settings."""
    if jit.func.tensor_args:
        raise TypeError(
            f"{jit.func.__name__} takes tensors, in TileLang's eager style; "
            f"pass the kernel that {jit.func.__name__}.compile(*tensors) returns, or a function that returns it"
        )

    def trace(*arguments: Any, **keywords: Any) -> PrimFunc:
        # It caches by the arguments alone, so what we trace for one target must not stay in it.
        program = replace(jit, func=replace(jit.func), target=None).get_tir(*arguments, **keywords)
        if jit.out_idx is not None and RESULTS in program.attrs:
            raise ValueError(f"{jit.func.__name__} returns tensors of its own, so it takes no out_idx; remove that")
        configs = {**program.attrs.get(OWN_CONFIGS, {}), **normalize_pass_configs(jit.pass_configs)}
        flags = listed(program.attrs.get(OWN_FLAGS)) + listed(jit.compile_flags)
        return _with_settings(program, jit.out_idx, configs, flags)

    return update_wrapper(trace, jit.func.orig_func)


def program_in(compiled: Any) -> PrimFunc:
    """With the settings that it was built with, which include the program's own."""
    return _with_settings(compiled.prim_func, compiled.out_idx, compiled.pass_configs, compiled.compile_flags)


def _with_settings(program: PrimFunc, out_idx: Any, configs: Any, flags: Any) -> PrimFunc:
    """As if it had annotated them itself."""
    results, count = [out_idx] if isinstance(out_idx, int) else list(map(int, out_idx or ())), len(program.params)
    if any(not -count <= index < count for index in results) or len({i % count for i in results}) < len(results):
        raise ValueError(f"out_idx={out_idx} must name different ones of the kernel's {count} parameters")
    program = program.with_attr({OWN_CONFIGS: normalize_pass_configs(configs), OWN_FLAGS: listed(flags)})
    return program.with_attr(RESULTS, results) if results else program
