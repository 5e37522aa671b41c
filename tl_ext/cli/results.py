"""What `tl-ext bench` measured: as a table, as JSON and as a plot."""

import json
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean

import torch
from rich.console import Console
from rich.table import Column, Table

from ..bench.case import Case
from ..bench.race import Timing
from ..files import replacing, require_replaceable
from . import report

Timings = Mapping[Case, Timing]
_IMAGES = ".png", ".svg", ".pdf"


def require_writable(json_path: Path | None, plot_path: Path | None) -> None:
    """Before anything is timed."""
    for path in filter(None, (json_path, plot_path)):
        require_replaceable(path)
    if plot_path and plot_path.suffix.lower() not in _IMAGES:
        raise ValueError(f"a plot's name must end in one of {', '.join(_IMAGES)}, unlike {plot_path}")
    if plot_path and not find_spec("matplotlib"):
        raise RuntimeError("a plot needs matplotlib: run `pip install 'tl-ext[plot]'`")


def show(timings: Timings, gpu: str) -> None:
    first, peer = next((case, timing.peer) for case, timing in timings.items())
    figures = (Column(name, justify="right") for name in ("ours, us", "Tops/s", "TB/s", f"{peer}, us", "speed-up"))
    table = Table("MxNxK", *figures, title=f"{first.name} on {gpu}", box=None)
    for case, timing in timings.items():
        rates = f"{report.tera_ops(case, timing.ours):.0f}", f"{report.tera_bytes(case, timing.ours):.2f}"
        theirs = ("-", "-") if timing.theirs is None else (f"{timing.theirs:.1f}", f"{timing.speed_up:.3f}")
        table.add_row(report.shape(case), f"{timing.ours:.1f}", *rates, *theirs)
    Console().print(table)
    for case, timing in timings.items():
        if timing.refusal:
            print(f"{peer} cannot compute {report.shape(case)}: {timing.refusal}")
    ranges: dict[str, list[float]] = {}
    for case, timing in timings.items():
        if timing.speed_up:
            few = case.peer.few_rows
            name = f" for M {'up to' if case.m <= few else 'over'} {few}"
            ranges.setdefault(name, []).append(timing.speed_up)
    for name, ratios in ranges.items():
        summary = f"geometric mean {geometric_mean(ratios):.3f}, minimum {min(ratios):.3f}"
        print(f"Speed-up over {peer}{name if len(ranges) > 1 else ''}: {summary}")


def write_json(timings: Timings, gpu: str, call: str, path: Path) -> None:
    rows = [
        {"m": c.m, "n": c.n, "k": c.k, "dtype": c.name, "peer": t.peer}
        | {"ours_us": t.ours, "peer_us": t.theirs, "speed_up": t.speed_up}
        for c, t in timings.items()
    ]
    with replacing(path) as draft:
        draft.write_text(json.dumps({"card": gpu, "torch": torch.__version__, "call": call, "results": rows}, indent=1))


def write_plot(timings: Timings, gpu: str, call: str, path: Path) -> None:
    """A line for each layer."""
    from matplotlib.figure import Figure

    first, peer = next((case, timing.peer) for case, timing in timings.items())
    lines: dict[str, dict[int, float]] = {}
    for case, timing in sorted(timings.items(), key=lambda item: item[0].m):
        if timing.speed_up:
            lines.setdefault(f"{case.n}×{case.k}", {})[case.m] = timing.speed_up
    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    axes, rows = figure.subplots(), sorted({case.m for case in timings})
    axes.axhline(1, color="grey", linewidth=1)
    for layer, points in lines.items():
        axes.plot(list(points), list(points.values()), marker="o", label=layer)
    axes.set_xscale("log", base=2)
    axes.set_xticks(rows, list(map(str, rows)))
    axes.set(xlabel="M", ylabel=f"speed-up over {peer}", title=f"{call}, {first.name}, on {gpu}")
    if lines:
        figure.legend(title="N×K", loc="outside right center", frameon=False)
    with replacing(path) as draft:
        figure.savefig(draft, dpi=120)
