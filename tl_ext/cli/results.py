"""What `tl-ext bench` measured: as a table, as JSON and as a plot."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.table import Column, Table

from ..bench.bands import BANDS, Band
from ..bench.case import Case
from ..bench.race import Limits, Timing
from ..files import replacing, require_replaceable
from . import report

_IMAGES = ".png", ".svg", ".pdf"


def require_writable(json_path: Path | None, plot_path: Path | None) -> None:
    """Before anything is timed."""
    for path in filter(None, (json_path, plot_path)):
        require_replaceable(path)
    if plot_path and plot_path.suffix.lower() not in _IMAGES:
        raise ValueError(f"a plot's name must end in one of {', '.join(_IMAGES)}, unlike {plot_path}")
    if plot_path and not find_spec("matplotlib"):
        raise RuntimeError("a plot needs matplotlib: run `pip install 'tl-ext[plot]'`")


class Summary(NamedTuple):
    """Of one band. Means are geometric, and the speed-ups leave out what the peer refuses."""

    cases: int
    compared: int
    mean: float | None
    minimum: float | None
    minimum_at: str | None
    share_of_limit: float


@dataclass
class Results:
    card: str
    call: str
    limits: Limits
    layers: Mapping[Case, str]
    """The name of each case's layer, which may be empty."""
    is_batch_invariant: bool = False
    timings: dict[Case, Timing] = field(default_factory=dict)

    @property
    def title(self) -> str:
        mode = ", batch-invariant" if self.is_batch_invariant else ""
        return f"{self.call}, {next(iter(self.timings)).name}{mode}, on {self.card}"

    @property
    def peer(self) -> str:
        return next(iter(self.timings.values())).peer

    def share(self, case: Case) -> float:
        return self.limits.share(case, self.timings[case].ours)

    def speed_ups(self) -> dict[Case, float]:
        return {case: timing.speed_up for case, timing in self.timings.items() if timing.speed_up}

    def summaries(self) -> dict[Band, Summary]:
        found = {}
        for band in BANDS:
            if cases := [case for case in self.timings if band.holds(case.m)]:
                ratios = {report.shape(case): ratio for case, ratio in self.speed_ups().items() if band.holds(case.m)}
                mean = geometric_mean(ratios.values()) if ratios else None
                worst = min(ratios, key=ratios.__getitem__, default=None)
                share = geometric_mean(map(self.share, cases))
                found[band] = Summary(len(cases), len(ratios), mean, min(ratios.values(), default=None), worst, share)
        return found

    def show(self) -> None:
        self._show_cases()
        self._show_bands()

    def _show_cases(self) -> None:
        rows = []
        for case, timing in self.timings.items():
            rates = f"{report.tera_ops(case, timing.ours):.0f}", f"{report.tera_bytes(case, timing.ours):.2f}"
            ours = f"{timing.ours:.1f}", *rates, f"{self.share(case):.0%}"
            theirs = figure(timing.theirs, 1), figure(timing.speed_up, 3)
            rows.append((self.layers[case], report.shape(case), *ours, *theirs))
        print_table(
            "", "MxNxK", "ours, us", "Tops/s", "TB/s", "of the limit", f"{self.peer}, us", "speed-up", rows=rows
        )
        for case, timing in self.timings.items():
            if timing.refusal:
                print(f"{self.peer} cannot compute {report.shape(case)}: {timing.refusal}")

    def _show_bands(self) -> None:
        print(f"\nSpeed-up over {self.peer}: {self.title}")
        rows = []
        for band, each in self.summaries().items():
            count = f"{each.compared} of {each.cases}" if each.compared < each.cases else str(each.cases)
            ratios = figure(each.mean, 3), figure(each.minimum, 3), each.minimum_at or "-"
            rows.append((band.name, count, *ratios, f"{each.share_of_limit:.0%}"))
        print_table("M", "cases", "geometric mean", "minimum", "at", "of the limit", rows=rows)
        reading, multiplying = self.limits
        print(f"The limits: torch reads {reading:.2f} TB/s, and does {multiplying:.0f} Tops/s in bf16.")

    def write_json(self, path: Path) -> None:
        rows = [
            {"layer": self.layers[c], "m": c.m, "n": c.n, "k": c.k, "dtype": c.name, "peer": t.peer}
            | {"ours_us": t.ours, "peer_us": t.theirs, "speed_up": t.speed_up, "share_of_limit": self.share(c)}
            for c, t in self.timings.items()
        ]
        content = {
            "card": self.card,
            "torch": torch.__version__,
            "call": self.call,
            "batch_invariant": self.is_batch_invariant,
            "limits": self.limits._asdict(),
            "bands": {band.name: summary._asdict() for band, summary in self.summaries().items()},
            "results": rows,
        }
        with replacing(path) as draft:
            draft.write_text(json.dumps(content, indent=1))

    def write_plot(self, path: Path) -> None:
        """A point for each case, and two levels for each band."""
        from matplotlib.figure import Figure

        plot, points = Figure(figsize=(7.5, 4), layout="constrained"), self.speed_ups()
        axes, last = plot.subplots(), max(BANDS[-1].high, *(case.m for case in self.timings))
        axes.axhline(1, color="black", linewidth=0.8)
        axes.scatter([case.m for case in points], list(points.values()), 12, "tab:grey", alpha=0.6, linewidths=0)
        for band, each in self.summaries().items():
            low, high = band.low - 0.5 if band.low > 1 else 0.9, last if band is BANDS[-1] else band.high + 0.5
            for name, level, colour, row in ("mean", each.mean, "C0", 0.95), ("minimum", each.minimum, "C3", 0.9):
                if level:
                    axes.hlines(level, low, high, colour)
                    style: dict[str, Any] = {"color": colour, "ha": "center", "transform": axes.get_xaxis_transform()}
                    axes.text((low * high) ** 0.5, row, f"{name} {level:.2f}", **style)
        bottom, top = axes.get_ylim()
        edges = [1, *(band.high for band in BANDS)]
        axes.set(xscale="log", xlim=(0.9, 1.1 * last), ylim=(bottom, top + (top - bottom) / 7))
        axes.set(xlabel="M", ylabel=f"speed-up over {self.peer}", title=self.title)
        axes.set_xticks(edges, list(map(str, edges)))
        axes.minorticks_off()
        axes.grid(axis="x")
        with replacing(path) as draft:
            plot.savefig(draft, dpi=120)


def figure(value: float | None, decimals: int) -> str:
    return "-" if value is None else f"{value:.{decimals}f}"


def print_table(first: str, *others: str, rows: Sequence[Sequence[str]]) -> None:
    """However narrow the terminal is, no figure is cut."""
    table = Table(first, *(Column(name, justify="right") for name in others), box=None)
    for row in rows:
        table.add_row(*row)
    Console(width=1000, markup=False).print(table)
