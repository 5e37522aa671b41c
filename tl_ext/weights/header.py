"""Reads a packed weight's header from its JSON."""

import json
from functools import lru_cache
from typing import Any

from ..formats import FORMATS, PLAIN, Header
from ..intrinsics.isa import BF16, FP16, FP32, DType, as_dtype

STORED_VERSION = 3
_PLAIN = {"n": int, "k": int, "dtype": str, "layout": str, "version": int}
_QUANTISED = _PLAIN | {"scheme": str, "stored": str, "group": int, "zeros": bool, "columns": int, "excess": str}


def operand_dtype(dtype: object, what: str) -> DType:
    name = str(dtype).removeprefix("torch.")
    if name not in map(str, PLAIN.dtypes):
        raise TypeError(
            f"{what} must be float16, bfloat16, int8 or fp8, not {name}; convert it with .to(torch.bfloat16)"
        )
    return as_dtype(name)


def fields_of(text: str) -> dict[str, Any]:
    try:
        found: dict[str, Any] = json.loads(text)
        version = found["version"]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ValueError(f"this is damaged, or not the header of a packed weight: {text[:100]!r}") from None
    if type(version) is int and version > STORED_VERSION:
        raise ValueError(
            f"the weight has format version {version}, and this tl-ext reads up to {STORED_VERSION}; upgrade it"
        )
    return found


@lru_cache(maxsize=1024)
def parse(text: str) -> Header:
    """Of a weight in memory, or of one that was stored before version 3."""
    found = fields_of(text)
    version, dtype = found["version"], str(found.get("dtype"))
    wanted, found = (_PLAIN, found) if version == 1 else (_QUANTISED, {"excess": ""} | found)
    types = {name: type(value) for name, value in found.items()}
    if types != wanted or version not in (1, 2) or min(found["n"], found["k"]) < 0:
        raise ValueError(f"the header of a packed weight is damaged: {text[:200]}")
    kind = FORMATS.get(found["scheme"]) if version == 2 and dtype in map(str, (FP16, BF16, FP32)) else None
    if kind or version == 1:
        format = kind.of(dtype, found["group"], found["zeros"]) if kind else PLAIN
        rest = found.get("stored", dtype), found["layout"], found.get("columns", 0), found.get("excess", "")
        header = Header(format, found["n"], found["k"], dtype, *rest)
        if format.allows(header) and header.layout in format.layouts(header.stored):
            return header
    raise ValueError(f"no packed weight has the dtype {dtype!r} in the layout {found['layout']!r}: {text[:200]}")
