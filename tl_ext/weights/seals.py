"""The stored form of a header, which holds a checksum. A weight in memory has none, so none goes stale there."""

import json
import traceback
from dataclasses import replace
from typing import Any

import torch
import xxhash

from ..formats import Header
from ..formats.ranges import has_values
from .digests import digest_of
from .encoding import examined, require_intact
from .header import NEWEST_VERSION, SEALED_VERSION, fields_of, parse

Tensor = torch.Tensor
_LATER_VERSIONS = range(SEALED_VERSION + 1, NEWEST_VERSION + 1)
"""A weight in memory has these too, but no seal."""


def checksum_of(*things: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(things, sort_keys=True).encode())


def sealed(data: Tensor, header: Header, digest: str | None = None) -> str:
    """Its length does not depend on the data. `ordinary` spares a reader the look at every scale."""
    if _is_within("_legacy_save"):
        raise ValueError("torch.save's legacy format hides a weight's bytes from its checksum; use the default one")
    (same, found), version = examined(data, header), max(SEALED_VERSION, header.version)
    fields = header.fields | {"version": version, "ordinary": int(same is data and not found.excess)}
    return json.dumps(fields | {"checksum": checksum_of(fields, digest or digest_of(data))})


def opened(data: Tensor, text: str, digest: str | None = None) -> tuple[Tensor, Header]:
    """The weight in memory, from one of any version."""
    fields, checksum, is_ordinary = fields_of(text), None, False
    is_older = fields["version"] == SEALED_VERSION
    if is_sealed := is_older or (fields["version"] in _LATER_VERSIONS and "ordinary" in fields):
        checksum = fields.pop("checksum", None)
        rest = fields | ({"version": 2 if "scheme" in fields else 1} if is_older else {})
        is_ordinary, text = bool(rest.pop("ordinary", 0)), json.dumps(rest)
    header = parse(text)
    if header.nbytes != data.numel() or data.dtype != torch.uint8 or data.dim() != 1:
        raise ValueError(f"the packed weight needs {header.nbytes} bytes, not {data.dtype} {list(data.shape)}")
    if not data.is_contiguous() or (has_values(data) and data.data_ptr() % 16):
        data = data.clone(memory_format=torch.contiguous_format)
    if is_sealed and (digest or has_values(data)) and checksum != checksum_of(fields, digest or digest_of(data)):
        raise ValueError("the packed weight is damaged: its checksum does not match; copy or save it again")
    require_intact(data, header)
    if header.format.decodes and header.dtype == "bfloat16" and _is_within("_legacy_load"):
        return data, replace(header, excess="was unpickled before its bytes (copy.deepcopy it), and may overflow")
    return (data, header) if is_ordinary else examined(data, header)


def _is_within(function: str) -> bool:
    """torch's legacy format fills tensors only after it has built every object, and says so to none."""
    return any(frame.f_code.co_name == function for frame, _ in traceback.walk_stack(None))
