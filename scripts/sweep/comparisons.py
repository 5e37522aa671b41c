"""Judges an example's comparisons again, and knows which kernels each of them tests.

Some examples only print a difference, and some have tolerances that zeros would pass.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_ATEN = torch.ops.aten


def origins(value: object) -> set[str]:
    """The kernels that these tensors' values came from."""
    return set().union(*(getattr(x.untyped_storage(), "origins", ()) for x in tensors(value)))


def add_origins(value: object, sites: Iterable[str]) -> None:
    for x in tensors(value):
        x.untyped_storage().origins = origins(x) | set(sites)


def tensors(value: object) -> Iterator[torch.Tensor]:
    return (x for x in tree_leaves(value) if isinstance(x, torch.Tensor) and x.layout == torch.strided)


class Following(TorchDispatchMode):
    """Carries origins through torch's operators, and fills empty tensors with bytes of 0xFF.

    As on a GPU, it divides by a number as a product with its inverse, which some examples' exact references rely on.
    """

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if operator is _ATEN.div.Tensor and arguments[0].dtype == torch.float32 and isinstance(arguments[1], float):
            operator, arguments = _ATEN.mul.Tensor, (arguments[0], 1 / arguments[1])
        result, name = operator(*arguments, **keywords or {}), operator.__name__
        if "empty" in name:
            result.untyped_storage().fill_(0xFF)
        elif "_like" not in name and not name.startswith("new_"):
            add_origins(result, origins(arguments[0] if operator is _ATEN.index.Tensor else (arguments, keywords)))
        return result


def error(a: torch.Tensor, b: torch.Tensor) -> float | None:
    """Relative, in the norm or in the largest element, whichever is worse. Integers must be equal, and nothing NaN.

    It is None if there is nothing to see: for masks, and for zeros.
    """
    is_exact, is_mask = not (a.is_floating_point() or b.is_floating_point()), a.dtype == torch.bool
    a, b = torch.broadcast_tensors(a.detach().double(), b.detach().double())
    finite = a.isfinite() & b.isfinite()
    if not torch.equal(a[~finite], b[~finite]) or (is_exact and not torch.equal(a, b)):
        return float("inf")
    a, b = a[finite], b[finite]
    if is_mask or not (a.any() or b.any()):
        return None
    return max(float((a - b).norm(order) / max(a.norm(order), b.norm(order))) for order in (2, torch.inf))


class Comparisons:
    def __init__(self, tolerance: float) -> None:
        self._tolerance = tolerance
        self.made: list[dict[str, Any]] = []

    def __call__(self, a: torch.Tensor, b: torch.Tensor, *, passed: bool = True) -> None:
        """It tests the kernels that just one side came from."""
        if (sites := origins(a) ^ origins(b)) and ((found := error(a, b)) is not None or not passed):
            agrees = passed and found is not None and found <= self._tolerance
            self.made.append({"sites": sorted(sites), "error": found, "passed": passed, "agrees": agrees})

    def watching(self, compare: Callable[..., Any]) -> Callable[..., Any]:
        """An example's own function of two tensors. Its verdict must hold too."""

        def watched(*arguments: Any, **keywords: Any) -> Any:
            a, b, *_ = tensors((arguments, keywords))
            try:
                result = compare(*arguments, **keywords)
            except AssertionError:
                self(a, b, passed=False)
                raise
            self(a, b, passed=result is not False)
            return result

        return watched
