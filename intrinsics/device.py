"""From a `target` argument to a target, asking the GPU when there is none."""

import re
from contextvars import ContextVar
from dataclasses import replace

import torch

from .isa.targets import TARGETS, Target, target_for, target_named
from .occupancy import active_clusters

EMULATED: ContextVar[str | None] = ContextVar("emulated", default=None)
"""The target of the enclosing `tl_ext.emulation`."""


def gpu_arch(device: torch.device | None = None) -> str | None:
    """The architecture of a GPU, or of the current one, if any. A ROCm build of torch calls AMD's "cuda" too."""
    if not torch.cuda.is_available():
        return None
    properties = torch.cuda.get_device_properties(device)
    return (
        str(properties.gcnArchName).split(":")[0] if torch.version.hip else f"sm_{properties.major}{properties.minor}"
    )


def can_run(target: Target) -> bool:
    """Whether there is a current GPU, and it runs the target."""
    return (current := gpu_arch()) is not None and target.runs_on(current)


def resolve_target(target: str | Target | None, device: torch.device | None = None) -> Target:
    """None means the emulated one, or else the GPU `device`, or else the current GPU."""
    if isinstance(target, Target):
        return target
    if target is not None or EMULATED.get():
        return target_named(EMULATED.get() if target is None else target)
    name = gpu_arch(device)
    found = target_for(name) if name else None
    if found is None:
        cause = f"the GPU is {name}, which tl-ext does not support" if name else "no GPU found"
        raise RuntimeError(f"{cause}, so name a target: one of {', '.join(TARGETS)}")
    return found


def as_installed(target: Target) -> Target:
    """The target with the SM count of the current GPU, if that is one of its kind, and with more of a Hopper's."""
    if gpu_arch() != target.arch:
        return target
    gpu = torch.cuda.get_device_properties(index := torch.cuda.current_device())
    target = replace(target, processors=gpu.multi_processor_count)
    if not target.clusters:
        return target
    clusters = tuple(active_clusters(index, target.shared_bytes // blocks - 1024) for blocks in (1, 2))
    bandwidth = round(2 * gpu.memory_clock_rate * gpu.memory_bus_width / 8e6 / target.processors)
    is_h20 = re.search(r"\bH20\b", gpu.name)  # It has 148 TFLOPS from 78 SMs, which nothing but its name tells.
    return replace(target, clusters=clusters, bandwidth=bandwidth, mma_slowdown=4 if is_h20 else 1)
