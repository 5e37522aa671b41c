"""The headers that a model's packed weights can have, from its config alone."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import torch

from ..formats import Header
from ..intrinsics.isa import Target
from ..nn.hf.sharded import ShardedLayer
from ..weights.configs import importer_for
from ..weights.configs.members import Member, Settings, kinds_in
from ..weights.header import parse
from ..weights.quantize import quantize
from .models import every_layer_of, experts_of, has_experts

MOST_COLUMNS = 2**18
_ROWS = 128
"""Of the weight that stands for a layer's. A format depends on the columns alone."""


@dataclass(frozen=True)
class Headers:
    config: Path
    settings: Settings | None
    scheme: str | None
    """In which plain layers are quantised as they load."""
    dtypes: tuple[torch.dtype, ...]
    """The activations', and then any other that the checkpoint's scales may have."""
    target: Target
    ranks: int

    def __iter__(self) -> Iterator[Header]:
        """Any layer may be plain, or of any kind that the config has."""
        layers, ranks = every_layer_of(self.config, self.ranks), self.ranks
        for kind, dtype in product(self._kinds(), self.dtypes):
            if kind is None and dtype != self.dtypes[0]:
                continue
            if kind is None or kind["quant_method"] != "mxfp4":
                for name, (n, k) in layers.items():
                    shard = ShardedLayer(kind, dtype, k, 0, ranks if name.endswith(("o", "down")) else 1)
                    yield from (replace(each, n=n) for each in self._of(shard))
            if has_experts(self.config):
                yield from self._of_experts(kind, dtype)

    def _of_experts(self, kind: Settings | None, dtype: torch.dtype) -> Iterator[Header]:
        """Each rank may have a part of every one, or some whole ones."""
        count, _, hidden, inner = experts_of(self.config, 1)
        for ranks, own in {(self.ranks, count), (1, count), (1, max(1, count // self.ranks))}:
            down = ShardedLayer.of_down(kind, dtype, inner, 0, ranks)
            yield from (replace(each, n=hidden, experts=own) for each in self._of(down))
            for each in self._of(ShardedLayer(kind, dtype, hidden)):
                yield replace(replace(each, n=down.k).with_up(), experts=own)

    def _kinds(self) -> list[Settings | None]:
        """Those that tl-ext reads, of which a quantised model must have one."""
        kinds: list[Settings | None] = []
        for kind in kinds_in(self.settings) if self.settings else ():
            with suppress(ValueError):
                importer_for(kind)
                kinds += [kind] * (kind not in kinds)
        if self.settings and not kinds:
            importer_for(self.settings)
        return [None, *kinds]

    def _of(self, shard: ShardedLayer) -> Iterator[Header]:
        """For each rank, if its columns can be cut so."""
        if shard.k * shard.ranks > MOST_COLUMNS:
            raise ValueError(f"a layer may have {MOST_COLUMNS} columns at most, and one has {shard.k * shard.ranks}")
        try:
            shard.require_even([])
        except ValueError:
            return
        tensors = {name: _blank(shard, name, member) for name, member in shard.members.items()}
        for rank in range(shard.ranks if shard.shares_groups else 1):
            weight = replace(shard, rank=rank).imported("a layer", tensors, self.target.name)
            yield parse(weight._header)
        if self.scheme and shard.kind is None:
            yield parse(quantize(tensors["weight"], self.scheme, target=self.target.name)._header)


def _blank(shard: ShardedLayer, name: str, member: Member) -> torch.Tensor:
    """Act-order is a shuffle. Scales differ, or they would be taken for one group's."""
    shape, seeded = shard.shape(name, _ROWS), torch.Generator().manual_seed(0)
    if list(member.axes) == ["k"]:
        size = max(each.axes.get("k", 0) for each in shard.members.values())
        return torch.randperm(*shape, generator=seeded).int() // size
    if member.dtype.is_floating_point:
        return (1 + torch.rand(shape, generator=seeded)).to(member.dtype)
    return torch.full(shape, member.blank, dtype=member.dtype)
