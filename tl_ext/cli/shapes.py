"""A list of shapes, in a CSV file as a spreadsheet saves it."""

import csv
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path

from ..gemm import Shape
from .spelling import SPACES, readings, whole_number
from .text import text_of
from .totals import Sizes, ends_in_sums, is_summary

ROWS = 1, 16, 64, 256, 4096
_SIZES = "m", "n", "k"
_SEPARATORS = ",;\t| "
_RECORD = re.compile(r'(?: *#.*|(?:(?<![^,;|\s])"(?:[^"]|"")*+"(?![^,;|\s])|.)*+)\n')
"""A line, with those that its quoted cells run on to. csv cannot find them before the header gives the separator."""
_COMMENT = re.compile(r"\s*#(?!([A-Z/0]+[!?]|N/A)[,;\t|])")
"""A row may also start with a formula's error, such as #REF!."""
_INDEX = re.compile(r"(|#|index|idx|id|no|nr|row|line|layer|unnamed: \d+)\.?")
_SIZE = re.compile(r"\W*\d(?!\d* [a-z])")
"""Starts a cell that is meant as one, as a footer's "2 rows" is not."""


def read(path: Path, draw: Callable[[int, int], Sequence[int]] | None = None) -> list[Shape]:
    """Below a line that names the columns M, N and K. Without M, a layer gets `draw(N, K)`, or else the usual ones."""
    rows: list[Sizes] = []
    separator, names, line, last = ",", list[str](), 1, 0
    for record in _RECORD.findall(re.sub(r"\r\n?", "\n", text_of(path) + "\n")):
        is_comment = _COMMENT.match(record)
        try:
            if re.search(r"\w", record) and not (is_comment and names):
                cells = _cells(record, separator) if names else []
                sizes = {name: cell for name, cell in zip_longest(names, cells, fillvalue="") if name in _SIZES}
                if any(map(_SIZE.match, sizes.values())):
                    if not is_summary(cells, sizes, rows):
                        rows.append(_row(sizes, cells, names))
                        last = line
                elif header := _header(record.lstrip("# ")):  # numpy writes it as a comment.
                    separator, names = header
                elif not is_comment:
                    _require_note(record, separator, sizes)
        except (ValueError, csv.Error) as error:
            raise ValueError(f"{path}, line {line}: {error}") from None
        line += record.count("\n")
    if not rows:
        raise ValueError(f"{path} has no shapes; it needs a line that names the columns, such as M,N,K, and then rows")
    if ends_in_sums(rows):
        sums = ", ".join(map(str, rows[-1].values()))
        raise ValueError(f"{path}, line {last}: {sums} are the columns' sums; remove a total, or move a shape up")
    return list(dict.fromkeys(shape for row in rows for shape in _shapes(row, draw)))


def _cells(record: str, separator: str) -> list[str]:
    cells = next(csv.reader([record.strip(" \n")], delimiter=separator, skipinitialspace=True))
    return [cell.strip(SPACES) for cell in cells]


def _header(record: str) -> tuple[str, list[str]] | None:
    for separator in _SEPARATORS:
        with suppress(csv.Error):  # A quoted cell with several lines is one only under the right separator.
            names = [cell.lower() for cell in _cells(record, separator)]
            if "n" in names and "k" in names:
                if twice := [name for name in _SIZES if names.count(name) > 1]:
                    raise ValueError(f"two columns are named {twice[0].upper()}")
                return separator, names
    return None


def _row(sizes: dict[str, str], cells: list[str], names: list[str]) -> Sizes:
    if any(cells[len(names) :]):
        raise ValueError(f"it has {len(cells)} cells under {len(names)} names; name each, and write 4,096 as 4096")
    for name, cell in zip(names, cells, strict=False):
        if "m" not in sizes and name not in sizes and cell.isdecimal() and not _INDEX.fullmatch(name):
            raise ValueError(f"no column is named M, and {name[:40]!r} holds a number; name it M, or remove it")
    row = {name: whole_number(cell, name.upper()) for name, cell in sizes.items()}
    _shapes(row)[-1].require_within_limits()
    return row


def _shapes(row: Sizes, draw: Callable[[int, int], Sequence[int]] | None = None) -> list[Shape]:
    n, k = row["n"], row["k"]
    return [Shape(m, n, k) for m in ([row["m"]] if "m" in row else draw(n, k) if draw else ROWS)]


def _require_note(record: str, separator: str, sizes: dict[str, str]) -> None:
    """A title or a footer, and no row that went wrong."""
    if sizes and all(sizes.values()) and separator != " ":
        raise ValueError(f"N must be a whole number, not {sizes['n'][:40]!r}; correct the row, or start it with #")
    for other in _SEPARATORS.replace(separator, "") if sizes else _SEPARATORS:
        if sum(map(bool, map(readings, record.strip().replace('"', "").split(other)))) >= (len(sizes) or 3):
            raise ValueError(f"these sizes could be in any order; put a line such as {other.join('MNK')} above them")
