"""Runs an example where it lies, with other sizes."""

import ast
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from .comparisons import Comparisons
from .sites import is_site

_COMPARISONS = {
    *("allclose", "assert_close", "assert_similar", "assert_tensors_similar", "calc_diff", "compare_tensors"),
    *("cosine_diff", "cosine_similarity", "equal", "get_err_ratio", "torch_assert_close", "validate_tensor_match"),
}


@dataclass(frozen=True)
class Case:
    """A function here may return pairs of tensors, to be compared."""

    file: str
    run: str | Callable[[Any], Any] = ""
    """Its command line, or a function of its module."""
    values: Mapping[str | int, Any] = field(default_factory=dict)
    """Outside its kernels, in place of what it assigns or passes to these names, and of these numbers."""
    target: str = "sm_90a"
    until: tuple[str, Callable[[Any], Any] | None] | None = None
    """It ends at the last assignment to this `function.name` or global, with a call of this on the variables there."""
    processors: int | None = None
    """The GPU's SMs, if not the usual number."""
    tolerance: float = 0.02
    """For `comparisons.error`."""


class _Done(BaseException):
    pass


def run(case: Case, examples: Path, compare: Comparisons) -> None:
    def compare_all(pairs: Any) -> None:
        for pair in pairs if isinstance(pairs, list | zip) else ():
            compare(*pair)

    def end(variables: dict[str, Any]) -> None:
        compare_all(case.until[1] and case.until[1](SimpleNamespace(**vars(module) | variables)))
        raise _Done

    path, is_script = (examples / case.file).resolve(), isinstance(case.run, str)
    module = ModuleType("__main__" if is_script else path.stem)
    vars(module).update(__file__=str(path), _watching=compare.watching, _end=end, _values=case.values)
    sys.modules[module.__name__], sys.argv = module, [str(path), *(case.run.split() if is_script else ())]
    sys.path[:0] = str(path.parent), str(examples.parent)
    tree = ast.parse(path.read_bytes())
    ast.fix_missing_locations(_Rewriter(case, tree).visit(tree))
    try:
        exec(compile(tree, path, "exec"), vars(module))
        if not is_script:
            compare_all(case.run(module))
    except _Done:
        pass


class _Rewriter(ast.NodeTransformer):
    def __init__(self, case: Case, tree: ast.Module) -> None:
        self._values, self._last = case.values, None
        if case.until:
            function, _, name = case.until[0].rpartition(".")
            scope = next((node for node in tree.body if getattr(node, "name", None) == function), tree)
            self._last = max(
                (node for node in ast.walk(scope) if name in _assigned(node)), key=lambda node: node.lineno
            )

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        return node if any(map(is_site, ast.walk(node))) else self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> list[ast.AST]:
        self.generic_visit(node)
        names = _assigned(node)
        if isinstance(node.targets[0], ast.Name) and names[0] in self._values:
            node.value = self._value(names[0], node.value)
        more = [f"{name} = _values[{name!r}]" for name in names if name in self._values]
        more += ["_end(locals())"] * (node is self._last)
        return [node, *ast.parse("\n".join(more)).body]

    def visit_keyword(self, node: ast.keyword) -> ast.AST:
        node.value = self._value(node.arg, self.visit(node.value))
        return node

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        return self._value(node.value, node) if type(node.value) is int else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if ast.unparse(node.func).rpartition(".")[2] in _COMPARISONS:
            node.func = ast.Call(ast.Name("_watching", ast.Load()), [node.func], [])
        return node

    def _value(self, key: object, own: ast.expr) -> ast.expr:
        return ast.parse(f"_values[{key!r}]", mode="eval").body if key in self._values else own


def _assigned(node: ast.AST) -> list[str]:
    targets = ast.Tuple(node.targets if isinstance(node, ast.Assign) else [])
    return [
        each.id
        for each in ast.walk(targets)
        if isinstance(getattr(each, "ctx", None), ast.Store) and isinstance(each, ast.Name)
    ]
