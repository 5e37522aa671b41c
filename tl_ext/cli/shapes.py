"""The shapes that `bench` and `tune` take: from their options, or from a CSV file as a spreadsheet saves it."""

import codecs
import csv
import re
from collections.abc import Sequence
from pathlib import Path

from ..kernels.problem import Shape

LARGE = [Shape(*[size] * 3) for size in (2048, 4096, 8192)] + [Shape(4096, 28672, 4096), Shape(8192, 8192, 1024)]
ROWS = 1, 16, 64, 256, 4096
_LAYERS = (4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336), (7168, 16384), (2112, 7168)
LAYERS = [Shape(m, n, k) for n, k in _LAYERS for m in ROWS]

MOST_BYTES = 2**20
_SEPARATORS = ",;\t| "
_SIZE = re.compile(r"([0-9]{1,18})(?:[.,]00?)?")
"""A spreadsheet may add decimals. Three would be thousands."""


def chosen(m: int | None, n: int | None, k: int | None, file: Path | None, default: Sequence[Shape]) -> Sequence[Shape]:
    if (m, n, k).count(None) not in (0, 3) or (file and m is not None):
        raise ValueError("give all of -m, -n and -k, or --shapes, or none of them")
    if m is None:
        return read(file) if file else default
    (shape := Shape(m, n, k)).require_within_limits()
    return [shape]


def read(path: Path) -> list[Shape]:
    """Below a line that names the columns M, N and K. Without M, each layer gets the usual ones."""
    shapes: list[Shape] = []
    separator, names = "", list[str]()
    for number, line in enumerate(re.split(r"\r\n?|\n", _text(path)), 1):
        try:
            is_comment = line.lstrip().startswith("#")
            if not (is_comment and names) and (header := _header(line.lstrip("# "))):  # numpy writes one so.
                separator, names = header
            elif is_comment or not line.strip(_SEPARATORS + '"\xa0'):
                continue
            elif names:
                shapes += _row(_cells(line, separator), names)
            elif any(sum(bool(_SIZE.fullmatch(cell)) for cell in _cells(line, each)) > 2 for each in _SEPARATORS):
                raise ValueError("these sizes could be in any order; put a line such as M,N,K above them")
        except (ValueError, csv.Error) as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    if not shapes:
        raise ValueError(f"{path} has no shapes; it needs a line that names the columns, such as M,N,K, and then rows")
    return list(dict.fromkeys(shapes))


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > MOST_BYTES:
        raise ValueError(f"a file of shapes may have {MOST_BYTES} bytes, and {path} has more")
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")  # Only labels can be otherwise.


def _cells(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _header(line: str) -> tuple[str, list[str]] | None:
    for separator in _SEPARATORS:
        names = [cell.lower() for cell in _cells(line, separator)]
        if "n" in names and "k" in names:
            if twice := [name for name in "mnk" if names.count(name) > 1]:
                raise ValueError(f"two columns are named {twice[0].upper()}")
            return separator, names
    return None


def _row(cells: list[str], names: list[str]) -> list[Shape]:
    if any(cells[len(names) :]):
        raise ValueError(f"it has {len(cells)} cells under {len(names)} names; write sizes without separators")
    sizes = {}
    for name, cell in zip(names, cells + [""] * len(names), strict=False):
        if name in ("m", "n", "k"):
            if not (size := _SIZE.fullmatch(cell)):
                raise ValueError(f"{name.upper()} must be a whole number in plain digits, not {cell[:40]!r}")
            sizes[name] = int(size[1])
        elif name and "m" not in names and _SIZE.fullmatch(cell):
            raise ValueError(f"no column is named M, and {name!r} holds a number; name it M, or remove it")
    shapes = [Shape(m, sizes["n"], sizes["k"]) for m in ([sizes["m"]] if "m" in sizes else ROWS)]
    for shape in shapes:
        shape.require_within_limits()
    return shapes
