"""Packed weights in safetensors files."""

import os
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from ..files import replacing
from .packed import PackedWeight

_HEADER = "tl_ext:"
"""With a tensor's name, the key of its header in the file's metadata."""


def save(weights: Mapping[str, PackedWeight | torch.Tensor], path: str | os.PathLike[str]) -> None:
    """Writes packed weights, and plain tensors such as their biases. If it fails, an older file stays as it was."""
    if not isinstance(weights, Mapping):
        raise TypeError(f'save takes names and weights, as in {{"name": w}}, not {type(weights).__name__}')
    tensors, metadata, seen = {}, {"format": "pt"}, set()
    for name, weight in weights.items():
        if not isinstance(name, str) or not isinstance(weight, PackedWeight | torch.Tensor):
            raise TypeError(
                f"save takes packed weights and tensors under strings, not {type(weight).__name__} under {name!r}"
            )
        if name == "__metadata__" or weight.device.type == "meta":
            raise ValueError(
                f"cannot save {name!r}: "
                + ("it has no data" if weight.device.type == "meta" else "that name is reserved")
            )
        if isinstance(weight, PackedWeight):
            metadata[_HEADER + name], weight = weight._header, weight._data
        storage = weight.untyped_storage().data_ptr()  # safetensors refuses tensors that share one.
        tensors[name] = (weight.clone() if storage in seen else weight).detach().resolve_neg().contiguous()
        seen.add(storage)
    with replacing(Path(path)) as draft:
        draft.touch()
        mode = draft.stat().st_mode  # safetensors would leave the file to its owner alone.
        try:
            save_file(tensors, draft, metadata)
            draft.chmod(mode)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None


def load(path: str | os.PathLike[str], *, device: str | torch.device = "cpu") -> dict[str, PackedWeight | torch.Tensor]:
    """What `save` wrote."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no file {path}")
    try:
        with safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            # A copy, since the file's own pages would change or vanish with it.
            found = {name: file.get_tensor(name).to(device, copy=True) for name in names}
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, damaged or no safetensors file: {error}") from None
    for key, header in metadata.items():
        if (name := key.removeprefix(_HEADER)) != key:
            try:
                found[name] = PackedWeight(found.get(name, torch.empty(0)), header)
            except ValueError as error:
                raise ValueError(f"cannot load {name!r} from {path}: {error}") from None
    return found
