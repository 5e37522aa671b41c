"""Finds the fastest kernel for one shape of `linear`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from ..gemm import GemmConfig, Shape, built, gemm_kernel
from ..gemm.heuristics import MOST_WINNERS, candidates, ranked, tuning
from ..ops.linear import forget_choices
from ..ops.tensors import padded
from ..runtime import build_all
from ..weights.header import parse
from .calls import PackedCase
from .race import Call, copies, race


def tune_case(case: PackedCase, count: int) -> tuple[tuning.Winner, float, float]:
    """Gives the winner, its microseconds, and those of the kernel that was in use.

    It stores the winner, unless that is the kernel in use and the layer has no room for another.
    """
    layer, shape = case.layer, Shape(case.m, case.n, case.k)
    kept = {built(layer.desc, config) for m, config in layer.winners.items() if m != case.m}

    def is_allowed(config: GemmConfig) -> bool:
        return len(kept) < MOST_WINNERS or built(layer.desc, config) in kept

    default, best = layer.choose(case.m), ranked(layer.desc, filter(is_allowed, candidates(layer.desc)), shape)
    times = race(Contest(case).entrants(case, [default, *best[:count]]))
    winner = tuning.Winner(layer.key, case.m, min(times, key=times.__getitem__))
    if is_allowed(winner.config):
        tuning.add([winner], tuning.location())
        forget_choices()
    return winner, times[winner.config], times[default]


class Contest:
    """One layer's weight, to time configurations on at any M."""

    def __init__(self, case: PackedCase) -> None:
        self._device = case.layer.context.device.type
        _, b = replace(case, m=1).operands(self._device, seed=1)
        weight = case.weight(b)
        self._held, self._weights = case.held(b, weight).double(), copies(weight._data)
        self._header = parse(weight._header)

    def entrants(self, case: PackedCase, configs: Sequence[GemmConfig]) -> dict[GemmConfig, list[Call]]:
        """For a race. Each is checked first."""
        layer, (a, _) = case.layer, replace(case, n=1).operands(self._device)
        build_all((gemm_kernel(layer.desc, config), layer.context) for config in configs)
        given, found, right = case.left(a), dict[GemmConfig, list[Call]](), list[torch.Tensor]()
        x, scale = given if isinstance(given, tuple) else (given, None)
        x, out = padded(x), case.output(a.device)
        for config in dict.fromkeys(configs):
            launch = layer.launch(config, case.m, x.stride(0), self._header)
            launch(x, self._weights[0], result := case.output(a.device), case.n, None, scale)
            if not any(torch.equal(result, each) for each in right):  # Many sum in the same order.
                if (verdict := case.compare(result, a, given, self._held)).wrong:
                    raise RuntimeError(f"wrong result from {config}: {verdict}")
                right.append(result)
            found[config] = [partial(launch, x, weight, out, case.n, None, scale) for weight in self._weights]
        return found
