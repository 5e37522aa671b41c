"""Finds the fastest kernel for one shape of `linear`."""

from functools import partial

import torch

from ..gemm import GemmConfig, Shape, gemm_kernel
from ..gemm.heuristics import MOST_WINNERS, candidates, ranked, tuning
from ..ops.linear import forget_choices
from ..ops.tensors import padded
from ..runtime import build_all
from ..weights.header import parse
from ..weights.packed import PackedWeight
from .calls import PackedCase
from .race import copies, race


def tune_case(case: PackedCase, count: int) -> tuple[tuning.Winner, float, float]:
    """Stores the winner. Gives it, its microseconds, and those of the kernel that was in use."""
    layer, shape = case.layer, Shape(case.m, case.n, case.k)
    kept = {winner.config.built for winner in tuning.winners_for(layer.key) if winner.m != case.m}

    def is_allowed(config: GemmConfig) -> bool:
        return len(kept) < MOST_WINNERS or config.built in kept

    def run(config: GemmConfig, x: torch.Tensor, w: PackedWeight, out: torch.Tensor) -> None:
        layer.launch(config, case.m, x.stride(0), b_scales)(x, w._data, out, case.n, None, scale)

    default, best = layer.choose(case.m), ranked(layer.desc, filter(is_allowed, candidates(layer.desc)), shape)
    configs = {str(config): config for config in (default, *best[:count])}
    build_all((gemm_kernel(layer.desc, config), layer.context) for config in configs.values())
    a, b = case.operands(layer.context.device.type)
    given, w, poison = case.arguments(a, b)
    x, scale = given if isinstance(given, tuple) else (given, None)
    b_scales = parse(w._header).sections[1] if w.scheme else None
    x, out = padded(x), poison.clone()
    for config in configs.values():
        run(config, x, w, out.copy_(poison))
        if (verdict := case.verdict(a, b, (given, w, out))).wrong:
            raise RuntimeError(f"wrong result from {config}: {verdict}")
    weights = copies(w)
    times = race({name: [partial(run, config, x, each, out) for each in weights] for name, config in configs.items()})
    name = min([name for name in configs if is_allowed(configs[name])] or times, key=times.__getitem__)
    winner = tuning.Winner(layer.key, case.m, configs[name])
    tuning.add([winner], tuning.location())
    forget_choices()
    return winner, times[name], times[str(default)]
