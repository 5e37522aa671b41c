"""Every TileLang and TVM internal that the compiler uses. These move between releases."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import tilelang
import tilelang.language as T
import torch
from tilelang import tvm
from tilelang.contrib import cc, nvcc
from tilelang.jit import _merge_func_compile_args
from tilelang.transform.pass_config import normalize_pass_configs

from ..intrinsics.isa.targets import Target

PrimFunc: TypeAlias = Any


def is_prim_func(program: object) -> bool:
    return isinstance(program, tvm.tirx.PrimFunc)


@dataclass(frozen=True)
class Parameter:
    """A tensor's extents and strides are ints, or the text of a symbol. A scalar has no shape."""

    name: str
    dtype: torch.dtype | None
    shape: tuple[int | str, ...] | None
    strides: tuple[int | str, ...] = ()


def parameters(program: PrimFunc) -> list[Parameter]:
    """Those that a caller passes: not the tensors that the program allocates and returns."""

    def plain(values: Any) -> tuple[int | str, ...]:
        return tuple(int(value) if isinstance(value, tvm.tirx.IntImm) else str(value) for value in values)

    returned = {int(index) % len(program.params) for index in program.attrs.get("tilelang_out_idx", ())}
    found = []
    for index, variable in enumerate(program.params):
        buffer = program.buffer_map.get(variable)
        if index in returned:
            continue
        if buffer is None or tvm.DataType(buffer.dtype).bits < 8:  # TileLang checks packed tensors itself.
            found.append(Parameter(variable.name, None, None))
        else:
            found.append(
                Parameter(buffer.name, T.dtype(buffer.dtype).as_torch(), plain(buffer.shape), plain(buffer.strides))
            )
    return found


def _target(target: Target, card: tuple[int, int] | None = None) -> Any:
    """The source is lowered for `target`, and built for the `card` if that is a newer one."""
    code = {"code": ["sm_{}{}".format(*card)]} if card and card != target.capability else {}
    return tvm.target.Target({"kind": "cuda", "arch": target.name, **code})


@dataclass(frozen=True)
class Lowered:
    source: str
    dynamic_shared_bytes: int
    flags: tuple[str, ...]
    """For nvcc."""


def lower(program: PrimFunc, target: Target) -> Lowered:
    """Needs no GPU and no nvcc."""
    _, configs, flags = _merge_func_compile_args(program, None, None, None)
    configs, tvm_target = normalize_pass_configs(configs), _target(target)
    with tvm.transform.PassContext(opt_level=3, config=configs), tvm_target:
        artifact = tilelang.lower(program, target=tvm_target)
    shared = [int(f.attrs.get("dyn_shared_memory_buf", 0)) for f in artifact.device_mod.functions.values()]
    flags = [*(flags or ()), *map(str, _as_list(configs.get("tl.device_compile_flags")))]
    if configs.get("tl.enable_fast_math"):
        flags.append("--use_fast_math")
    if (level := configs.get("tl.ptxas_register_usage_level")) is not None:
        flags.append(f"--ptxas-options=--register-usage-level={int(level)}")
    return Lowered(artifact.kernel_source, max(shared, default=0), tuple(nvcc.default_compile_options(flags)))


def _as_list(value: Any) -> list[Any]:
    return [value] if isinstance(value, str) else list(value or ())


def launcher(program: PrimFunc, target: Target, card: tuple[int, int]) -> Callable[..., Any]:
    """Builds the program, or takes it from TileLang's disk cache."""
    kernel: Callable[..., Any] = tilelang.compile(program, target=_target(target, card), execution_backend="tvm_ffi")
    return kernel


def find_nvcc() -> Path | None:
    """The one that TileLang builds with."""
    try:
        path = Path(nvcc.get_nvcc_compiler())
    except RuntimeError:
        return None
    return path if path.is_file() else None


def find_host_compiler() -> str | None:
    compiler: str | None = cc.get_cplus_compiler()
    return compiler
