"""Joins packed weights, without requantising them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

import torch

from ..formats import Header, Parts
from .encoding import decoded, encoded, stacked
from .header import parse
from .packed import PackedWeight, require_alike, require_flag


def cat(weights: Iterable[PackedWeight], *, gated: bool = False) -> PackedWeight:
    """Joins weights of one kind along N. If `gated`, they are the gate and up, and `linear` gives their product."""
    require_flag("gated", gated)
    weights, headers = _checked(weights, "cat", "experts")
    if headers[0].format.gated:
        raise ValueError("cat takes no gated weights; join the gates and the ups, and then those two with gated=True")
    if gated and (len(headers) != 2 or headers[0].n != headers[1].n):
        raise ValueError(f"a gated weight is a gate and an up of one N, not weights of {[each.n for each in headers]}")
    first = headers[0].with_zeros(any(each.format.zeros for each in headers))
    header = first.with_up() if gated else replace(first, n=sum(each.n for each in headers))
    experts = zip(*(decoded(w._data, each) for w, each in zip(weights, headers, strict=True)), strict=True)
    alike = (_made_alike(each, first, headers) for each in experts)
    parts = (half for each in alike for half in each) if gated else (_joined(each, headers) for each in alike)
    return PackedWeight(encoded(parts, header), header.text)


def stack(weights: Iterable[PackedWeight]) -> PackedWeight:
    """An [E, N, K] weight from [N, K] ones of one kind. `w[e]` gives one back."""
    weights, headers = _checked(weights, "stack", "n", "experts")
    if headers[0].experts:
        raise ValueError(f"stack takes weights of [N, K], not {list(weights[0].shape)}")
    return stack_of(len(weights), weights)


def stack_of(count: int, weights: Iterable[PackedWeight]) -> PackedWeight:
    """As `stack`, for experts that are made one at a time. Integers may differ in their groups and their act-order."""
    first = next(weights := iter(weights))
    like = parse(first._header)

    def matrices() -> Iterator[tuple[torch.Tensor, Header]]:
        for index, weight in enumerate(chain([first], weights)):
            own = header = parse(weight._header)
            if own.format.group and like.format.group:
                header = replace(own, format=replace(own.format, group=like.format.group), columns=like.columns)
            message = f"expert {index} has {{}}, and expert 0 has {{}}; a layer's experts must be alike"
            require_alike(header, like, ("n", "k", "dtype"), ValueError, message)
            yield weight._data, own

    data, header = stacked(matrices(), count)
    return PackedWeight._of(data, header)


def _checked(given: Iterable[PackedWeight], name: str, *same: str) -> tuple[list[PackedWeight], list[Header]]:
    if isinstance(given, torch.Tensor | str) or not isinstance(given, Iterable):
        raise TypeError(f"{name} takes a list of packed weights, not a {type(given).__name__}")
    if not (weights := list(given)):
        raise ValueError(f"{name} needs at least one weight")
    for weight in weights:
        if not isinstance(weight, PackedWeight):
            raise TypeError(f"{name} takes packed weights, not a {type(weight).__name__}; see tl_ext.pack")
        if weight.device != weights[0].device:
            raise ValueError(f"the weights are on {weights[0].device} and {weight.device}; move them to one device")
    headers = [parse(weight._header) for weight in weights]
    for index, header in enumerate(headers):
        message = f"cannot {name} weight {index}, which has {{}}, with weight 0, which has {{}}"
        require_alike(header, headers[0], ("k", "dtype", *same), ValueError, message)
    return weights, headers


def _made_alike(given: Sequence[Parts], like: Header, headers: Sequence[Header]) -> list[Parts]:
    """One x serves them all: in one order of columns, and with the largest of their static scales."""
    parts = [
        like.format.converted(each, replace(like.part, n=header.n)) for each, header in zip(given, headers, strict=True)
    ]
    orders = [each.columns for each in parts if each.columns is not None and not each.columns.is_meta]
    if not all(torch.equal(order, orders[0]) for order in orders):
        raise ValueError("cannot cat act-order weights whose g_idx differ, since x's columns are put in one order")
    scales = [each.input_scale for each in parts if each.input_scale is not None]
    return [each._replace(input_scale=torch.stack(scales).amax() if scales else None) for each in parts]


def _joined(parts: Sequence[Parts], headers: Sequence[Header]) -> Parts:
    for each, header in zip(parts[:-1], headers, strict=False):
        if header.n % (unit := header.format.slice_unit(each, header.part, 0)):
            raise ValueError(
                f"cannot cat after N = {header.n}: {unit} rows share a scale, and the next weight has its own"
            )
    return parts[0]._replace(**{name: torch.cat([each.by_row()[name] for each in parts]) for name in parts[0].by_row()})
