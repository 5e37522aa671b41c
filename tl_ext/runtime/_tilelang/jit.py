"""Takes the program out of a jit function or a compiled kernel."""

from collections.abc import Callable
from dataclasses import replace
from functools import update_wrapper
from typing import Any

from tilelang.autotuner.tuner import AutoTuneImpl as AutoTuneImpl
from tilelang.jit import JITImpl as JITImpl
from tilelang.jit import JITKernel as JITKernel
from tilelang.jit import _merge_func_compile_args
from tilelang.jit.abi import prepare_tvm_ffi_callee_allocated_outputs
from tilelang.transform.pass_config import normalize_pass_configs

from .ir import PrimFunc, listed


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
        settings = _merge_func_compile_args(program, jit.out_idx, jit.pass_configs, jit.compile_flags)
        return _with_settings(program, *settings)

    return update_wrapper(trace, jit.func.orig_func)


def program_in(compiled: Any) -> PrimFunc:
    """With the settings that it was built with, which include the program's own."""
    return _with_settings(compiled.prim_func, compiled.out_idx or None, compiled.pass_configs, compiled.compile_flags)


def _with_settings(program: PrimFunc, out_idx: Any, configs: Any, flags: Any) -> PrimFunc:
    """As if it had annotated them itself."""
    program, _ = prepare_tvm_ffi_callee_allocated_outputs(program, out_idx)
    settings = {"tilelang_pass_configs": normalize_pass_configs(configs), "tilelang_compile_flags": listed(flags)}
    return program.with_attr(settings)
