"""Where a call runs: on a GPU, or in the emulator."""

from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_void_p
from dataclasses import dataclass
from functools import cache

import torch
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]

from ..intrinsics.device import EMULATED, as_installed, resolve_target
from ..intrinsics.isa import Target, target_named


@contextmanager
def emulation(target: str) -> Iterator[None]:
    """In here, the torch calls take CPU tensors and emulate this target's kernels, and `target=None` means it."""
    token = EMULATED.set(target_named(target).name)
    try:
        yield
    finally:
        EMULATED.reset(token)


@dataclass(frozen=True, eq=False)
class DeviceContext:
    target: Target
    device: torch.device
    name: str
    """Of the GPU, or of the emulated target."""
    is_only_gpu: bool = False

    def empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Where it can, by the allocation that torch.compile's code uses, which takes half the time."""
        if self.is_only_gpu:
            return _empty_strided_cuda(shape, strides, dtype)  # type: ignore[no-any-return]
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=self.device)
        if not tensor.is_cuda:  # So that what an emulated kernel leaves unwritten shows.
            tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).fill_(0xFF)
        return tensor

    def address(self, tensor: torch.Tensor, part: slice | None = None) -> object:
        """What a kernel takes for a tensor, or for a `part` of a tensor of bytes."""
        if tensor.is_cuda:
            return c_void_p(tensor.data_ptr() + part.start if part else tensor.data_ptr())
        return tensor[part] if part else tensor


@cache
def context_of(device: torch.device, emulated: str | None) -> DeviceContext:
    if emulated is not None:
        if device.type != "cpu":
            raise ValueError(f"inside tl_ext.emulation the tensors must be on the CPU, not on {device}")
        return DeviceContext(target_named(emulated), device, emulated)
    if device.type != "cuda":
        raise ValueError(
            f"the tensors are on {device}; move them to a GPU, or make the call inside `with tl_ext.emulation(target)`"
        )
    with torch.cuda.device(device):
        target, name = as_installed(resolve_target(None)), torch.cuda.get_device_name()
    return DeviceContext(target, device, name, torch.cuda.device_count() == 1)
