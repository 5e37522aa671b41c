"""`tl-ext bench --call moe`."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean

import torch

from ..bench.calls import here
from ..bench.experts import Experts, ExpertTiming, time_experts
from ..bench.race import Limits
from ..files import replacing
from .results import figure, print_table

Layers = Mapping[str, tuple[Experts, Sequence[int]]]
"""By each model's name: its experts, and the counts of tokens to time."""


def bench_experts(layers: Layers, dtype: torch.dtype, scheme: str | None, skew: float, path: Path | None) -> None:
    limits, card, refusals = Limits.measure(here().device), torch.cuda.get_device_name(), dict[str, str]()
    timings: list[tuple[str, ExpertTiming]] = []
    for name, (sizes, counts) in layers.items():
        timings += [(name, each) for each in time_experts(sizes, dtype, scheme, counts, skew, refusals)]
        if path:  # A run that is cut short leaves its finished layers.
            rows = [{"layer": layer} | each._asdict() | {"speed_up": each.speed_up} for layer, each in timings]
            content = {"card": card, "torch": torch.__version__, "call": "moe", "scheme": scheme, "skew": skew}
            with replacing(path) as draft:
                draft.write_text(json.dumps(content | {"limits": limits._asdict(), "results": rows}, indent=1))
    _show(timings)
    for peer, why in refusals.items():
        print(f"{peer} is left out: {why}")
    if ratios := [each.speed_up for _, each in timings if each.speed_up]:
        print(f"Speed-up over the best peer on {card}: {geometric_mean(ratios):.3f}, and {min(ratios):.3f} at least.")
    print(f"The limits: torch reads {limits.tera_bytes:.2f} TB/s, and does {limits.tera_ops:.0f} Tops/s in bf16.")


def _show(timings: Sequence[tuple[str, ExpertTiming]]) -> None:
    peers, rows = list(dict.fromkeys(peer for _, each in timings for peer in each.peers)), []
    for name, each in timings:
        ours = f"{each.ours:.1f}", f"{each.operations / each.ours / 1e6:.0f}", f"{each.bytes / each.ours / 1e6:.2f}"
        theirs = (figure(each.peers.get(peer), 1) for peer in peers)
        rows.append((name, str(each.tokens), *ours, *theirs, figure(each.speed_up, 3)))
    print_table("", "tokens", "ours, us", "Tops/s", "TB/s", *(f"{peer}, us" for peer in peers), "speed-up", rows=rows)
