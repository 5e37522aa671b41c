"""Translates between TileLang's targets and ours."""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any
from unittest.mock import patch

import tilelang
from tilelang import tvm

from ...intrinsics.isa import Target, target_named


@cache
def tvm_target(target: Target, arch: str | None = None) -> Any:
    """The source is lowered for `target`, and built for the GPU's `arch` if that is a newer one.

    As a context, it is what TileLang's target "auto" means.
    """
    if target.is_amd:
        return tvm.target.Target({"kind": "hip", "mcpu": target.name, "thread_warp_size": target.warp_size})
    code = {"code": [arch]} if arch and arch != target.arch else {}
    return tvm.target.Target({"kind": "cuda", "arch": target.name, **code})


def default_target() -> Target | None:
    """The one that TileLang's environment names."""
    return _named(tilelang.env.get_default_target())[1]


def gpu_assumed() -> AbstractContextManager[object]:
    """TileLang looks for a GPU once, when it is imported."""
    return patch("tilelang.utils.device.IS_CUDA", True)


def own_target(kernel: Any, asked: Target | None) -> Target | None:
    """That of a jit function or a compiled kernel, or else the one asked for. They must agree."""
    kind, own = _named(kernel.target or "auto")
    if (kernel.execution_backend or tilelang.env.get_default_execution_backend()) == "cutedsl":
        raise ValueError("execution_backend='cutedsl' makes no CUDA source; leave it out")
    if asked and (own not in (None, asked) or kind not in ("auto", tvm_target(asked).kind.name)):
        raise ValueError(
            f"the kernel's own target is {own or kind}, not {asked}; ask for its own, or make it again for {asked}"
        )
    return own or asked


def _named(target: Any) -> tuple[str, Target | None]:
    """The kind of one of TileLang's targets, and our target if it names an architecture."""
    if isinstance(target, tvm.target.Target):
        target = target.export()
    options = {"kind": target.strip()} if isinstance(target, str) else dict(target)
    kind, name = str(options.get("kind")), options.get("arch") or options.get("mcpu")
    if kind not in ("auto", "cuda", "hip"):
        example = {"kind": "cuda", "arch": "sm_80"}
        raise ValueError(f"the kernel's target is {kind!r}; use 'cuda', 'hip', or one such as {example}")
    if not name:
        return kind, None
    found = target_named(str(name).partition(":")[0] if kind == "hip" else str(name).removesuffix("a"))
    usual = tvm_target(found).export()
    for option in options.keys() - {"arch", "mcpu", "code", "host", "mtriple", "tag"}:
        if str(options[option]) != str(usual.get(option)):
            raise ValueError(f"the kernel's target has {option}={options[option]}, which tl-ext cannot set; remove it")
    return kind, found
