"""A labelled, coloured grid, which is how every layout is shown, and its form in a terminal."""

from collections.abc import Iterator, Sequence
from colorsys import hls_to_rgb
from dataclasses import dataclass

from rich.color import Color
from rich.console import Console, ConsoleOptions
from rich.style import Style
from rich.text import Text

from ..intrinsics.layout import ceil_div

Rgb = tuple[float, float, float]


@dataclass(frozen=True)
class Grid:
    """The labels say everything, and the colours only help. A column stands for `run` of the matrix's."""

    title: str
    axes: tuple[str, str]
    labels: Sequence[Sequence[str]]
    groups: Sequence[Sequence[int]] | None = None
    """Cells of one group have one colour."""
    run: int = 1
    notes: Sequence[str] = ()

    @property
    def headings(self) -> list[str]:
        return [span(column * self.run, self.run) for column in range(len(self.labels[0]))]

    @property
    def cell_width(self) -> int:
        """In characters."""
        return max(len(label) for row in (self.headings, *self.labels) for label in row)

    def colours(self) -> list[list[Rgb]]:
        """Hues follow the groups' order, and neighbouring groups differ in lightness too."""
        groups = self.groups or []
        count = 1 + max(map(max, groups), default=0)
        return [[hls_to_rgb(0.85 * group / count, (0.78, 0.89)[group % 2], 0.7) for group in row] for row in groups]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        """Columns that do not fit continue below, in panels of equal width."""
        corner, headings, colours, width = "\\".join(self.axes), self.headings, self.colours(), self.cell_width + 1
        margin = max(len(corner), len(str(len(self.labels))))
        panels = ceil_div(len(headings), max(1, (options.max_width - margin - 1) // width))
        across = ceil_div(len(headings), panels)
        yield Text(self.title, "bold")
        yield from map(Text, self.notes)
        for first in range(0, len(headings), across):
            columns = range(len(headings))[first : first + across]
            yield Text()
            yield Text(f"{corner:>{margin}} " + "".join(headings[column].rjust(width) for column in columns), "bold")
            for row, labels in enumerate(self.labels):
                cells = ((labels[at].rjust(width), _on(colours[row][at]) if colours else "") for at in columns)
                yield Text.assemble((f"{row:>{margin}} ", "bold"), *cells)


def span(first: int, count: int) -> str:
    return str(first) if count == 1 else f"{first}-{first + count - 1}"


def _on(colour: Rgb) -> Style:
    return Style(color="black", bgcolor=Color.from_rgb(*(255 * part for part in colour)))
