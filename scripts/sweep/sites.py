"""Finds the examples' kernels, and knows them again in a traced program. A kernel is one `T.Kernel` in the source."""

import ast
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

from tilelang.language.eager.builder import Builder
from tilelang.language.kernel import KernelLaunchFrame

_ATTRIBUTE = "sites"


def is_site(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("Kernel", "ClusterKernel")


def all_sites(examples: Path) -> list[str]:
    """Each as file:line."""
    return [f"{path.relative_to(examples)}:{line}" for path in sorted(examples.rglob("*.py")) for line in _lines(path)]


def sites_in(program: Any) -> list[str]:
    return str(program.attrs.get(_ATTRIBUTE, "")).split()


@contextmanager
def marking_sites(examples: Path) -> Iterator[None]:
    """Programs that are traced in here remember theirs."""
    enter, finish = KernelLaunchFrame.__enter__, Builder.get

    def entered(launch: Any) -> Any:
        frame = inspect.currentframe()
        while frame and not (path := Path(frame.f_code.co_filename).resolve()).is_relative_to(examples):
            frame = frame.f_back
        if frame:
            line = min(_lines(path), key=lambda line: abs(line - frame.f_lineno))
            vars(Builder.current()).setdefault(_ATTRIBUTE, []).append(f"{path.relative_to(examples)}:{line}")
        return enter(launch)

    def finished(builder: Any) -> Any:
        return finish(builder).with_attr(_ATTRIBUTE, " ".join(vars(builder).get(_ATTRIBUTE, ())))

    with patch.object(KernelLaunchFrame, "__enter__", entered), patch.object(Builder, "get", finished):
        yield


@cache
def _lines(path: Path) -> list[int]:
    return sorted(node.lineno for node in ast.walk(ast.parse(path.read_bytes())) if is_site(node))
