"""Reads a packed weight's header from its JSON."""

import json
from dataclasses import replace
from functools import lru_cache
from typing import Any

from ..formats import FORMATS, PLAIN, Header
from ..formats.header import GATED_RUNS
from ..intrinsics.isa import BF16, FP16, FP32, DType, as_dtype

SEALED_VERSION, NEWEST_VERSION = 3, 4
"""The first with a checksum, as which versions 1 and 2 are stored, and the last that can be read."""
_PLAIN = {"n": int, "k": int, "dtype": str, "layout": str, "version": int}
_QUANTISED = _PLAIN | {"scheme": str, "stored": str, "group": int, "zeros": bool, "columns": int, "excess": str}
_FIELDS = {1: _PLAIN, 2: _QUANTISED, 4: _QUANTISED | {"static": bool, "gated": int, "experts": int}}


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
    if type(version) is int and version > NEWEST_VERSION:
        raise ValueError(
            f"the weight has format version {version}, and this tl-ext reads up to {NEWEST_VERSION}; upgrade it"
        )
    return found


@lru_cache(maxsize=1024)
def parse(text: str) -> Header:
    """Of a weight in memory, or of one that was stored before version 3."""
    found = fields_of(text)
    version, dtype = found["version"], str(found.get("dtype"))
    found = found if version == 1 else {"excess": ""} | found
    types = {name: type(value) for name, value in found.items()}
    if type(version) is not int or types != _FIELDS.get(version) or min(found["n"], found["k"]) < 0:
        raise ValueError(f"the header of a packed weight is damaged: {text[:200]}")
    scheme, gated = found.get("scheme", ""), found.get("gated", 0)
    kind = FORMATS.get(scheme) if dtype in map(str, (FP16, BF16, FP32)) else None
    if kind or (not scheme and found.get("stored", dtype) == dtype):
        format = replace((kind or type(PLAIN)).of(dtype, found.get("group", 0), found.get("zeros", False)), gated=gated)
        rest = {name: found[name] for name in ("layout", "columns", "excess", "static", "experts") if name in found}
        header = Header(format, found["n"], found["k"], dtype, found.get("stored", dtype), **rest)
        is_shaped = header.version == version and header.experts >= 0 and header.n % format.halves == 0
        if is_shaped and format.allows(header) and (target := format.layouts(header.stored).get(header.layout)):
            if gated in (0, GATED_RUNS[target.is_amd]):
                return header
    raise ValueError(f"no packed weight has the dtype {dtype!r} in the layout {found['layout']!r}: {text[:200]}")
