"""A TVM pass that can say what it does."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ..runtime._tilelang.ir import IRModule, ModulePass, PrimFunc, is_prim_func

Outcome = tuple[PrimFunc, list[str]]
"""A function after a pass, and sentences on what changed and what did not."""
Rewrite = Callable[[Mapping[str, PrimFunc]], dict[str, Outcome]]
"""Of a module's functions, by name."""


class ExplainedPass(ModulePass):
    def __init__(self, rewrite: Rewrite) -> None:
        super().__init__(f"tl_ext.{type(self).__name__}", partial(_transform, rewrite))
        self._rewrite = rewrite

    def __call__(self, program: Any) -> Any:
        """An IRModule from an IRModule, or a PrimFunc from a PrimFunc."""
        module = super().__call__(_as_module(program))
        return next(iter(module.functions.values())) if is_prim_func(program) else module

    def explain(self, program: Any) -> list[str]:
        """What the pass changes in a PrimFunc or an IRModule, what it leaves alone, and why."""
        outcomes = self._rewrite(_functions(_as_module(program)))
        return [
            f"In {name}: {sentence}" if len(outcomes) > 1 else sentence
            for name, (_, sentences) in outcomes.items()
            for sentence in sentences
        ]


def _as_module(program: object) -> Any:
    if isinstance(program, IRModule):
        return program
    if not is_prim_func(program):
        raise TypeError(f"a pass takes an IRModule or a PrimFunc, not {type(program).__name__}")
    return IRModule.from_expr(program)


def _functions(module: Any) -> dict[str, PrimFunc]:
    found = {name.name_hint: function for name, function in module.functions.items() if is_prim_func(function)}
    return dict(sorted(found.items()))


def _transform(rewrite: Rewrite, module: Any) -> Any:
    result = module.clone()
    for name, (function, _) in rewrite(_functions(module)).items():
        result[module.get_global_var(name)] = function
    return result
