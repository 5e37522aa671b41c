"""A program's stages on the way to a call, and their keys in the cache."""

import hashlib
import os
import pickle
import platform
import threading
from collections.abc import Callable
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ..files import cached
from ..intrinsics.isa import Target
from . import _tilelang, toolchain
from ._tilelang import Lowered, PrimFunc
from .assembly import Assembly, by_hipcc, by_nvcc
from .emulated import Emulation
from .kernel import Kernel

_PACKAGE = Path(__file__).parents[1]
KERNEL_SOURCE = sorted(
    {path for folder in ("intrinsics", "formats", "gemm", "kernels") for path in (_PACKAGE / folder).glob("**/*.py")}
    - {*_PACKAGE.glob("gemm/heuristics/*"), _PACKAGE / "gemm/factory.py"}
    | {_PACKAGE / "runtime/kernel.py"}
)
"""The code that a trace runs."""
_FLAG_VARIABLES = "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "HIPCC_COMPILE_FLAGS_APPEND"
_TRACING = threading.Lock()


def _digest(*paths: Path) -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()


# Taken at import, since an upgrade may change the files under a running process.
_SOURCE = _digest(*KERNEL_SOURCE)
_LOWERING = _digest(Path(_tilelang.__file__)), platform.machine(), version("tilelang"), version("apache-tvm-ffi")


class Build:
    """Of a PrimFunc, or of one of our kernels. Each stage is made when it is first asked for."""

    def __init__(self, source: Kernel | PrimFunc, target: Target) -> None:
        self.source, self.target = source, target
        self._is_ours = isinstance(source, Kernel) and all(map(_is_ours, source.plug_ins))

    @cached_property
    def program(self) -> PrimFunc:
        with _TRACING:  # TileLang parses Python as it traces, which in two threads at once can fail on Python 3.11.
            return self.source.trace() if isinstance(self.source, Kernel) else self.source

    @cached_property
    def lowered(self) -> Lowered:
        def lower(path: Path) -> None:
            path.write_bytes(pickle.dumps(_tilelang.lower(self.program, self.target)))

        if not self._is_ours or _tilelang.has_callbacks():
            return _tilelang.lower(self.program, self.target)
        lowered: Lowered = pickle.loads(cached("lowered", self._key(), lower).read_bytes())
        return lowered

    @cached_property
    def assembly(self) -> Assembly:
        return (by_hipcc if self.target.is_amd else by_nvcc)(self.lowered, self.target)

    @cached_property
    def emulation(self) -> Emulation:
        return Emulation(self.lowered, self.target)

    def function(self, arch: str) -> Callable[..., Any]:
        """The launch on a GPU of this architecture, with no checks. Building it needs no GPU."""

        def export(path: Path) -> None:
            toolchain.require_for_launch(self.target)
            _tilelang.export(self.program, self.target, arch, path)

        flags = [os.environ.get(variable) for variable in _FLAG_VARIABLES]
        edited = _tilelang.has_callbacks() and self.lowered.source
        return _tilelang.load(cached("kernels", (self._key(), arch, flags, edited), export, ".so"))

    def _key(self) -> object:
        """Our own kernel's needs no trace. No compiler is in it, so that a machine without one finds the same."""
        what = (repr(self.source), _SOURCE) if self._is_ours else _tilelang.text_of(self.program)
        return what, self.target.name, self.target.processors * self._is_ours, _LOWERING, _tilelang.default_configs()


def _is_ours(plug_in: object) -> bool:
    return type(plug_in).__module__.partition(".")[0] == _PACKAGE.name
