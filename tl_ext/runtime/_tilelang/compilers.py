"""The device compilers that TileLang builds with, and its options for them."""

from collections.abc import Callable
from pathlib import Path

from tilelang.contrib import nvcc, rocm
from tilelang.env import TILELANG_TEMPLATE_PATH
from tilelang.rocm.backend import hip_compile_flags

from .lowering import Lowered


def nvcc_options(lowered: Lowered) -> list[str]:
    flags = lowered.flags + ["--use_fast_math"] * bool(lowered.configs.get("tl.enable_fast_math"))
    if (level := lowered.configs.get("tl.ptxas_register_usage_level")) is not None:
        flags.append(f"--ptxas-options=--register-usage-level={int(level)}")
    return list(nvcc.default_compile_options(flags))


def hipcc_options(lowered: Lowered) -> list[str]:
    return ["-std=c++17", f"-I{TILELANG_TEMPLATE_PATH}", *hip_compile_flags(lowered.flags)]


def find_nvcc() -> str | None:
    """The one that TileLang builds with."""
    return _found(nvcc.get_nvcc_compiler)


def find_hipcc() -> str | None:
    """Likewise."""
    return _found(rocm.find_hipcc)


def _found(find: Callable[[], str]) -> str | None:
    try:
        path = find()
    except RuntimeError:
        return None
    return path if Path(path).is_file() else None
