"""Packed weights in safetensors files."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save as serialised
from safetensors.torch import save_file

from ..files import replacing
from ..formats.ranges import has_values
from .dense import require_dense
from .digests import copied, digest_of
from .header import SEALED_VERSION, fields_of, parse
from .packed import PackedWeight
from .seals import checksum_of, opened, sealed

Tensor = torch.Tensor
_HEADER = "tl_ext:"
"""With a tensor's name, the key of its header in the file's metadata."""
_RESERVED = "__metadata__"
_VERSION, _CHECKSUM = _HEADER + _RESERVED, "tl_ext.checksum"
"""The file's own. Either one marks it as new, so no flipped bit makes it an old one that has no checksum."""


def save(weights: Mapping[str, PackedWeight | torch.Tensor], path: str | os.PathLike[str]) -> None:
    """Writes packed weights, and plain tensors such as their biases. If it fails, an older file stays as it was."""
    if not isinstance(weights, Mapping):
        raise TypeError(f'save takes names and weights, as in {{"name": w}}, not {type(weights).__name__}')
    tensors, digests, seen = {}, {}, set()
    metadata = {"format": "pt", _VERSION: json.dumps({"version": SEALED_VERSION})}
    for name, weight in weights.items():
        tensor = _storable(name, weight)
        storage = tensor.untyped_storage().data_ptr()  # safetensors refuses tensors that share one.
        tensors[name], digests[name] = tensor.clone() if storage in seen else tensor, digest_of(tensor)
        seen.add(storage)
        if isinstance(weight, PackedWeight):
            metadata[_HEADER + name] = sealed(tensor, parse(weight._header), digests[name])
    metadata[_CHECKSUM] = _checksum(metadata, tensors, digests)
    with replacing(Path(path)) as draft:
        draft.touch()
        mode = draft.stat().st_mode  # safetensors would leave the file to its owner alone.
        try:
            save_file(tensors, draft, metadata)
            draft.chmod(mode)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None


def _storable(name: object, weight: object) -> Tensor:
    """A tensor whose bytes are its values."""
    if not isinstance(name, str) or not isinstance(weight, PackedWeight | Tensor):
        raise TypeError(
            f"save takes packed weights and tensors under strings, not {type(weight).__name__} under {name!r}"
        )
    tensor = weight._data if isinstance(weight, PackedWeight) else weight
    require_dense(tensor, f"cannot save {name!r}: it")
    if name == _RESERVED or not has_values(tensor):
        raise ValueError(
            f"cannot save {name!r}: " + ("that name is reserved" if name == _RESERVED else "it has no data")
        )
    try:
        serialised({"": torch.empty(1, dtype=tensor.dtype, device="cpu")})
    except (KeyError, SafetensorError):
        remedy = "save torch.view_as_real of it" if tensor.is_complex() else "view it as integers"
        raise TypeError(f"cannot save {name!r}: safetensors files hold no {tensor.dtype}; {remedy}") from None
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def _checksum(metadata: Mapping[str, str], tensors: Mapping[str, Tensor], digests: Mapping[str, str]) -> str:
    return checksum_of(metadata, {name: (str(x.dtype), x.shape, digests[name]) for name, x in tensors.items()})


def load(path: str | os.PathLike[str], *, device: str | torch.device = "cpu") -> dict[str, PackedWeight | torch.Tensor]:
    """What `save` wrote. It refuses a damaged file."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no file {path}")
    try:
        with safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            mapped = {name: file.get_tensor(name) for name in names}
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, damaged or no safetensors file: {error}") from None
    has_checksum, checksum = _VERSION in metadata or _CHECKSUM in metadata, metadata.pop(_CHECKSUM, None)
    tensors, digests = copied(mapped, torch.device(device))
    found: dict[str, PackedWeight | Tensor] = dict(tensors)
    for key, header in metadata.items():
        if (name := key.removeprefix(_HEADER)) != key:
            try:
                if key == _VERSION:
                    fields_of(header)
                else:
                    found[name] = PackedWeight._of(
                        *opened(tensors.get(name, torch.empty(0)), header, digests.get(name))
                    )
            except ValueError as error:
                raise ValueError(f"cannot load {name!r} from {path}: {error}") from None
    if has_checksum and checksum != _checksum(metadata, tensors, digests):
        raise ValueError(f"{path} is damaged: its checksum does not match; copy or save it again")
    return found
