"""One rank's part of a checkpoint's layer, where a server reads and shards the tensors itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch

from ...formats.blocks import BLOCK
from ...intrinsics.layout import ceil_div
from ...weights.configs import importer_for
from ...weights.configs.members import Member, Members, Settings, members_of
from ...weights.importers.fp4 import MX_BLOCK
from ...weights.packed import PackedWeight, pack
from ...weights.shards import columns
from .importing import Importing

Tensor = torch.Tensor


def whole(weight: Tensor) -> Tensor:
    """A plain one, which was all NaN before it was loaded."""
    if weight.amax().isnan():
        raise ValueError("its weight, or a part of it, is missing from the checkpoint or holds a NaN")
    return weight


@dataclass(frozen=True)
class ShardedLayer:
    """It has `k` columns, and `ranks` such runs make the whole. A `kind` of None is a plain layer."""

    kind: Settings | None
    dtype: torch.dtype
    k: int
    rank: int = 0
    ranks: int = 1

    @cached_property
    def stored(self) -> Members:
        importer_for(self.kind)  # It refuses a kind that tl-ext does not read.
        return members_of(self.kind, self.dtype)

    @cached_property
    def members(self) -> dict[str, Member]:
        """Those that are needed."""
        return {name: member for name, member in self.stored.items() if member}

    @classmethod
    def of_down(cls, kind: Settings | None, dtype: torch.dtype, inner: int, rank: int, ranks: int) -> Self:
        """An expert's. Where a rank's share would end inside a block, each takes whole ones, and the last is padded."""
        has_blocks = any(member.axes.get("n") == BLOCK for member in cls(kind, dtype, inner).members.values())
        is_gpt_oss = kind is not None and kind["quant_method"] == "mxfp4"
        unit = MX_BLOCK if is_gpt_oss else BLOCK if has_blocks and inner % BLOCK == 0 else 1
        return cls(kind, dtype, ceil_div(inner, ranks * unit) * unit, rank, ranks)

    def is_cut(self, name: str) -> bool:
        """Whether the rank holds only its own columns of a member. It holds all of integer groups that ranks share."""
        step = self.members[name].axes.get("k", 0)
        return bool(step) and (name == next(iter(self.members)) or not self.shares_groups)

    def shape(self, name: str, n: int) -> tuple[int, ...]:
        return self.members[name].shape(n, self.k * (1 if self.is_cut(name) else self.ranks))

    def require_even(self, rows: Sequence[int]) -> None:
        """That no element is shared with another rank, or with the rows that follow any of these runs."""
        for name, member in self.members.items():
            if self.ranks > 1 and self.is_cut(name) and self.k % member.axes["k"]:
                raise ValueError(f"a rank's columns are no multiple of the {member.axes['k']} that {name} covers")
            if (step := member.axes.get("n")) and any(count % step for count in rows):
                raise ValueError(f"a part's rows are no multiple of the {step} that {name} covers")

    def split(self, tensors: dict[str, Tensor], rows: Sequence[int]) -> list[dict[str, Tensor]]:
        """A merged layer's tensors, for each run of its rows. Those without an axis of rows have one for the runs."""

        def pieces(member: Member, x: Tensor) -> Any:
            if "n" not in member.axes:
                return x.unbind()
            return x.split([ceil_div(count, member.axes["n"]) for count in rows], member.dim("n"))

        found = zip(*(pieces(self.members[name], x) for name, x in tensors.items()), strict=True)
        return [dict(zip(tensors, each, strict=True)) for each in found]

    def imported(self, layer: str, tensors: dict[str, Tensor], target: str | None = None) -> PackedWeight:
        """From the `members` of one matrix. One that is all NaN was not in the checkpoint."""
        (name, member), device = next(iter(self.members.items())), next(iter(tensors.values())).device
        if self.kind is None:
            return pack(whole(tensors[name]), target=target)
        tensors = {each: x for each, x in tensors.items() if each == name or not x.isnan().all()}
        if self.shares_groups:  # Copies stand for the other ranks' codes, from whose mean GPTQ's version is checked.
            tensors[name] = torch.cat([tensors[name]] * self.ranks, member.dim("k"))
        if "weight_shape" in self.stored:
            tensors["weight_shape"] = torch.tensor([len(tensors[name]), self.k * self.ranks**self.shares_groups])
        weight = Importing(importer_for(self.kind), target)(layer, tensors, self.dtype, device)
        return columns(weight, slice(self.rank * self.k, (self.rank + 1) * self.k)) if self.shares_groups else weight

    @cached_property
    def shares_groups(self) -> bool:
        """With act-order, or where a rank's columns end inside a group."""
        values, *others = self.members.values()
        are_ragged = (self.k % (member.axes.get("k") or 1) or list(member.axes) == ["k"] for member in others)
        return self.ranks > 1 and values.dtype == torch.int32 and any(are_ragged)
