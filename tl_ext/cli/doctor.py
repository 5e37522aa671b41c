"""`tl-ext doctor`."""

import platform
from collections.abc import Callable
from importlib.metadata import version

import torch

from ..compiler import nvcc
from ..intrinsics.device import has_gpu, resolve_target


def doctor() -> None:
    """Say what is installed, what is missing, and the remedy. Fails only if nothing can be built."""
    _line("ok", "Python", platform.python_version())
    for package in ("torch", "tilelang"):
        _line("ok", package, version(package))
    builds = [_probe("C++ compiler", nvcc.host_compiler), _probe("nvcc", nvcc.nvcc)]
    _probe("GPU", _gpu)
    if not all(builds):
        raise RuntimeError("nothing can be built until the missing compilers are installed")


def _gpu() -> str:
    if has_gpu():
        return f"{torch.cuda.get_device_name()}, target {resolve_target(None)}"
    remedy = "check the driver with nvidia-smi" if torch.version.cuda else "install a CUDA build of torch"
    raise RuntimeError(f"torch sees none, so kernels build but do not run; if there is one, {remedy}")


def _probe(name: str, find: Callable[[], object]) -> bool:
    try:
        _line("ok", name, find())
    except RuntimeError as error:
        _line("missing", name, error)
        return False
    return True


def _line(status: str, name: str, detail: object) -> None:
    print(f"{status:8}{name:14}{detail}")
