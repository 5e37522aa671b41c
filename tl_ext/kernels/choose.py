"""Picks plans by the model of the machine."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..intrinsics.layout.bits import ceil_div
from .cost import cycles
from .plan import Plan
from .problem import Shape

MOST_PROGRAMS = 7
"""For one weight. The kernel that adds up split sums is the eighth."""
MOST_WINNERS = MOST_PROGRAMS - 1
"""The rest is for values of M that were not measured."""

_MOST_SPLITS = 32
_USUAL_ROWS = 1, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 2**20
"""The last makes sure of a plan that is not split."""


class Choice(NamedTuple):
    plan: Plan[Any]
    splits: int = 1

    def cycles(self, shape: Shape) -> float:
        return cycles(self.plan, shape, self.splits)


def splits_for(depth: int, most: int) -> int:
    """As many shares of `depth` tiles as there can be, if all but the last are equal and none is empty."""
    return int(ceil_div(depth, ceil_div(depth, most)))


def choices(plans: Iterable[Plan[Any]], shape: Shape) -> Iterator[Choice]:
    """K is split only where the tiles would leave processors idle, and into as many shares as fill them."""
    for plan in plans:
        target, (rows, cols, depth) = plan.problem.target, plan.tiles(shape)
        tiles = rows * cols * shape.batches
        if not plan.recipe.is_split:
            if tiles <= target.max_blocks:
                yield Choice(plan)
        elif shape.batches == 1 and tiles < plan.blocks:
            counts = {splits_for(depth, min(waves * plan.blocks // tiles, _MOST_SPLITS)) for waves in (1, 2)}
            yield from (Choice(plan, splits) for splits in sorted(counts - {1}))


def fastest(plans: Iterable[Plan[Any]], shape: Shape) -> Choice:
    best = min(choices(plans, shape), key=lambda choice: choice.cycles(shape), default=None)
    if best is None:
        raise ValueError("the output has more tiles than a launch has blocks; take a larger tile or a smaller shape")
    return best


def menu(plans: Sequence[Plan[Any]], n: int, k: int, measured: Mapping[int, Choice]) -> list[Plan[Any]]:
    """A few plans that serve every M between them: the `measured` winners, and then whichever would gain most."""

    def times(plan: Plan[Any]) -> list[float]:
        shapes = (Shape(m, n, k) for m in _USUAL_ROWS)
        return [min((choice.cycles(shape) for choice in choices([plan], shape)), default=1e30) for shape in shapes]

    chosen = list({choice.plan.recipe: choice.plan for choice in measured.values()}.values())[:MOST_WINNERS]
    table = {plan: times(plan) for plan in (*chosen, *plans)}
    ideal = [min(column) for column in zip(*table.values(), strict=True)]

    def loss(some: Sequence[Plan[Any]]) -> float:
        return sum(min(table[plan][i] for plan in some) / best for i, best in enumerate(ideal))

    fixed = len(chosen)
    while len(chosen) < MOST_PROGRAMS:
        chosen.append(min(plans, key=lambda plan: loss([*chosen, plan])))
    for place in range(fixed, MOST_PROGRAMS):  # The first picks were compromises, which later ones may make needless.
        others = chosen[:place] + chosen[place + 1 :]
        chosen[place] = min((*others, *plans), key=lambda plan: loss([*others, plan]))
    return list(dict.fromkeys(chosen))
