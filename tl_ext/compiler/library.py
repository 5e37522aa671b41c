"""Builds a program into a shared library, once for all processes."""

import hashlib
import os
import platform
import subprocess
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from .. import intrinsics
from ..files import cached
from ..intrinsics.isa.targets import Target
from . import _tilelang, toolchain
from ._tilelang import PrimFunc

_FLAG_VARIABLES = "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "HIPCC_COMPILE_FLAGS_APPEND"


def function(name: str, key: str, program: Callable[[], PrimFunc], target: Target) -> Callable[..., Any]:
    """The program's launch, with no checks. `key` must tell it from every other that this source can make."""
    compiler = toolchain.hipcc() if target.is_amd else toolchain.nvcc()
    flags = [os.environ.get(variable) for variable in _FLAG_VARIABLES], _tilelang.default_configs()
    whole_key = key, target.name, _SOURCE, _version(compiler), _version(toolchain.host_compiler()), flags
    path = cached("kernels", whole_key, lambda draft: _tilelang.export(program(), target, draft), ".so")
    return _tilelang.load(path, name)


def _source() -> str:
    """A digest of our own, with the versions of what lowers and launches it."""
    digest = hashlib.sha256(repr([platform.machine(), version("tilelang"), version("apache-tvm-ffi")]).encode())
    for folder in (Path(__file__).parents[1], Path(intrinsics.__file__).parent):
        for path in sorted(folder.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


_SOURCE = _source()
"""Taken at import, since an upgrade may change the files under a running process."""


@cache
def _version(compiler: str) -> bytes:
    return subprocess.run([compiler, "--version"], capture_output=True, check=False).stdout
