"""From a `target` argument to a target, asking the GPU when there is none."""

from dataclasses import replace

import torch

from .isa.targets import TARGETS, Target, target_for, target_named


def has_gpu() -> bool:
    """Whether torch sees an NVIDIA card. A ROCm build of torch calls its cards "cuda" too."""
    return torch.version.hip is None and torch.cuda.is_available()


def resolve_target(target: str | Target | None, device: torch.device | None = None) -> Target:
    """None means the GPU `device`, or else the current one."""
    if isinstance(target, Target):
        return target
    if target is not None:
        return target_named(target)
    if not has_gpu():
        raise RuntimeError(f"no NVIDIA GPU found, so name a target: one of {', '.join(TARGETS)}")
    card = torch.cuda.get_device_properties(device)
    found = target_for((card.major, card.minor))
    if found is None:
        raise RuntimeError(f"{card.name} is sm_{card.major}{card.minor}, and tl-ext needs sm_80 or newer")
    return found


def as_installed(target: Target) -> Target:
    """The target with the SM count of the current GPU, if that is one of its kind."""
    if has_gpu() and torch.cuda.get_device_capability() == target.capability:
        return replace(target, processors=torch.cuda.get_device_properties(None).multi_processor_count)
    return target
