"""Takes the place of TileLang's compiler and autotuner, which need a GPU."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import tilelang
from tilelang.engine.lower import extrac_params

from ...intrinsics.isa import Target
from .ir import PrimFunc
from .jit import AutoTuneImpl, JITImpl, configured, program_in, uncached
from .lowering import lower
from .targets import own_target, tvm_target


class Uncompiled:
    """What `tilelang.compile` gives here, with a JITKernel's chief members. Nothing is lowered until it is used."""

    latency = ref_latency = float("nan")

    def __init__(self, default: Target, launch: Callable[..., Any], func: PrimFunc, **settings: Any) -> None:
        self.prim_func, self.out_idx, self._launch = func, settings["out_idx"], launch
        self.pass_configs, self.compile_flags = settings["pass_configs"], settings["compile_flags"]
        self.target, self.execution_backend = settings["target"], settings["execution_backend"]
        self._target = own_target(self, None) or default
        own_target(self, self._target)  # It may name just a vendor.
        self.target, self._program = tvm_target(self._target), program_in(self)
        self.config: dict[str, Any] | None = None

    def __call__(self, *values: Any) -> Any:
        return self._launch(self._program, self._target, values)

    def get_kernel_source(self) -> str:
        return lower(self._program, self._target).source

    def get_profiler(self, tensor_supply_type: Any = tilelang.TensorSupplyType.Auto) -> Any:
        profiler = tilelang.Profiler(extrac_params(self.prim_func), self.out_idx, tensor_supply_type)
        return profiler.with_default_adapter(self)


@contextmanager
def compiling_with(target: Target, launch: Callable[[PrimFunc, Target, Sequence[Any]], Any]) -> Iterator[None]:
    """Kernels are for `target` unless they name their own. An autotuned function takes its first config."""
    copies: dict[int, tuple[Any, Any]] = {}

    def on_a_copy(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(jit: Any, /, *arguments: Any, **keywords: Any) -> Any:
            if id(jit) not in copies:
                copy = uncached(jit)
                copies[id(jit)] = copies[id(copy)] = jit, copy
            return method(copies[id(jit)][1], *arguments, **keywords)

        return call

    with (
        patch.object(sys.modules["tilelang.jit"], "cached", partial(Uncompiled, target, launch)),
        patch.multiple(JITImpl, __call__=on_a_copy(JITImpl.__call__), get_tir=on_a_copy(JITImpl.get_tir)),
        patch.object(AutoTuneImpl, "__call__", _first),
    ):
        yield


def _first(tuned: Any, /, *arguments: Any, **keywords: Any) -> Any:
    only_compiles = keywords.pop("__return_kernel", False)
    jit, config = configured(tuned, arguments, keywords)
    result = (jit.compile if only_compiles else jit)(*arguments, **keywords, **config)
    if isinstance(result, Uncompiled):
        result.config = config
    return result
