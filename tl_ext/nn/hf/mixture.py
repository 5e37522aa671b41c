"""Loads a module of fused experts an expert at a time, where transformers would first join them all."""

from collections.abc import Iterator
from contextlib import suppress

import torch

from ...weights.joining import cat, stack_of
from ...weights.packed import PackedWeight
from .. import fused
from ..conversion import packer
from ..experts import PROJECTIONS, Experts
from ..layers import Filter, Packer
from .experts import StoredExperts
from .importing import Importing, loading
from .matching import require_shapes


class ExpertsLoading:
    def __init__(self, stored: StoredExperts, importing: Importing, packed: Packer | None) -> None:
        """Without a packer, plain experts stay plain."""
        self.stored, self._module, self._importing, self._packer = stored, stored.module, importing, packed
        self._activation, self._parameters = fused.activation_of(stored.module), dict(stored.module._parameters)

    def bytes_for(self, member: str, filter: Filter | None) -> int:
        """That one of the module's parameters will take."""
        plain, stored = self._parameters[member], self.stored
        if member in PROJECTIONS and stored.is_packed(member):
            return sum(each.meta.nbytes for each, projection in stored.tensors.items() if projection == member)
        if member in PROJECTIONS and self._packer:
            if fused.is_chosen(filter, stored.name, next(fused.matrices(self._module, "gate_up_proj"))):
                return fused.packed(member, fused.matrices(self._module, member), len(plain), self._packer).nbytes
        return int(plain.nbytes)

    def hide(self) -> None:
        """transformers neither reads nor allocates what is no parameter."""
        for member, parameter in self._parameters.items():
            delattr(self._module, member)
            setattr(self._module, member, parameter.data)

    def finish(self, device: torch.device, filter: Filter | None) -> Experts | None:
        """The module's replacement. If it has none, it gets its plain weights."""
        for member, parameter in self._parameters.items():
            setattr(self._module, member, parameter if member in PROJECTIONS else self._plain(member, device))
        plain = [each for each in PROJECTIONS if not self.stored.is_packed(each)]
        first = next(self.stored.plain(plain[0], device)) if plain else None
        packed = self._packer if first is not None and fused.is_chosen(filter, self.stored.name, first) else None
        if len(plain) < len(PROJECTIONS):
            return self._replacement(device, packed or packer(None, "auto", True, self._importing.target, device))
        if packed:
            with suppress(ValueError):  # `convert_with` will name it.
                return self._replacement(device, packed)
        for projection in PROJECTIONS:
            setattr(self._module, projection, self._plain(projection, device))
        return None

    def _plain(self, member: str, device: torch.device) -> torch.nn.Parameter:
        layout, projection = fused.layout_of(self._module), member.removesuffix("_bias")
        experts = [layout.theirs(projection, x) for x in self.stored.plain(member, device)]
        return torch.nn.Parameter(torch.stack(experts))

    def _replacement(self, device: torch.device, packed: Packer) -> Experts:
        weights = [self._weight(projection, device, packed) for projection in PROJECTIONS]
        return fused.replacement(self._module, weights, self._activation)

    def _weight(self, projection: str, device: torch.device, packed: Packer) -> PackedWeight:
        stored, like, name = self.stored, self._parameters[projection], f"{self.stored.name}.{projection}"
        if not stored.is_packed(projection):
            return fused.packed(projection, stored.plain(projection, device), len(like), packed)
        if projection in stored.saved:
            tensors = {member: each[...] for member, each in stored.saved[projection].items() if member != "bias"}
            weight = self._importing(name, tensors, like.dtype, device)
        else:
            with loading(name):
                weight = stack_of(len(like), self._imported(projection, device))
        shape = len(like), *fused.layout_of(self._module).by_row(like[0]).shape
        require_shapes([name] * (weight.shape != shape))
        return weight

    def _imported(self, projection: str, device: torch.device) -> Iterator[PackedWeight]:
        like = self._parameters[projection]
        for expert in range(len(like)):
            parts = [self._importing(*layer, like.dtype, device) for layer in self.stored.layers(projection, expert)]
            yield cat(parts, gated=True) if len(parts) == 2 else parts[0]
