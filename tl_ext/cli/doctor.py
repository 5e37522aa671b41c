"""`tl-ext doctor`."""

import platform
from collections.abc import Callable
from importlib.metadata import version

import torch

from ..intrinsics.device import gpu_arch, resolve_target
from ..runtime import toolchain


def doctor() -> None:
    """Say what is installed, what is missing, and the remedy. Fails only if nothing can be built."""
    _line("ok", "Python", platform.python_version())
    for package in ("torch", "tilelang"):
        _line("ok", package, version(package))
    emulates = _probe("C++ compiler", toolchain.host_compiler)
    _probe("nvcc", toolchain.nvcc)  # It needs the host's compiler too.
    builds_for_amd = _probe("AMD compiler", toolchain.amd_compiler)
    _probe("GPU", _gpu)
    if not emulates and not builds_for_amd:
        raise RuntimeError("nothing can be built until the missing compilers are installed")


def _gpu() -> str:
    if gpu_arch():
        return f"{torch.cuda.get_device_name()}, target {resolve_target(None)}"
    remedy = "check its driver" if torch.version.cuda or torch.version.hip else "install a CUDA or ROCm build of torch"
    raise RuntimeError(f"torch sees none, so kernels can only be emulated; if there is one, {remedy}")


def _probe(name: str, find: Callable[[], object]) -> bool:
    try:
        _line("ok", name, find())
    except RuntimeError as error:
        _line("missing", name, error)
        return False
    return True


def _line(status: str, name: str, detail: object) -> None:
    print(f"{status:8}{name:14}{detail}")
