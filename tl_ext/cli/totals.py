"""Tells the rows that a spreadsheet computes from those above them."""

import re
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean, median

from .spelling import readings

Sizes = dict[str, int]
"""A row's, by the names of their columns."""

_TOTAL = re.compile(r"(.+ Total|(?i:(grand |sub-?)?totals?|sum|summe|gesamt)):?")
_STATISTICS: dict[str, Callable[[list[int]], float]] = {
    "average": fmean,
    "mean": fmean,
    "median": median,
    "min": min,
    "max": max,
    "count": len,
}


def is_summary(cells: Sequence[str], sizes: Mapping[str, str], above: Sequence[Sizes]) -> bool:
    """A shape may be labelled "max" too, so a statistic must also be that of the rows above."""
    label = next((cell for cell in cells if cell and not readings(cell)), "")
    if not (statistic := _STATISTICS.get(label.lower().rstrip(":"))) or len(above) < 2:
        return bool(_TOTAL.fullmatch(label))
    return all(
        any(abs(float(value) - statistic([row.get(name, 0) for row in above])) < 1 for value in readings(cell))
        for name, cell in sizes.items()
        if cell
    )


def ends_in_sums(rows: Sequence[Sizes]) -> bool:
    """Whether the last may be a total without a label. One that ends a sweep, as 1024, 2048, 3072 does, is not."""
    *above, last = rows
    are_sums = all(size == sum(row.get(name, 0) for row in above) for name, size in last.items())
    return are_sums and len({size / above[0].get(name, 1) for name, size in last.items()}) > 1
