"""Whole numbers, as spreadsheets spell them."""

import re
from decimal import Decimal

SPACES = " \t\n\xa0\u2009\u202f\ufeff\udca0"
"""The last is Windows-1252's no-break space, which is no UTF-8."""
_NUMBERS = [
    re.compile(
        rf"(?P<units>(?!0\d\d\b)\d+|[1-9]\d?\d?(?:[{comma}'’\udc92_{SPACES}]\d{{2,3}})+(?<=\d{{3}})(?![eE]))"
        rf"(?:[{point}](?P<decimals>\d+))?(?:[eE](?P<exponent>[+-]?\d{{1,2}}))?"
    )
    for point, comma in (".,", ",.")
]
"""With either decimal mark. 096 is none, but the end of a 4,096 that a separator has cut."""
_LONGEST = 40


def whole_number(cell: str, name: str) -> int:
    values = readings(cell)
    whole = sorted({int(value) for value in values if value == int(value)})
    if not whole:
        problem = f"must be a whole number, not {cell[:_LONGEST]!r}"
    elif len(whole) > 1:
        problem = f"is {cell!r}, which may be {whole[0]} or {whole[1]}"
    elif any(int(value.as_tuple().exponent) > 0 for value in values):  # A sheet shows 4096 as 4.10E+03.
        problem = f"is {cell!r}, which may have been rounded"
    else:
        return whole[0]
    raise ValueError(f"{name} {problem}; write it in plain digits")


def readings(cell: str) -> list[Decimal]:
    """The numbers that it may mean."""
    bare = cell.lstrip("='+").strip('"')  # '4096 and ="4096" keep a number as text.
    found = (number.fullmatch(bare) for number in _NUMBERS if len(bare) <= _LONGEST)
    parts = (each.groups("") for each in found if each)
    return [Decimal(re.sub(r"\D", "", units) + f".{decimals}e{exponent or 0}") for units, decimals, exponent in parts]
