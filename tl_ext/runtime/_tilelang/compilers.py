"""The device compilers that TileLang builds with, and its options for them."""

import shlex
import shutil
from collections.abc import Callable
from pathlib import Path

from tilelang import env
from tilelang.contrib import nvcc, rocm

from ...intrinsics.emit._tilelang import IS_OLDEST
from .lowering import Lowered

_FOR_NVCC_ALONE = "use_fast_math", "extra-device-vectorization"


def nvcc_options(lowered: Lowered) -> list[str]:
    flags = lowered.flags + ["--use_fast_math"] * bool(lowered.configs.get("tl.enable_fast_math"))
    if (level := lowered.configs.get("tl.ptxas_register_usage_level")) is not None:
        flags.append(f"--ptxas-options=--register-usage-level={int(level)}")
    return list(nvcc.default_compile_options(flags))


def hipcc_options(lowered: Lowered) -> list[str]:
    folders = [env.TILELANG_TEMPLATE_PATH, *([env.COMPOSABLE_KERNEL_INCLUDE_DIR] if IS_OLDEST else [])]
    words = [word for flag in lowered.flags for word in shlex.split(flag) if word.lstrip("-") not in _FOR_NVCC_ALONE]
    return ["-std=c++17", *(f"-I{folder}" for folder in folders), *words]


def find_nvcc() -> str | None:
    """The one that TileLang builds with."""
    return _found(nvcc.get_nvcc_compiler)


def find_hipcc() -> str | None:
    """Likewise."""
    return shutil.which("hipcc") if IS_OLDEST else _found(rocm.find_hipcc)


def _found(find: Callable[[], str]) -> str | None:
    try:
        path = find()
    except RuntimeError:
        return None
    return path if Path(path).is_file() else None
